"""What the plan of a training step fuses, read from its tasks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from fusefleet.configs.graph import Concat, Graph
from fusefleet.configs.sections.train import Sgd
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.convolution.passes import Forward
from fusefleet.kernels.sources import Apply, Source
from fusefleet.trainer.plan.batch import BatchBuffers
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import Plan, plan_tasks
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.plan.operations import Operation


@dataclass(frozen=True)
class Fused:
    fusions: list[str] = field(default_factory=list)  # the work that a layer's kernels do on the way
    fused_into: list[str] = field(default_factory=list)  # the layers that evaluate this one as they read it


def fusions(graph: Graph, updating: bool) -> defaultdict[str, Fused]:
    """What is fused, by layer. `updating` is as in `Setup`."""
    setup = Setup(
        ModelState(graph, Sgd()), BatchBuffers(graph, 1), 1, 1, False, sync_bn=None, training=True, updating=updating
    )
    plan = plan_tasks(setup)
    found: defaultdict[str, Fused] = defaultdict(Fused)
    for task in plan.tasks:
        _extend(found[task.layer].fusions, [word for _, word in fused_work(task, plan)])
        for member in task.members if task.phase == "forward" else ():
            for layer, _ in _named_terms(member, plan):
                _extend(found[layer].fused_into, [task.layer] * (layer not in (task.layer, member.layer)))
        if task.phase == "forward" and task.sink and any(target.others for target, _ in task.sink.stores):
            _extend(found[task.layer].fusions, [] if isinstance(graph[task.layer], Concat) else ["concat"])
    return found


def fused_work(task: Operation, plan: Plan) -> Iterator[tuple[str, str]]:
    """What a task's kernels do beside their own work, as (layer, word)."""
    for member in task.members:
        # Going backward, any other term is just the layer's input, evaluated again.
        yield from (term for term in _named_terms(member, plan) if task.phase == "forward" or term[1].endswith("_grad"))
        if member.word and member.layer != task.layer:
            yield member.layer, member.word
    if isinstance(task.work, Forward) and task.work.update:
        yield task.layer, "update"


def _named_terms(task: Operation, plan: Plan) -> Iterator[tuple[str, str]]:
    return (plan.words[term] for term in _terms(task.work) if term in plan.words)


def _terms(thing: Any) -> Iterator[Source]:
    """The expressions that a kernel evaluates, innermost first."""
    if isinstance(thing, Source):
        yield from (term for term in thing.terms if isinstance(term, Apply))
    elif isinstance(thing, tuple) or (is_dataclass(thing) and not isinstance(thing, Buffer)):
        for part in thing if isinstance(thing, tuple) else (getattr(thing, one.name) for one in fields(thing)):
            yield from _terms(part)


def _extend(words: list[str], more: list[str]) -> None:
    words += [word for word in dict.fromkeys(more) if word not in words]
