"""The memory that a rank will need, without compiling or touching any."""

from fusefleet.configs.graph import Graph
from fusefleet.configs.sections.train import AnyOptimizer, Sgd
from fusefleet.kernels.codegen.kernel import describe
from fusefleet.kernels.runtime.memory import place
from fusefleet.trainer.plan.batch import BatchBuffers
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import Plan, plan_tasks
from fusefleet.trainer.plan.model import ModelState


def bare_plan(
    graph: Graph, capacity: int, bf16: bool, optimizer: AnyOptimizer | None = None
) -> tuple[Plan, ModelState, BatchBuffers]:
    """A training step's tasks, on memory that is never touched. The batch has room for one sample."""
    model, sample = ModelState(graph, optimizer or Sgd()), BatchBuffers(graph, 1)
    return plan_tasks(Setup(model, sample, capacity, 1, bf16, sync_bn=None, training=True)), model, sample


def footprint(graph: Graph, capacity: int, precision: str, optimizer: AnyOptimizer | None = None) -> int:
    """Bytes of activations, weights, gradients and solver state, and of the largest layer's packed weights."""
    plan, model, sample = bare_plan(graph, capacity, precision == "bf16", optimizer)
    arena = place([describe(task.work)[1] for task in plan.tasks], plan.in_place)[1]
    packed = 4 * max(buffer.nbytes for buffer in model.parameters.buffers.values())  # as Winograd's are
    state = sum(array.nbytes for array in model.arrays) + model.parameters.gradient.nbytes
    labels = 4 * sum(head.labels.nbytes for head in sample.heads)
    return arena + packed + state + capacity * (sample.images.nbytes + labels)
