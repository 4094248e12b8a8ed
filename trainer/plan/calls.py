"""Graph → tasks → choices → the flat list of calls."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.cache import sharing_work
from fusefleet.kernels.codegen.compiler import Progress
from fusefleet.kernels.codegen.kernel import Kernel, describe
from fusefleet.kernels.codegen.values import ceil_div
from fusefleet.kernels.convolution.choices import Machine
from fusefleet.kernels.convolution.lowering import kernels_for
from fusefleet.kernels.convolution.passes import BothGradients, Forward, InputGradient, Pass, WeightGradient
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.dice import BLOCK, DiceFactors, DiceSums
from fusefleet.kernels.elementwise import Check
from fusefleet.kernels.loss import Labels, Loss, LossGradient
from fusefleet.kernels.sources import Source, Tensor
from fusefleet.kernels.tuner import Tuner
from fusefleet.trainer.plan.batch import Head
from fusefleet.trainer.plan.builder import PlanBuilder, Setup, laid_out
from fusefleet.trainer.plan.epilogues import fuse, overwrites
from fusefleet.trainer.plan.layers import LAYERS
from fusefleet.trainer.plan.operations import Operation
from fusefleet.trainer.plan.recomputing import within

Choices = Mapping[str, Choice]  # by "LAYER/pass"


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    task: Operation  # narrowed to what this kernel alone makes, needs and finishes
    order: int  # its task's place before choices were made, which is the same on every rank
    choice: Choice | None = None


@dataclass(frozen=True)
class Plan:
    tasks: list[Operation]
    in_place: dict[Buffer, Buffer]  # for a new buffer, the old one whose memory it takes
    values: dict[str, Source]  # each layer's output, which in training can be read once its leaves are made
    logits: Tensor
    words: dict[Source, tuple[str, str]]  # for an expression: its layer, and what `check` calls it


def plan_tasks(setup: Setup) -> Plan:
    b, images = PlanBuilder(setup), setup.batch.images
    first, *nodes = b.nodes
    b.values[first.name] = tensor = Tensor(Buffer.over(images), *laid_out(first.shape))
    if setup.training:
        b.run(Check(tensor), first.name, tensor)
    values = dict(b.values)
    for node in nodes:
        LAYERS[type(node)][0](b, node)
        if node.name in b.outputs:
            b.stored(node.name, dense=True)
        values[node.name] = b.values[node.name]
        if (kept := setup.batch.watched.get(node.name)) is not None:
            b.store(values[node.name], node.name, Tensor(Buffer.over(kept), *laid_out(node.shape)))
    logits = [_plan_loss(b, head) for head in setup.batch.heads[: None if setup.training else 1]]
    b.phase = "backward"
    for node in reversed(nodes):
        if setup.training and node.name in b.flow.wanted:
            LAYERS[type(node)][1](b, node)
            b.finish_shared(node)
    tasks = fuse(b.tasks, setup.training)
    if setup.training and setup.arena_limit is not None:
        tasks = within(tasks, setup.arena_limit)
    return Plan(tasks, overwrites(tasks, setup.training), values, logits[0], b.words)


def _plan_loss(b: PlanBuilder, head: Head) -> Tensor:
    """Plans one output's loss, and returns its logits."""
    batch, logits, learning, dice = b.setup.batch, b.stored(head.node), None, None
    formula = head.formula if b.setup.training else replace(head.formula, objective=head.formula.objective.plain)
    mixing = (head.mixed_labels, batch.mixed_shares) if formula.objective.mixing else ()
    labels, factors = Labels(*map(Buffer.over, (head.labels, *mixing))), Buffer.over(formula.factors)
    if formula.has_dice:
        dice = Buffer(b.setup.capacity * 2 * logits.channels)
        sums = Buffer(dice.size * ceil_div(head.pixels, BLOCK))
        b.run(DiceSums(logits, labels, formula.softmax, formula.probability, sums), "loss")
        scale, values = Buffer.over(head.dice_scale), Buffer.over(head.dice)
        b.run(DiceFactors(head.pixels, logits.channels, sums, factors, scale, values, dice), "loss")
    if b.setup.training:
        scale, weights = Buffer.over(head.scale), Buffer.over(head.weights)
        learning = LossGradient(b.tensor(head.node), formula.slope, scale, formula.weight, weights, dice)
        b.seed(head.node, learning.gradient)
    losses, predictions = Buffer.over(head.losses), Buffer.over(head.predictions)
    kernel = Loss(logits, labels, formula.softmax, formula.value, factors, losses, predictions, learning)
    b.run(kernel, "loss", Tensor(losses, head.pixels, 1, 1))
    return logits


def choose(tasks: list[Operation], tuner: Tuner, progress: Progress) -> dict[str, Choice]:
    passes = [(task.layer, task.work) for task in tasks if isinstance(task.work, Pass) and not task.is_repeat]
    choices: dict[str, Choice] = {}
    chosen = sharing_work(passes, lambda named, wait: tuner.choose(named[1], wait))
    for done, ((layer, _), way) in enumerate(chosen, 1):
        choices |= {choice_key(layer, part): choice for part, choice in way}
        progress(done, len(passes))
    return choices


def expand(tasks: list[Operation], choices: Choices, machine: Machine) -> list[Call]:
    calls: list[Call] = []
    for order, task in enumerate(tasks):
        if isinstance(task.work, Pass):
            calls += _conv_calls(task, task.work, order, choices, machine)
        else:
            calls.append(Call(task.work, task, order))
    return calls


def _conv_calls(task: Operation, work: Pass, order: int, choices: Choices, machine: Machine) -> Iterator[Call]:
    if isinstance(work, BothGradients) and choice_key(task.layer, work) not in choices:
        for half in work.halves:
            yield from _conv_calls(task, half, order, choices, machine)
        return
    choice = choices[choice_key(task.layer, work)]
    for kernel in kernels_for(work, choice, machine):
        yield Call(kernel, _role(task, work, describe(kernel)[1]), order, choice)


def _role(task: Operation, work: Pass, uses: list[Buffer]) -> Operation:
    """The part of a task that one of its pass's kernels does, inferred from the buffers that the kernel uses."""
    if isinstance(work, WeightGradient | BothGradients) and work.gradient in uses:
        return replace(task, work=work)
    if isinstance(work, Forward) and work.update and work.update.gradient in uses:
        return replace(task, phase="update", result=None)
    if not isinstance(work, Forward | InputGradient | BothGradients):
        return Operation(work, task.layer, "weight_gradient")
    result = work.sink.target if work.sink.target.buffer in uses else None
    return Operation(work, task.layer, "forward" if task.phase == "forward" else "backward", result)


def choice_key(layer: str, work: Pass) -> str:
    return f"{layer}/{work.name}"
