"""One trainer in a process of its own, which takes whole training steps when asked and is frozen in between."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

# glibc then keeps freed activations instead of faulting them in again each step, which can be worth 60% to PyTorch.
TUNED_MALLOC = {"MALLOC_TRIM_THRESHOLD_": "17179869184", "MALLOC_MMAP_MAX_": "0"}


@dataclass(frozen=True)
class Case:
    model: str
    size: int
    batch: int
    file: str | None = None  # for a library's model: where it lies converted

    @property
    def channels(self) -> int:
        return 1 if self.model == "nnunet" else 3

    @property
    def classes(self) -> int:
        return {"resnet20": 10, "unet": 21, "smp_unet": 4, "nnunet": 3}.get(self.model, 1000)

    @property
    def per_pixel(self) -> bool:
        return self.model.endswith("unet")

    def __str__(self) -> str:
        return f"{self.model} {self.size}×{self.size}, batch {self.batch}"


@dataclass(frozen=True)
class Entry:
    trainer: str  # a key of `trainers.BY_NAME`
    threads: int
    precision: str = "fp32"
    guard: bool = True
    tuned_malloc: bool = False
    folder: str | None = None  # of images to train on, in place of synthetic data
    comms: dict[str, object] | None = None  # keys of the spec's section
    bucket_mib: int | None = None  # for DistributedDataParallel


def peak_mib(process: int | str = "self") -> float:
    return int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


class Contestant:
    def __init__(self, process: subprocess.Popen[str], entry: Entry) -> None:
        self._process, self._entry = process, entry
        self.facts = self._reply()  # comes when it is ready for its first step

    def take_steps(self, count: int) -> float:
        """Seconds for a step, over `count` of them."""
        os.killpg(self._process.pid, signal.SIGCONT)
        print(count, file=self._process.stdin, flush=True)
        return self._reply()["seconds"] / count

    def peak_mib(self) -> float:
        """The process's peak resident size so far. Unlike `ru_maxrss`, it does not inherit the parent's."""
        return peak_mib(self._process.pid)

    def _reply(self) -> dict:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._entry} ended with status {self._process.wait()}")
        os.killpg(self._process.pid, signal.SIGSTOP)  # idle thread pools spin, and would slow whoever runs next
        return json.loads(line)


@contextmanager
def started(case: Case, entry: Entry, environment: Mapping[str, str] | None = None) -> Iterator[Contestant]:
    inherited = {name: value for name, value in os.environ.items() if name not in TUNED_MALLOC}
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.contestant", json.dumps([asdict(case), asdict(entry)])],
        cwd=Path(__file__).parents[1],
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


def _serve(case: Case, entry: Entry) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library's chatter must not be taken for a reply
    from benchmarks import trainers

    with trainers.BY_NAME[entry.trainer](case, entry) as (step, facts, _):
        print(json.dumps(facts), file=replies, flush=True)
        for line in sys.stdin:
            start = time.perf_counter()
            for _ in range(int(line)):
                step()
            print(json.dumps({"seconds": time.perf_counter() - start}), file=replies, flush=True)


if __name__ == "__main__":
    case_fields, entry_fields = json.loads(sys.argv[1])
    _serve(Case(**case_fields), Entry(**entry_fields))
