"""The memory that a rank will need, without compiling or touching any."""

from fusefleet.configs.graph import Graph
from fusefleet.configs.sections.train import AnyOptimizer, Sgd
from fusefleet.trainer.plan.batch import BatchBuffers
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import Plan, plan_tasks
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.plan.recomputing import arena_bytes


def bare_plan(graph: Graph, capacity: int, bf16: bool) -> Plan:
    """A training step's tasks, on memory that is never touched."""
    return _planned(ModelState(graph, Sgd()), BatchBuffers(graph, 1), capacity, bf16, None)


def footprint(
    graph: Graph, capacity: int, precision: str, optimizer: AnyOptimizer | None = None, limit: int | None = None
) -> int:
    """The bytes of the arena and `beside_arena`, with as much recomputed as it takes to keep within the `limit`."""
    model, sample = ModelState(graph, optimizer or Sgd()), BatchBuffers(graph, 1)
    fixed = beside_arena(model, sample, capacity)
    return fixed + arena_bytes(_planned(model, sample, capacity, precision == "bf16", limit and limit - fixed).tasks)


def beside_arena(model: ModelState, batch: BatchBuffers, capacity: int) -> int:
    """Bytes of weights, gradients and solver state, of the largest layer's packed weights, and of a batch."""
    packed = 4 * max(buffer.nbytes for buffer in model.parameters.buffers.values())  # as Winograd's are
    state = sum(array.nbytes for array in model.arrays) + model.parameters.gradient.nbytes
    samples = batch.images.nbytes + 4 * sum(head.labels.nbytes for head in batch.heads)
    return packed + state + capacity * samples // len(batch.images)


def _planned(model: ModelState, sample: BatchBuffers, capacity: int, bf16: bool, arena_limit: int | None) -> Plan:
    return plan_tasks(Setup(model, sample, capacity, 1, bf16, sync_bn=None, training=True, arena_limit=arena_limit))
