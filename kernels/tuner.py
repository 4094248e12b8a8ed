"""Measure, then choose: times a pass's choices on a slice of the batch, and remembers the winner on disk."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fusefleet.kernels.codegen.cache import digest
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.conv.choices import Machine
from fusefleet.kernels.conv.passes import BothGradients, Pass
from fusefleet.kernels.conv.shape import Choice
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.runtime.pool import Pool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.sources import Tensor

T = TypeVar("T")
Way = list[tuple[Pass, Choice]]  # a job in one piece, or in its halves

_SLICE_FLOPS = 4e9  # for each thread: long enough for the packing to weigh what it does in a step
_MOST_TURNS, _ENOUGH_SECONDS = 10, 0.03


class Tuner:
    def __init__(self, pool: Pool, batch: int, timed: bool) -> None:
        """Not `timed`, it follows a fixed rule, so that separate runs give the same bits."""
        target = pool.compiler.target
        self.pool, self.timed = pool, timed
        self.machine = Machine(target.isa, target.l2_bytes, pool.threads, batch)

    def choose(self, job: Pass, wait: bool = True) -> Way | None:
        """Unless it may `wait`, gives None while another process is choosing for the same job."""
        # Layers of one shape share a choice, whatever is fused into them.
        name = "choice_" + digest(f"{job.name} {job.layer} {self.machine} {self.timed}")
        stored = self.pool.compiler.cache.get(name, lambda: self._encode(self._best(job)), wait)
        if stored is None:
            return None
        parts = {part.name: part for part in (job, *getattr(job, "halves", ()))}
        return [(parts[part], Choice(**fields)) for part, fields in json.loads(stored).items()]

    @staticmethod
    def _encode(way: Way) -> bytes:
        return json.dumps({job.name: dataclasses.asdict(choice) for job, choice in way}).encode()

    def _best(self, job: Pass) -> Way:
        ways: list[Way] = [[(job, choice)] for choice in job.choices(self.machine)]
        if isinstance(job, BothGradients) and (self.timed or not ways):
            ways.append([chosen for half in job.halves for chosen in self._best(half)])
        return ways[int(np.argmin(self._seconds(ways)))] if self.timed and len(ways) > 1 else ways[0]

    def _seconds(self, ways: Sequence[Way]) -> list[float]:
        """The best time of each. They take turns, and those far behind drop out."""
        machine, flops = self.machine, ways[0][0][0].layer.shape.flops
        batch = min(machine.batch, machine.threads * math.ceil(_SLICE_FLOPS / flops))
        stand_ins: dict[Buffer, Buffer] = {}
        programs: list[Program] = []
        for way in ways:
            jobs = [(_detached(job, stand_ins, batch / machine.batch), choice) for job, choice in way]
            kernels = [kernel for job, choice in jobs for kernel in job.kernels(choice, machine)]
            programs.append(Program(self.pool, kernels, arena=programs[-1].arena if programs else None))
        for program in programs:
            program.arena[::4096] = 0  # so that no first run pays for its pages
        best = [math.inf] * len(programs)
        for turn in range(_MOST_TURNS):
            close = [i for i, seconds in enumerate(best) if seconds <= min(best) * (1.5 if turn < 2 else 1.15)]
            if len(close) == 1 or (turn >= 3 and turn * min(best) > _ENOUGH_SECONDS):
                break
            for index in close:
                best[index] = min(best[index], programs[index].seconds(batch))
        return best


def _detached(part: T, stand_ins: dict[Buffer, Buffer], share: float = 1, within_tensor: bool = False) -> T:
    """The same job on zeroed memory of its own, with only a share of each tensor's batch."""
    result: object = part
    if isinstance(part, Buffer):
        if part not in stand_ins:
            size = math.ceil(part.size * share) if within_tensor else part.size
            memory = allocate(Buffer(size, part.dtype).nbytes, np.uint8)
            memory[:] = 0  # untouched pages would all be one page, always in cache
            stand_ins[part] = Buffer(size, part.dtype, memory)
        result = stand_ins[part]
    elif isinstance(part, tuple):
        result = tuple(_detached(item, stand_ins, share) for item in part)
    elif dataclasses.is_dataclass(part) and not isinstance(part, type):
        inside = isinstance(part, Tensor)
        fields = {f.name: _detached(getattr(part, f.name), stand_ins, share, inside) for f in dataclasses.fields(part)}
        result = dataclasses.replace(part, **fields)
    return result  # type: ignore[return-value]
