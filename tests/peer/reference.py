"""The same runs in PyTorch, in float64, so that only our rounding is in the difference."""

import numpy as np
import torch
from torch import nn

from fusefleet.pytorch.peer_models import build
from tests.trainer.fleets import Result

torch.set_num_threads(1)  # the tensors are small, and on a busy machine its threads only wait for each other


class Small(nn.Module):
    """The twin of `tests.trainer.fleets.SMALL`."""

    def __init__(self, classes):
        super().__init__()
        self.c1, self.b1 = nn.Conv2d(3, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6)
        self.c2, self.b2 = nn.Conv2d(6, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6)
        self.fc = nn.Linear(6, classes)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.b1(self.c1(x)).relu(), 2)
        return self.fc((self.b2(self.c2(x)) + x).relu().mean((2, 3)))


def train(run):
    model = (build(run.model["arch"], 3, run.classes) if "arch" in run.model else Small(run.classes)).double()
    model.load_state_dict({name: torch.tensor(tensor) for name, tensor in run.state.items()})
    solver, losses = torch.optim.SGD(model.parameters(), **run.settings["optimizer"].model_dump(exclude={"name"})), []
    for step in run.steps:
        images = torch.tensor(step.images).double().permute(0, 3, 1, 2)
        whole = len(step.shares) == 1 or run.settings.get("sync_bn")
        logits = model(images) if whole else _forward_in_shares(model, images.split(step.shares))
        loss = nn.functional.cross_entropy(logits, torch.tensor(step.labels))
        solver.zero_grad()
        loss.backward()
        solver.param_groups[0]["lr"] = step.lr
        solver.step()
        losses.append(loss.item())
    state = {name: np.array(tensor.numpy()) for name, tensor in model.state_dict().items()}
    momentum = {name: solver.state[tensor]["momentum_buffer"].numpy() for name, tensor in model.named_parameters()}
    return Result(losses, state, momentum)


def _forward_in_shares(model, shares):
    """Each share is normalised by itself, and the running statistics take all the shares' activations together."""
    seen = {layer: [] for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)}
    hooks = [layer.register_forward_pre_hook(lambda layer, x: seen[layer].append(x[0].detach())) for layer in seen]
    for layer in seen:
        layer.track_running_stats = False
    logits = torch.cat([model(share) for share in shares if len(share)])
    for hook, (layer, inputs) in zip(hooks, seen.items(), strict=True):
        hook.remove()
        layer.track_running_stats = True
        layer(torch.cat(inputs))
    return logits
