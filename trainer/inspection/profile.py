"""Times each layer's passes inside real training steps, against what this machine can do."""

import itertools
from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.codegen.kernel import describe
from fusefleet.kernels.convolution.passes import BothGradients, InputGradient, Pass
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.stems import stacked
from fusefleet.kernels.peak import Peak, measure_peak
from fusefleet.system.topology import place_rank, rank_memory, read_topology
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.inspection.check import gain_of
from fusefleet.trainer.job import TrainingJob
from fusefleet.trainer.plan.calls import Call
from fusefleet.trainer.settings import settings_for
from fusefleet.trainer.weights.fitting import initial_state


@dataclass(frozen=True)
class ProfileRow:
    layer: str
    pass_: str
    algorithm: str
    seconds: float
    arithmetic: float  # the multiply-adds that the algorithm really does, as a share of its unit's peak
    bandwidth: float  # its buffers' bytes a second, as a share of the peak; over 1 if caches serve it


@dataclass(frozen=True)
class Profile:
    isa: str
    precision: str
    threads: int
    batch: int
    peak: Peak
    arena_bytes: int
    rows: list[ProfileRow]
    bf16_gain: float | None  # an estimate


def profile_job(job: TrainingJob, steps: int, progress: Progress) -> Profile:
    """One rank takes the whole batch. A call's time is its median over the steps."""
    topology = read_topology()
    settings = settings_for(job, 1, place_rank(topology, [topology.cpus], 0, job.spec.fleet.threads), rank_memory(1))
    batch = settings.capacity
    with Engine(job.graph, settings, None, progress) as engine:
        peak = measure_peak(engine.pool)
        engine.load(initial_state(job.graph, job.spec))
        fill(job.data, job.data.train, np.arange(batch), engine.images, engine.labels)
        engine.step(1, batch, batch, lr=0)  # touches the memory, and leaves an update due in every step below
        times = np.empty((steps, len(engine.calls)))
        for step, index in np.ndindex(*times.shape):
            times[step, index] = engine.program.seconds(batch, index, index + 1)
            if index == 0:
                progress("timing", step, steps)
        timed = zip(engine.calls, np.median(times, axis=0), strict=True)
        rows = [_row(*key, list(group), batch, peak) for key, group in itertools.groupby(timed, lambda t: _pass(t[0]))]
        arena = engine.program.arena.size
        return Profile(engine.isa, engine.precision, settings.threads, batch, peak, arena, rows, gain_of(job))


def _pass(call: Call) -> tuple[str, str]:
    """A layer's update counts with its forward pass, into which it is fused."""
    task = call.task
    if isinstance(task.work, Pass):
        return task.layer, task.work.name
    return task.layer, "forward" if task.phase in ("forward", "update") else "backward"


def _row(layer: str, pass_: str, timed: list[tuple[Call, float]], batch: int, peak: Peak) -> ProfileRow:
    calls, seconds = [call for call, _ in timed], float(sum(seconds for _, seconds in timed))
    algorithm = next((call.choice.algorithm for call in calls if call.choice), type(calls[-1].kernel).__name__)
    flops = _flops(calls[-1]) * batch
    traffic = sum(buffer.nbytes for call in calls for buffer in describe(call.kernel)[1])
    choice = calls[-1].choice
    most = peak.bf16_flops if choice and (choice.unit or choice.paired) else peak.flops
    return ProfileRow(layer, pass_, algorithm, seconds, flops / seconds / most, traffic / seconds / peak.bandwidth)


def _flops(call: Call) -> float:
    work = call.task.work
    if not isinstance(work, Pass) or call.choice is None:
        return 0
    shape, m = work.layer.shape, call.choice.winograd
    flops = shape.flops * (call.choice.bundle or 1) * (2 if isinstance(work, BothGradients) else 1)
    if call.choice.stacked:
        shape = stacked(shape)
        flops = shape.flops
    return flops * Scheme(shape, m, isinstance(work, InputGradient | BothGradients)).share if m else flops
