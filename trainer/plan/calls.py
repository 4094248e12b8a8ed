"""Graph → tasks → choices → the flat list of calls."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fusefleet.kernels.codegen.compiler import Progress
from fusefleet.kernels.codegen.kernel import Buffer, Kernel
from fusefleet.kernels.conv.choices import Machine
from fusefleet.kernels.conv.passes import BothGradients, Forward, InputGradient, Pass
from fusefleet.kernels.conv.shape import Choice
from fusefleet.kernels.elementwise import Check
from fusefleet.kernels.loss import CrossEntropy
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.sources import Tensor
from fusefleet.kernels.tuner import Tuner
from fusefleet.trainer.plan.builder import Builder, Setup, Task
from fusefleet.trainer.plan.layers import LAYERS

Choices = Mapping[str, Choice]  # by "LAYER/pass"


class Batch:
    """What goes into a step, and what comes out for each sample."""

    def __init__(self, capacity: int, shape: tuple[int, int, int]) -> None:
        channels, height, width = shape
        self.images = allocate(capacity * height * width * channels).reshape(capacity, height, width, channels)
        self.labels, self.predictions = allocate(capacity, np.int32), allocate(capacity, np.int32)
        self.samples = allocate(capacity, np.int64)  # their numbers in the data set, which dropout draws from
        self.losses = allocate(capacity)
        self.weight = allocate(1)  # of one sample in the global batch


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    task: Task  # says what this very kernel makes, needs and finishes
    order: int  # its task's place before choices were made, which is the same on every rank
    choice: Choice | None = None


def plan_tasks(setup: Setup, batch: Batch) -> Builder:
    b = Builder(setup)
    first, *nodes = setup.graph.nodes
    b.values[first.name] = images = Tensor(Buffer.over(batch.images), *batch.images.shape[1:])
    if setup.training:
        b.tasks.append(Task(Check(images), first.name, "forward", images))
    for node in nodes:
        LAYERS[type(node)][0](b, node)

    last = nodes[-1].name
    labels, losses, predictions = map(Buffer.over, (batch.labels, batch.losses, batch.predictions))
    loss = CrossEntropy(b.stored(last), labels, losses, predictions)
    if not setup.training:
        b.tasks.append(Task(loss, "loss", "forward"))
        return b
    gradient = b.tensor(last)
    b.tasks.append(Task(replace(loss, gradient=gradient, weight=Buffer.over(batch.weight)), "loss", "forward", losses))
    b.contribute(last, gradient)
    for node in reversed(nodes):
        if b.wants_gradient(node.name):
            LAYERS[type(node)][1](b, node)
    return b


def choose(tasks: list[Task], tuner: Tuner, progress: Progress) -> dict[str, Choice]:
    """Ranks with one cache divide the timing among themselves, as each skips what another has begun."""
    passes = [(task.layer, task.work) for task in tasks if isinstance(task.work, Pass)]
    choices: dict[str, Choice] = {}
    waiting = list(passes)
    for wait in (False, True):
        for layer, work in list(waiting):
            if (chosen := tuner.choose(work, wait)) is not None:
                choices |= {_key(layer, part): choice for part, choice in chosen}
                waiting.remove((layer, work))
                progress(len(passes) - len(waiting), len(passes))
    return choices


def expand(tasks: list[Task], choices: Choices, machine: Machine) -> list[Call]:
    calls: list[Call] = []
    for order, task in enumerate(tasks):
        if isinstance(task.work, Pass):
            calls += _conv_calls(task, task.work, order, choices, machine)
        else:
            calls.append(Call(task.work, task, order))
    return calls


def _conv_calls(task: Task, work: Pass, order: int, choices: Choices, machine: Machine) -> Iterator[Call]:
    if isinstance(work, BothGradients) and _key(task.layer, work) not in choices:
        for half in work.halves:
            yield from _conv_calls(task, half, order, choices, machine)
        return
    choice = choices[_key(task.layer, work)]
    kernels = work.kernels(choice, machine)
    backward = Task(work, task.layer, "backward")
    if isinstance(work, Forward):  # pack and update, multiply
        roles = [replace(task, phase="update", result=None), replace(task, updates=None)]
    elif isinstance(work, InputGradient):  # pack, multiply
        roles = [backward, replace(backward, result=work.sink.target)]
    elif isinstance(work, BothGradients):  # pack, multiply twice, collect
        roles = [backward, replace(backward, result=work.inputs.sink.target), replace(task, work=work)]
    else:  # multiply, collect
        roles = [Task(work, task.layer, "weight_gradient"), replace(task, work=work)]
    for kernel, role in zip(kernels, roles, strict=True):
        yield Call(kernel, role, order, choice)


def _key(layer: str, work: Pass) -> str:
    return f"{layer}/{work.name}"
