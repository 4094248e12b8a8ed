"""The autotuner: times a pass's choices on a slice of the batch, and caches the fastest on disk."""

import dataclasses
import json
import math
from collections.abc import Sequence

import numpy as np

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.cache import digest
from fusefleet.kernels.codegen.compiler import Progress
from fusefleet.kernels.codegen.kernel import with_buffers
from fusefleet.kernels.convolution.choices import Machine
from fusefleet.kernels.convolution.lowering import choices_for, kernels_for, may_run_in_halves
from fusefleet.kernels.convolution.passes import BothGradients, Pass
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.runtime.views import with_views

Way = list[tuple[Pass, Choice]]  # how to run a pass: whole, or as the two halves of `BothGradients`

_SLICE_FLOPS = 4e9  # for each thread: enough that packing takes the same share of the time as in a step
_SLICE_BYTES = 48e6  # or, where there is little arithmetic, enough bytes to overflow the caches
_MOST_TURNS, _ENOUGH_SECONDS = 10, 0.03
_LONG_SECONDS = 0.1  # runs that add up to this are not worth repeating


class Tuner:
    def __init__(self, pool: ThreadPool, batch: int, timed: bool) -> None:
        """Unless `timed`, the tuner follows a fixed rule, so that separate runs give the same bits."""
        target = pool.compiler.target
        self.pool, self.timed = pool, timed
        self.machine = Machine(target.isa, target.l2_bytes, pool.threads, batch)

    def prepare(self, jobs: Sequence[Pass], progress: Progress) -> None:
        """Compiles all that `choose` will time, on all the pool's CPUs, so that no CPU compiles during the timing."""
        compiler, open_jobs = self.pool.compiler, {self._name(job): job for job in reversed(jobs)}
        whole = [job for name, job in open_jobs.items() if self.timed and name not in compiler.cache]
        parts = [part for job in whole for part in self._parts(job)]
        kernels = [
            kernel
            for job in parts
            for choice in choices_for(job, self.machine)
            for kernel in kernels_for(job, choice, self.machine)
        ]
        compiler.prepare([with_views(kernel) for kernel in kernels], progress, self.pool.cpus[1:])

    def choose(self, job: Pass, wait: bool = True) -> Way | None:
        """The best way to run a pass. Without `wait`, gives None while another process is tuning the same pass."""
        stored = self.pool.compiler.cache.get(self._name(job), lambda: self._encode(self._best(job)), wait)
        if stored is None:
            return None
        parts = {part.name: part for part in self._parts(job)}
        return [(parts[part], Choice(**fields)) for part, fields in json.loads(stored).items()]

    def _name(self, job: Pass) -> str:
        """Layers of one shape share a choice, whatever is fused into them."""
        return "choice_" + digest(f"{job.name} {job.layer} {self.machine} {self.timed}")

    @staticmethod
    def _encode(way: Way) -> bytes:
        return json.dumps({job.name: dataclasses.asdict(choice) for job, choice in way}).encode()

    def _best(self, job: Pass) -> Way:
        if not self.timed:
            return likeliest(job, self.machine)
        ways: list[Way] = [[(job, choice)] for choice in choices_for(job, self.machine)]
        if isinstance(job, BothGradients) and may_run_in_halves(job, self.machine):
            ways.append([chosen for half in job.halves for chosen in self._best(half)])
        return ways[int(np.argmin(self._seconds(ways)))] if len(ways) > 1 else ways[0]

    def _seconds(self, ways: Sequence[Way]) -> list[float]:
        """The best time of each way. They are timed in rounds, and those far behind are dropped."""
        machine, first = self.machine, ways[0][0][0]
        traffic = sum(math.prod(tensor.shape) for tensor in first.tensors) * 4
        each = min(_SLICE_FLOPS / first.layer.shape.flops, _SLICE_BYTES / traffic)
        # Threads can split one volume, so the slice need not have a sample for each thread.
        samples = machine.threads * (each if first.layer.shape.is_volume else math.ceil(each))
        batch = min(machine.batch, math.ceil(samples))
        stand_ins: dict[Buffer, Buffer] = {}
        programs: list[Program] = []
        for way in ways:
            jobs = [(_detached(job, stand_ins, batch / machine.batch), choice) for job, choice in way]
            kernels = [kernel for job, choice in jobs for kernel in kernels_for(job, choice, machine)]
            programs.append(Program(self.pool, kernels, arena=programs[-1].arena if programs else None))
        for program in programs:
            program.arena[::4096] = 0  # touch the pages, so that no first run pays for page faults
        best = [math.inf] * len(programs)
        for turn in range(_MOST_TURNS):
            close = [i for i, seconds in enumerate(best) if seconds <= min(best) * (1.5 if turn < 2 else 1.15)]
            if len(close) == 1 or (turn and turn * min(best) > (_ENOUGH_SECONDS if turn >= 3 else _LONG_SECONDS)):
                break
            for index in close:
                best[index] = min(best[index], programs[index].seconds(batch))
        return best

    def _parts(self, job: Pass) -> tuple[Pass, ...]:
        return job, *(job.halves if isinstance(job, BothGradients) and may_run_in_halves(job, self.machine) else ())


def likeliest(job: Pass, machine: Machine) -> Way:
    """The fixed rule: the cost model's first choice."""
    if (choices := choices_for(job, machine)) or not isinstance(job, BothGradients):
        return [(job, choices[0])]
    return [chosen for half in job.halves for chosen in likeliest(half, machine)]


def _detached(job: Pass, stand_ins: dict[Buffer, Buffer], share: float) -> Pass:
    """The same job on zeroed memory of its own, with only a share of each tensor's batch."""
    batched = {tensor.buffer for tensor in job.tensors}

    def stand_in(buffer: Buffer) -> Buffer:
        if buffer not in stand_ins:
            size = math.ceil(buffer.size * share) if buffer in batched else buffer.size
            memory = allocate(Buffer(size, buffer.dtype).nbytes, np.uint8)
            memory[:] = 0  # untouched pages would all map to the zero page, which is always in cache
            stand_ins[buffer] = Buffer(size, buffer.dtype, memory)
        return stand_ins[buffer]

    return with_buffers(job, stand_in)
