"""A job as a user would run it, from files of weights and data, and the same job in PyTorch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import save_file

from fusefleet.configs.graph import tensor_shapes
from fusefleet.configs.layers import build_graph
from fusefleet.configs.sections.model import ModelSpec
from fusefleet.run_folder.folder import RunFolder
from tests.trainer.workers import Turn, checkpoint, events, take_turns

CLASSES, IGNORED = 5, 255


@dataclass(frozen=True)
class Job:
    model: dict  # as in a spec
    size: tuple[int, int]
    train: dict
    per_pixel: bool = False
    batch: int = 8
    samples: int = 21  # three steps, the last of them short
    threads: int = 1
    ranges: dict = field(default_factory=dict)  # of starting values, by the end of a tensor's name
    # PyTorch's side says the same in its own words.
    optimizer: Callable | None = None  # (torch.optim, model) → an optimizer
    prepare: Callable = lambda model: None
    loss: dict = field(default_factory=dict)

    def state(self):
        """No tensor starts at a value, such as 0 or 1, that could hide a mistake."""
        graph = build_graph(ModelSpec(**self.model), (3, *self.size), CLASSES, per_pixel=self.per_pixel)
        random, state = np.random.default_rng(0), {}
        for name, shape in tensor_shapes(graph).items():
            if not shape:
                state[name] = np.array(7)
            elif len(shape) > 1:
                state[name] = random.standard_normal(shape, np.float32) * np.float32(np.prod(shape[1:]) ** -0.5)
            else:
                centre = 1 if name.endswith(("weight", "running_var")) else 0
                given = (bounds for end, bounds in self.ranges.items() if name.endswith(end))
                state[name] = random.uniform(*next(given, (centre - 0.3, centre + 0.3)), shape).astype(np.float32)
        return state

    def data(self):
        random = np.random.default_rng(1)
        images = random.normal(random.normal(0, 0.5, (self.samples, 1, 1, 3)), 1, (self.samples, *self.size, 3))
        labels = random.integers(CLASSES, size=images.shape[:3] if self.per_pixel else self.samples)
        if self.per_pixel:  # each image ignores a different share of its pixels
            labels[random.random(labels.shape) < random.random((self.samples, 1, 1))] = IGNORED
        return images.astype(np.float32), labels


@dataclass(frozen=True)
class Trained:
    losses: list[float]
    state: dict


def run_ours(folder, jobs, ranks=None):
    """One fleet runs them all. Gives the function from a job's name to what came of it."""
    turns = []
    for name, job in jobs.items():
        weights, arrays = folder / f"{name}.safetensors", folder / f"{name}.npz"
        save_file(job.state(), weights)
        np.savez(arrays, **dict(zip(["train/images", "train/labels"], job.data(), strict=True)))
        task = "segmentation" if job.per_pixel else "classification"
        sections = {
            "model": job.model | {"weights": str(weights), "batch_norm": {"sync": True}},
            "data": {"path": str(arrays), "task": task, "classes": CLASSES, "shuffle": False, "val_fraction": 0},
            "train": {"steps": -(-job.samples // job.batch), "batch_size": job.batch, "log_every": 1}
            | {"schedule": "constant"}
            | job.train,
            "fleet": {"threads": job.threads},
        }
        turns.append(Turn(name, sections))
    statuses = dict(zip(jobs, take_turns(ranks, folder, turns), strict=True))

    def outcome(name):
        run = RunFolder(folder / name / "run")
        assert statuses[name] == 0, [*run.read_events()][-1:]
        return Trained([event["loss"] for event in events(run, "step")], checkpoint(run).model)

    return outcome


def in_parts(model, x, parts):
    """Each part is normalised by itself, but the running statistics move once, by the whole batch."""
    import torch

    norms = {norm: (copy.deepcopy(norm), []) for norm in model.modules() if isinstance(norm, torch.nn.BatchNorm2d)}
    hooks = [norm.register_forward_pre_hook(lambda norm, x: norms[norm][1].append(x[0].detach())) for norm in norms]
    logits = torch.cat([model(part) for part in x.tensor_split(parts)])
    for hook, (norm, (whole, inputs)) in zip(hooks, norms.items(), strict=True):
        hook.remove()
        whole(torch.cat(inputs))
        for own, moved in zip(norm.buffers(), whole.buffers(), strict=True):
            own.data.copy_(moved)
    return logits


def run_theirs(job, model, precision="float64"):
    import torch

    torch.set_num_threads(1)
    dtype = getattr(torch, precision)
    model.to(dtype).load_state_dict({name: torch.tensor(tensor) for name, tensor in job.state().items()})
    job.prepare(model)
    solver, losses = job.optimizer(torch.optim, model), []
    images, labels = map(torch.tensor, job.data())
    options = {key: torch.tensor(v, dtype=dtype) if key == "weight" else v for key, v in job.loss.items()}
    for x, y in zip(images.to(dtype).permute(0, 3, 1, 2).split(job.batch), labels.split(job.batch), strict=True):
        logits = in_parts(model, x, job.train["accumulate"]) if "accumulate" in job.train else model(x)
        loss = torch.nn.functional.cross_entropy(logits, y, ignore_index=IGNORED, **options)
        solver.zero_grad()
        loss.backward()
        if "clip_norm" in job.train:
            torch.nn.utils.clip_grad_norm_(model.parameters(), job.train["clip_norm"])
        solver.step()
        losses.append(loss.item())
    return Trained(losses, {name: tensor.numpy() for name, tensor in model.state_dict().items()})


def errors(job, ours, theirs):
    """The worst of each kind, with its tensor. A tensor's is relative to the length of its whole change.

    A change that float32 can barely hold, such as that of a bias before a BN, is measured against the tensor itself.
    """
    worst = {"loss": (np.abs(np.divide(ours.losses, theirs.losses) - 1).max(), "")}
    assert ours.state.keys() == theirs.state.keys()
    for name, old in job.state().items():
        change = np.linalg.norm(theirs.state[name] - old)
        if change == 0:
            error = 0 if np.array_equal(ours.state[name], old) else np.inf
        else:
            error = np.linalg.norm(ours.state[name] - theirs.state[name]) / max(change, 1e-4 * np.linalg.norm(old))
        kind = "weights" if name.endswith(("weight", "bias")) else "statistics"
        worst[kind] = max(worst.get(kind, (0, "")), (np.nan_to_num(error, nan=np.inf), name))
    return worst


def excess(job, ours, theirs, **tolerances):
    return {kind: found for kind, found in errors(job, ours, theirs).items() if not found[0] <= tolerances[kind]}
