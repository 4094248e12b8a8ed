"""The memory that a job's ranks need beside their networks, and how much that leaves for those."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fusefleet.trainer.job import TrainingJob

RANK_BYTES = 256 << 20  # the interpreter, the compilers and MPI
THREAD_BYTES = 4 << 20  # scratch


def weight_bytes(job: TrainingJob) -> int:
    names = {name for node in job.graph.nodes for name in node.parameters}
    return 4 * sum(math.prod(job.graph.table[name].shape) for name in names)


def overhead(job: TrainingJob, ranks: int, threads: int) -> int:
    """For each rank: all that `footprint` does not count, with a share of what rank 0 alone needs."""
    train, comms, weights = job.spec.train, job.spec.comms, weight_bytes(job)
    own = RANK_BYTES + threads * THREAD_BYTES + job.data.private_bytes + _batch_bytes(job, ranks)
    own += 2 * weights * bool(train.ema)
    # While it writes a checkpoint, rank 0 has a copy of the weights and of the solver's state.
    snapshot = (3 + bool(train.ema)) * weights
    if ranks > 1 and (comms.compression != "none" or comms.local_steps > 1):
        # Each rank has state of its own, which rank 0 gathers and then copies for the checkpoint.
        copies = 1 if comms.local_steps == 1 else 3
        own, snapshot = own + max(copies, 2) * weights, snapshot + 2 * ranks * copies * weights
    return own + snapshot // ranks


def network_limit(job: TrainingJob, ranks: int, threads: int, rank_memory: int | None) -> int | None:
    """The `footprint` above which a rank recomputes tensors, given the bytes that it may use. None: it never does."""
    if job.spec.train.recompute != "auto":
        return 0 if job.spec.train.recompute else None
    return rank_memory and max(rank_memory - overhead(job, ranks, threads), 0)


def _batch_bytes(job: TrainingJob, ranks: int) -> int:
    """A batch's stored lines, which are read and then joined. A patch takes whole lines of its image."""
    source, rows = job.data.train.images, job.data.train.rows
    if source.kind != "files":
        return 0
    height, width = source.sizes(rows).max(axis=0).tolist()
    lines = min(height, job.data.input_shape[1]) if job.spec.data.augments("random_crop") else height
    return 2 * math.ceil(job.spec.train.batch_size / ranks) * lines * width * source.channels * source.dtype.itemsize
