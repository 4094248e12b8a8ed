"""What the plan of a training step fuses, read from its tasks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from fusefleet.configs.graph import Graph
from fusefleet.configs.sections.train import Sgd
from fusefleet.kernels.convolution.passes import Forward, Pass
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Affine, Dropped, Rectified, Source, Sum, Tensor
from fusefleet.trainer.plan.batch import Batch
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import plan_tasks
from fusefleet.trainer.plan.model import Model

_NAMES = {Affine: "bn", Sum: "add", Rectified: "relu", Dropped: "dropout"}


@dataclass(frozen=True)
class Fused:
    fusions: list[str] = field(default_factory=list)  # the work that a layer's kernels do on the way
    fused_into: list[str] = field(default_factory=list)  # the layers that evaluate this one as they read it


def fusions(graph: Graph, updating: bool) -> defaultdict[str, Fused]:
    """By layer. `updating` is as in `Setup`."""
    setup = Setup(Model(graph, Sgd()), Batch(graph, 1), 1, 1, False, sync_bn=None, training=True, updating=updating)
    builder = plan_tasks(setup)
    owners = {value: name for name, (_, value) in builder.outputs.items()}
    found: defaultdict[str, Fused] = defaultdict(Fused)
    for task in builder.tasks:
        words, is_forward = [], task.phase == "forward"
        for part in _parts(task.work):
            if isinstance(part, Sink):
                words += _epilogue(part, is_forward)
            elif is_forward:
                words.append(_NAMES[type(part)])
                if owners.get(part, task.layer) != task.layer:
                    _extend(found[owners[part]].fused_into, [task.layer])
            elif part not in owners:  # else it is the layer's input, evaluated again
                words.append(f"{_NAMES[type(part)]}_grad")
        if isinstance(task.work, Forward) and task.work.update:
            words.append("update")
        _extend(found[task.layer].fusions, words)
    return found


def _parts(thing: Any) -> Iterator[Source | Sink]:
    """The expressions that a kernel evaluates, innermost first, and its sinks."""
    for value in (getattr(thing, one.name) for one in fields(thing)):
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part, Pass | Source) and not isinstance(part, Tensor):
                yield from _parts(part)
            if isinstance(part, Sink | Source) and not isinstance(part, Tensor):
                yield part


def _epilogue(sink: Sink, is_forward: bool) -> list[str]:
    does = {
        "bias": sink.bias,
        "bn_sums": sink.moments,
        "concat": is_forward and sink.target.others,
        "add_grad": sink.addend,
        "relu_grad": sink.gate,
        "bn_grad_sums": sink.products,
    }
    return [word for word, given in does.items() if given]


def _extend(words: list[str], more: list[str]) -> None:
    words += [word for word in dict.fromkeys(more) if word not in words]
