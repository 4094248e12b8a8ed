"""Project a training step onto many cores, and name the calls that waste the most. One idle core is enough.

python -m benchmarks.cores
python -m benchmarks.cores resnet18:224:64 --threads 32 64 --precision bf16

The step is planned for N threads by the fixed rule, and each thread's share of each call is timed alone. A stage, which
is the calls between two barriers, then takes as long as its slowest thread and a barrier. What the first thread does
between the calls is timed too. That leaves out memory bandwidth, so a second figure also holds each stage to one trip
of each of its buffers at a full server's rate, as if no cache kept anything between calls. Neither knows of lines that
move between cores, or of slower clocks.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.contests import prepared
from benchmarks.steps import parse_case
from fusefleet.cli.bench.contestant import BenchConfig, Workload
from fusefleet.cli.bench.trainers import SGD, spec_of
from fusefleet.kernels.codegen.kernel import describe
from fusefleet.kernels.runtime.walker import GROUP
from fusefleet.system.topology import Placement
from fusefleet.trainer.data.feeder import pieces_for
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.job import open_job
from fusefleet.trainer.settings import settings_for
from fusefleet.trainer.weights.fitting import initial_state

USUAL = ("resnet50", "resnet18", "resnet20", "unet:128:2")


@dataclass(frozen=True)
class Server:
    """What is assumed, and not measured."""

    bandwidth: float  # bytes a second, for each core
    arrival: float  # seconds for a thread to raise one of a barrier's counters, which they do in turn

    def barrier(self, threads: int) -> float:
        """The counter of a group, that of the groups, and the release."""
        return (min(threads, GROUP) + -(-threads // GROUP) + 1) * self.arrival if threads > 1 else 0


@dataclass(frozen=True)
class Step:
    names: list[tuple[str, str]]  # of each stage's longest call: its layer and phase, and its kernel
    shares: np.ndarray  # [stages, threads] seconds
    traffic: np.ndarray  # [stages] bytes
    serial: float  # seconds outside the calls, with the first thread's piece of loading the batch

    @property
    def threads(self) -> int:
        return self.shares.shape[1]

    def seconds(self, server: Server, limited: bool = False) -> np.ndarray:
        """Of each stage."""
        least = self.traffic / (self.threads * server.bandwidth) if limited else 0
        return np.maximum(self.shares.max(1), least) + server.barrier(self.threads)

    def total(self, server: Server, limited: bool = False) -> float:
        return float(self.seconds(server, limited).sum()) + self.serial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="*", type=parse_case, default=list(map(parse_case, USUAL)), help="MODEL[:SIZE[:BATCH]]")
    add("--threads", nargs="+", type=int, default=[4, 8, 16, 32, 64, 128])
    add("--precision", choices=["fp32", "bf16"], default="fp32")
    add("--rounds", type=int, default=5, help="a share's time is its least over so many steps")
    add("--gb-per-core", type=float, default=4, help="the memory's bandwidth, in GB/s")
    add("--arrival-ns", type=float, default=40, help="to raise a barrier's counter")
    add("--worst", type=int, default=8, help="how many calls to name, for the most threads up to 64")
    options = parser.parse_args()
    server = Server(options.gb_per_core * 1e9, options.arrival_ns * 1e-9)
    named = max((count for count in options.threads if count <= 64), default=min(options.threads))
    for given in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            case, _ = prepared(given, Path(folder, "model"), cold=False)
            alone, steps = measure(case, 1, options.precision, options.rounds), {}
            print(
                f"\n{case}, {options.precision}: a projection from {alone.total(server) * 1e3:.1f} ms on one thread\n"
            )
            heading = "threads", "ms", "efficiency", "busy", "barriers", "serial", "GB moved"
            print(_row(*heading, f"efficiency at {options.gb_per_core:g} GB/s a core") + "\n" + "|---" * 8 + "|")
            for threads in options.threads:
                steps[threads] = measure(case, threads, options.precision, options.rounds)
                print(_summary(steps[threads], alone, server), flush=True)
        print(_worst(steps[named], server, options.worst))


def measure(case: Workload, threads: int, precision: str, rounds: int) -> Step:
    job, batch = open_job(spec_of(case, BenchConfig("fusefleet", threads, precision))), case.batch
    with Engine(job.graph, replace(settings_for(job, 1, Placement(threads, ())), reproducible=True)) as engine:
        engine.load(initial_state(job.graph, job.spec))
        fill(job.data, job.data.train, np.arange(batch), engine.images, engine.labels)
        piece = np.arange(-(-batch // pieces_for(batch, engine.images[0].size, threads)))
        calls, serial = [], []

        def run(count: int, start: int = 0, stop: int | None = None) -> None:
            """In the program's place, so that the real step goes on around it."""
            nonlocal inside
            begun = time.perf_counter()
            calls.extend(engine.program.shares(count, index) for index in range(len(engine.calls))[start:stop])
            inside += time.perf_counter() - begun

        engine.program.run = run
        for step in range(1, rounds + 2):  # the first touches the memory, and has no update to apply
            begun, inside = time.perf_counter(), 0.0
            fill(job.data, job.data.train, piece, engine.images, engine.labels)
            engine.step(step, batch, batch, SGD["lr"])
            serial.append(time.perf_counter() - begun - inside)
        shares, starts = np.reshape(calls, (rounds + 1, -1, threads))[1:].min(0), [s[0] for s in engine.program.stages]
        longest = [engine.calls[max(stage, key=lambda index: shares[index].max())] for stage in engine.program.stages]
        traffic = [sum(buffer.nbytes for buffer in describe(call.kernel)[1]) for call in engine.calls]
        return Step(
            [(f"{call.task.layer} {call.task.phase}", type(call.kernel).__name__) for call in longest],
            np.add.reduceat(shares, starts),
            np.add.reduceat(traffic, starts),
            min(serial[1:]),
        )


def _summary(step: Step, alone: Step, server: Server) -> str:
    """Efficiency is against the plan for one thread, so it also counts the work that a finer split adds."""
    total, ideal = step.total(server), alone.total(server) / step.threads
    barriers = len(step.names) * server.barrier(step.threads)
    shares = (f"{seconds / total:.0%}" for seconds in (ideal, step.shares.mean(1).sum(), barriers, step.serial))
    limited = ideal / step.total(server, limited=True)
    return _row(step.threads, f"{total * 1e3:.2f}", *shares, f"{step.traffic.sum() / 1e9:.2f}", f"{limited:.0%}")


def _worst(step: Step, server: Server, count: int) -> str:
    total, free = step.total(server, limited=True), step.seconds(server)
    # For each stage: 1, the time that threads idle, the time that they wait for memory, and the bytes.
    figures = np.stack(
        [np.ones(len(free)), free - step.shares.mean(1), step.seconds(server, limited=True) - free, step.traffic], 1
    )
    lines = []
    for what, names in {"kernel": [name for _, name in step.names], "call": map(": ".join, step.names)}.items():
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
        for name, own in zip(names, figures, strict=True):
            sums[name] += own
        lines += ["", _row(f"{what}, at {step.threads} threads", "stages", "idle", "waiting for memory", "MB moved")]
        lines.append("|---" * 5 + "|")
        for name, (calls, idle, memory, moved) in sorted(sums.items(), key=lambda row: -row[1][1:3].sum())[:count]:
            lines.append(_row(name, int(calls), f"{idle / total:.1%}", f"{memory / total:.1%}", f"{moved / 1e6:.1f}"))
    return "\n".join(lines)


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    main()
