"""A converted module's first step of SGD, and its logits afterwards, beside the module's own in float64."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from fusefleet.configs.sections.train import Sgd
from fusefleet.kernels.codegen.kernel import describe
from fusefleet.pytorch import convert, load
from fusefleet.pytorch.outputs import named_tensors
from fusefleet.run_folder.folder import RunFolder
from fusefleet.trainer.plan.batch import BatchBuffers
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import plan_tasks
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.scoring.models import Models
from tests.trainer.untrained import onnx_session
from tests.trainer.workers import Turn, checkpoint, events, take_turns

SGD = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}
TIGHT = {"loss": 1e-5, "update": 2e-3, "statistics": 1e-4, "logits": 1e-4, "onnx": 1e-4}
# Rounding flips a few ReLUs, which moves a deep network's gradient by some percent.
WHOLE_NETWORK = {"loss": 2e-4, "update": 0.08, "statistics": 2e-3, "logits": 2e-3, "onnx": 2e-3}


def first_output(returned):
    return next(iter(named_tensors(returned, 4).values()))


def cross_entropy(returned, labels):
    return F.cross_entropy(first_output(returned), labels)


@dataclass(frozen=True)
class Case:
    module: nn.Module
    shape: tuple[int, int, int]
    batch: int = 5
    classes: int | None = None  # by default, as many as its first output has
    loss: Callable = cross_entropy
    logits: Callable | None = first_output  # None if the module gives no logits
    model: dict = field(default_factory=dict)  # more keys of the spec
    train: dict = field(default_factory=dict)
    sgd: dict = field(default_factory=lambda: SGD)

    def data(self):
        random = torch.Generator().manual_seed(1)
        images = torch.randn(self.batch, *self.shape, generator=random)
        with torch.no_grad():
            _, classes, *size = first_output(copy.deepcopy(self.module).eval()(images[:2])).shape
        return (
            images,
            torch.randint(self.classes or classes, (self.batch, *size), generator=random),
            self.classes or classes,
        )


def without_dropout(module):
    for part in module.modules():
        for key in ("p", "drop_prob", "drop_rate"):
            if isinstance(getattr(part, key, None), float):
                setattr(part, key, 0.0)
    return module


def take_first_steps(folder, cases, ranks=None):
    """One fleet runs them all, from files, as a user would. Gives each case's run folder."""
    turns = []
    for name, case in cases.items():
        (images, labels, classes), own = case.data(), folder / name
        convert(case.module, case.shape, own / "net.safetensors")
        arrays = {"train/images": images.permute(0, 2, 3, 1).numpy(), "train/labels": labels.numpy()}
        np.savez(own / "data.npz", **arrays)
        task = "segmentation" if labels.ndim > 1 else "classification"
        sections = {
            "model": {"file": "net.safetensors", "batch_norm": {"sync": True}} | case.model,
            "data": {"path": "data.npz", "task": task, "classes": classes, "shuffle": False, "val_fraction": 0},
            "train": {"steps": 1, "batch_size": case.batch, "optimizer": {"name": "sgd"} | case.sgd} | case.train,
        }
        turns.append(Turn(name, sections))
    take_turns(ranks, folder, turns)
    return {name: RunFolder(folder / name / "run") for name in cases}


def errors_of(case, run, *, inference=True):
    """Each is relative to the size of what it is an error in."""
    assert events(run, "finished"), [*run.read_events()][-1:] or run.read_failures()
    images, labels, _ = case.data()
    theirs, ours = copy.deepcopy(case.module).double().train(), copy.deepcopy(case.module).double()
    before = copy.deepcopy(theirs.state_dict())
    (loss := case.loss(theirs(images.double()), labels)).backward()
    torch.optim.SGD(theirs.parameters(), **case.sgd).step()
    load(ours, run.find_checkpoint("latest").path)

    learning = {name for name, _ in theirs.named_parameters(remove_duplicate=False)}
    squares = {"update": np.zeros(2), "statistics": np.zeros(2)}
    for (name, old), own, right in zip(
        before.items(), *(one.state_dict().values() for one in (ours, theirs)), strict=True
    ):
        if torch.equal(old, right) or not old.is_floating_point():
            assert torch.equal(own, right), name
        else:
            squares["update" if name in learning else "statistics"] += [
                (one - right).square().sum() for one in (own, old)
            ]
    errors = {kind: float(np.sqrt(wrong / whole)) for kind, (wrong, whole) in squares.items() if whole}
    errors["loss"] = abs(events(run, "step")[0]["loss"] / loss.item() - 1)
    if inference and case.logits:
        with torch.no_grad():
            right, trained = case.logits(ours.eval()(images.double())).numpy(), checkpoint(run)
        found = {
            "logits": _our_logits(trained, images),
            "onnx": onnx_session(trained).run(None, {"image": images.numpy()})[0],
        }
        errors |= {
            kind: float(np.abs(own.reshape(right.shape) - right).max() / np.abs(right).max())
            for kind, own in found.items()
        }
    return errors


def _our_logits(trained, images):
    with Models([trained], len(images)) as models:
        engine = models.scorer
        parts = []
        for part in images.permute(0, 2, 3, 1).split(len(engine.images)):
            engine.images[: len(part)], engine.labels[:] = part, -1
            parts.append(engine.evaluate(len(part)).logits.transpose(0, 3, 1, 2).copy())
    return np.concatenate(parts)


def kernels_of(graph):
    """Each task of a training step: its phase, and all that decides its code, with its buffers left out."""
    setup = Setup(ModelState(graph, Sgd()), BatchBuffers(graph, 2), 2, 2, False, sync_bn=None, training=True)
    return [(task.phase, describe(task.work)[0]) for task in plan_tasks(setup).tasks]


def excess(errors, tolerances):
    return {kind: error for kind, error in errors.items() if not error <= tolerances[kind]}


def compare_first_step(module, shape, ranks=None):
    """For a whole network. Gives the errors, unless one is too large."""
    batch = 4 * (ranks or 1)  # so that every fleet runs the same kernels
    case = Case(without_dropout(module), shape, batch, sgd=SGD | {"lr": 1e-3, "weight_decay": 1e-4})
    with tempfile.TemporaryDirectory() as folder:
        errors = errors_of(case, take_first_steps(Path(folder), {"net": case}, ranks)["net"], inference=not ranks)
    assert not excess(errors, WHOLE_NETWORK), errors
    return errors
