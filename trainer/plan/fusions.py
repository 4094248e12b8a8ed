"""What the plan of a training step fuses, read from its tasks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from fusefleet.configs.graph import Concat, Graph
from fusefleet.configs.sections.train import Sgd
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.convolution.passes import Forward
from fusefleet.kernels.sources import Apply, Source
from fusefleet.trainer.plan.batch import Batch
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import plan_tasks
from fusefleet.trainer.plan.model import Model


@dataclass(frozen=True)
class Fused:
    fusions: list[str] = field(default_factory=list)  # the work that a layer's kernels do on the way
    fused_into: list[str] = field(default_factory=list)  # the layers that evaluate this one as they read it


def fusions(graph: Graph, updating: bool) -> defaultdict[str, Fused]:
    """By layer. `updating` is as in `Setup`."""
    setup = Setup(Model(graph, Sgd()), Batch(graph, 1), 1, 1, False, sync_bn=None, training=True, updating=updating)
    plan = plan_tasks(setup)
    found: defaultdict[str, Fused] = defaultdict(Fused)
    for task in plan.tasks:
        words, is_forward = [], task.phase == "forward"
        for member in task.members:
            for layer, word in (plan.words[term] for term in _terms(member.work) if term in plan.words):
                if is_forward or word.endswith("_grad"):  # else it is the layer's input, evaluated again
                    words.append(word)
                if is_forward and layer not in (task.layer, member.layer):
                    _extend(found[layer].fused_into, [task.layer])
            if member.word and member.layer != task.layer:
                words.append(member.word)
        if is_forward and task.sink and any(target.others for target, _ in task.sink.stores):
            words += [] if isinstance(graph[task.layer], Concat) else ["concat"]
        if isinstance(task.work, Forward) and task.work.update:
            words.append("update")
        _extend(found[task.layer].fusions, words)
    return found


def _terms(thing: Any) -> Iterator[Source]:
    """The expressions that a kernel evaluates, innermost first."""
    if isinstance(thing, Source):
        yield from (term for term in thing.terms if isinstance(term, Apply))
    elif isinstance(thing, tuple) or (is_dataclass(thing) and not isinstance(thing, Buffer)):
        for part in thing if isinstance(thing, tuple) else (getattr(thing, one.name) for one in fields(thing)):
            yield from _terms(part)


def _extend(words: list[str], more: list[str]) -> None:
    words += [word for word in dict.fromkeys(more) if word not in words]
