"""The `airnet` recipe as a PyTorch user who cares for speed would write it. It prints each evaluation's accuracy.

python -m benchmarks.peer_airnet IDX_FOLDER [--compile]
"""

import math
import sys
from pathlib import Path

import torch
import yaml
from torch import Tensor, nn
from torch.nn.functional import conv2d, cross_entropy, pad

from benchmarks.peer_recipe import SIDE, read
from fusefleet.configs.models import AIRNETS
from fusefleet.configs.recipes import read_recipe
from fusefleet.configs.sections.train import Muon

PADDING, ERASED, STEM = 2, 0.25, 16


class Conv(nn.Module):
    """Its weight is a matrix, as `torch.optim.Muon` wants, and is channels-last when seen as filters."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        weight = nn.Conv2d(channels, filters, 3).weight.data
        nn.init.dirac_(weight[:channels])
        self.weight = nn.Parameter(weight.permute(0, 2, 3, 1).flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight.view(len(self.weight), 3, 3, -1).permute(0, 3, 1, 2), padding=1)


def airnet(widths: tuple[int, ...], images: Tensor) -> nn.Module:
    patches = images.unfold(2, 3, 1).unfold(3, 3, 1).reshape(-1, 9)
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances + 5e-4).sqrt()).T.flip(0)[: STEM // 2].view(-1, 1, 3, 3)
    stem = nn.Conv2d(1, STEM, 3, padding=1, bias=False)
    stem.weight = nn.Parameter(torch.cat([filters, -filters]), requires_grad=False)
    layers: list[nn.Module] = [stem, nn.GELU()]
    for channels, width in zip((STEM, *widths), widths, strict=False):
        first, second = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        first.weight.requires_grad = second.weight.requires_grad = False
        layers += [Conv(channels, width), nn.MaxPool2d(2), first, nn.GELU(), Conv(width, width), second, nn.GELU()]
    layers += [nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def shifted(padded: Tensor, samples: Tensor, mirrored: Tensor) -> Tensor:
    rows, columns = torch.randint(2 * PADDING + 1, (2, len(samples), 1)) + torch.arange(SIDE)
    columns = torch.where(mirrored[samples, None], columns.flip(1), columns)
    return padded[samples[:, None, None], rows[:, :, None], columns[:, None, :]]


def erased(images: Tensor) -> Tensor:
    """As torchvision's `RandomErasing`, with a box for each image."""
    count = len(images)
    area = torch.empty(count).uniform_(0.02, 0.33) * SIDE**2 * (torch.rand(count) < ERASED)
    ratio = torch.empty(count).uniform_(math.log(0.3), math.log(3.3)).exp()
    sides = torch.stack([area * ratio, area / ratio]).sqrt().round().clamp(max=SIDE)[..., None]
    places = torch.arange(SIDE) - (torch.rand(2, count, 1) * (SIDE + 1 - sides)).floor()
    rows, columns = (places >= 0) & (places < sides)
    return images.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 0)


def main(folder: Path, compiled: bool) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    recipe = yaml.safe_load(read_recipe("airnet").text)
    train, muon = recipe["train"], Muon(**recipe["train"]["optimizer"])
    (images, labels), (test_images, test_labels) = read(folder, "train"), read(folder, "t10k")
    (std, mean), padded = torch.std_mean(images.float()), pad(images, (PADDING,) * 4)

    def normalised(pixels: Tensor) -> Tensor:
        return pixels[..., None].float().sub_(mean).div_(std).permute(0, 3, 1, 2)

    model = airnet(AIRNETS[recipe["model"]["arch"]], normalised(images[:700]))
    forward = torch.compile(model) if compiled else model
    hidden = [module.weight for module in model.modules() if isinstance(module, Conv)]
    others = [one for one in model.parameters() if one.requires_grad and all(one is not own for own in hidden)]
    solvers = [
        torch.optim.Muon(hidden, **muon.model_dump(include={"lr", "momentum", "weight_decay", "ns_steps"})),
        torch.optim.AdamW(others, muon.lr * muon.adamw_share, muon.betas, muon.eps, muon.weight_decay, fused=True),
    ]
    batch, step = train["batch_size"], 0
    steps = train["epochs"] * math.ceil(len(labels) / batch)
    warmup, mirrored = math.ceil(steps / 20), torch.rand(len(labels)) < 0.5
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(own, lambda done: min((done + 1) / warmup, (steps - done) / (steps - warmup)))
        for own in solvers
    ]
    for _ in range(train["epochs"]):
        mirrored = ~mirrored
        for samples in torch.randperm(len(labels)).split(batch):
            model.zero_grad()
            run = forward if len(samples) == batch else model  # the short batch is not worth compiling
            logits = run(erased(normalised(shifted(padded, samples, mirrored))))
            cross_entropy(logits, labels[samples], label_smoothing=train["label_smoothing"]).backward()
            for part in (*solvers, *schedules):
                part.step()
            if (step := step + 1) % train["eval_every"] == 0 or step == steps:
                print(accuracy(model, normalised(test_images), test_labels), flush=True)


@torch.inference_mode()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    model.eval()
    guesses = [(model(part).softmax(1) + model(part.flip(3)).softmax(1)).argmax(1) for part in images.split(256)]
    model.train()
    return (torch.cat(guesses) == labels).float().mean().item()


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--compile" in sys.argv)
