"""One trainer in a process of its own, which takes whole training steps when asked and is frozen in between."""

from __future__ import annotations

import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from fusefleet.configs.errors import InputError

# glibc then keeps freed activations instead of faulting them in again each step, which can be worth 60% to PyTorch.
TUNED_MALLOC = {"MALLOC_TRIM_THRESHOLD_": "17179869184", "MALLOC_MMAP_MAX_": "0"}
WARM_UP_STEPS = 3  # the first compiles, and the second is the first with momentum
SERVER = (sys.executable, "-P", "-m", "fusefleet.cli.bench.trainers")


@dataclass(frozen=True)
class Workload:
    model: str
    size: int | Sequence[int]  # the side of an image, or the sides of a volume
    batch: int
    classes: int = 1000
    channels: int = 3
    file: str | None = None  # for a library's model: where it lies converted
    arrays: str | None = None  # for volumes: a file of random ones, with their masks
    caches: str | None = None  # a folder of its own for what both sides compile, in place of the user's

    @property
    def sides(self) -> tuple[int, ...]:
        return (self.size, self.size) if isinstance(self.size, int) else tuple(self.size)

    @property
    def is_volume(self) -> bool:
        return len(self.sides) == 3

    @property
    def per_pixel(self) -> bool:
        return self.is_volume or self.model.endswith("unet")

    def __str__(self) -> str:
        return f"{self.model} {'×'.join(map(str, self.sides))}, batch {self.batch}"


USUAL = (Workload("resnet20", 32, 128, classes=10), Workload("unet", 128, 8, classes=21))


def parse_case(text: str, usual: Sequence[Workload] = USUAL) -> Workload:
    """For a `usual` case of volumes, SIZE is a cube's side or DxHxW."""
    if not (found := re.fullmatch(r"(\w+)(?::(\d{1,9}(?:x\d{1,9}x\d{1,9})?))?(?::(\d{1,9}))?", text, re.ASCII)):
        raise InputError(f"a step is named MODEL, MODEL:SIZE or MODEL:SIZE:BATCH, as in resnet18:160:64, not {text!r}")
    case = next((case for case in usual if case.model == found[1]), Workload(found[1], 224, 32))
    if sides := tuple(map(int, found[2].split("x"))) if found[2] else ():
        if len(sides) > len(case.sides):
            raise InputError(f"{case.model} is timed on square images, so its SIZE is one number, not {found[2]}")
        case = replace(case, size=(sides * 3)[:3] if case.is_volume else sides[0])
    return replace(case, batch=int(found[3] or case.batch))


@dataclass(frozen=True)
class BenchConfig:
    trainer: str  # a key of the server's table
    threads: int
    precision: str = "fp32"
    ranks: int = 1
    guard: bool = True
    memory_share: float | None = None  # of the network's usual footprint, to keep within by recomputing
    tuned_malloc: bool = False
    channels_last: bool = True  # PyTorch's layout; for volumes the other may be faster
    folder: str | None = None  # of images to train on, in place of synthetic data
    comms: dict[str, object] | None = None  # keys of the spec's section
    bucket_mib: int | None = None  # for DistributedDataParallel


class Trainer(NamedTuple):
    step: Callable[[], object]
    facts: dict[str, Any]  # reported with the results
    rest: Callable[[], None] = lambda: None  # called after the last step, to finish work that is still under way


Trainers = Mapping[str, Callable[[Workload, BenchConfig], AbstractContextManager[Trainer]]]


class ContestantError(RuntimeError):
    """Its process has ended."""


def peak_mib(process: int | str = "self") -> float:
    return int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


class Contestant:
    def __init__(self, process: subprocess.Popen[str], entry: BenchConfig) -> None:
        self._process, self._entry = process, entry
        self.facts = self._reply()  # comes when it is ready for its first step

    def take_steps(self, count: int) -> float:
        """Seconds for a step, over `count` of them."""
        os.killpg(self._process.pid, signal.SIGCONT)
        print(count, file=self._process.stdin, flush=True)
        return self._reply()["seconds"] / count

    def steps_in(self, seconds: float) -> int:
        """Warms it up, and gives the number of steps for a turn of this length, which is two at least."""
        self.take_steps(WARM_UP_STEPS - 1)
        return max(2, math.ceil(seconds / self.take_steps(1)))

    def peak_mib(self) -> float:
        """The process's peak resident size so far. Unlike `ru_maxrss`, it does not inherit the parent's."""
        return peak_mib(self._process.pid)

    def _reply(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise ContestantError(f"{self._entry.trainer} ended with status {self._process.wait()}")
        os.killpg(self._process.pid, signal.SIGSTOP)  # idle thread pools spin, and would slow whoever runs next
        return json.loads(line)


@contextmanager
def started(
    case: Workload, entry: BenchConfig, environment: Mapping[str, str] | None = None, server: Sequence[str] = SERVER
) -> Iterator[Contestant]:
    """`server` is a command that calls `serve`."""
    if entry.ranks > 1:
        from fusefleet.api.launchers.mpi import find_mpiexec

        server = [find_mpiexec(), "-launcher", "fork", "-hosts", "localhost", "-n", str(entry.ranks), *server]
    inherited = {name: value for name, value in os.environ.items() if name not in TUNED_MALLOC}
    if case.caches:  # PyTorch keeps precompiled headers under TMPDIR
        inherited |= {"FUSEFLEET_CACHE": f"{case.caches}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{case.caches}/torch"}
        inherited |= {"TMPDIR": case.caches}
    with subprocess.Popen(
        [*server, json.dumps([asdict(case), asdict(entry)])],
        env={**inherited, **(TUNED_MALLOC if entry.tuned_malloc else {}), **(environment or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,  # so that torch.compile's helpers freeze with it
    ) as process:
        try:
            yield Contestant(process, entry)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
        os.killpg(process.pid, signal.SIGCONT)  # it ends when its input is closed


def serve(trainers: Trainers) -> None:
    """The contestant's side. In a fleet, rank 0 takes the requests and replies."""
    case_fields, entry_fields = json.loads(sys.argv[1])
    case, entry, replies = Workload(**case_fields), BenchConfig(**entry_fields), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library's chatter must not be taken for a reply
    with trainers[entry.trainer](case, entry) as trainer:
        fleet = None
        if entry.ranks > 1:
            from fusefleet.comms.fleet import join

            fleet = join()

        def request_after(reply: dict[str, Any]) -> str:
            line = ""
            if fleet is None or fleet.rank == 0:
                print(json.dumps(reply), file=replies, flush=True)
                line = sys.stdin.readline()
            return fleet.all_gather(line)[0] if fleet else line

        line = request_after(trainer.facts)
        while line:
            start = time.perf_counter()
            for _ in range(int(line)):
                trainer.step()
            line = request_after({"seconds": time.perf_counter() - start})
        trainer.rest()
