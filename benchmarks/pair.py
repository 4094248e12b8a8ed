"""A contestant of two ranks, on two hosts or on one. Between turns they sleep in a read."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO

from benchmarks import hosts as two
from fusefleet.cli.bench.contestant import TUNED_MALLOC, BenchConfig, Workload


class Pair:
    def __init__(self, ranks: list[IO[str]]) -> None:
        self._ranks = ranks
        self.take_steps(1)

    def take_steps(self, count: int) -> float:
        """Seconds for a step, over `count` of them. One goes before, so that messages are under way as in a run."""
        for rank in self._ranks:
            print(count, file=rank, flush=True)
        return max(float(rank.readline()) for rank in self._ranks) / count


@contextmanager
def started(case: Workload, entry: BenchConfig, hosts: two.Hosts | None) -> Iterator[Pair]:
    with ExitStack() as held:
        folder = held.enter_context(tempfile.TemporaryDirectory())
        door = held.enter_context(socket.create_server(f"{folder}/door", family=socket.AF_UNIX))
        door.settimeout(900)
        rank = [sys.executable, "-m", "benchmarks.pair", folder, json.dumps([asdict(case), asdict(entry)])]
        mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-n", "2"]
        if hosts is None:
            launches = [([*mpiexec, *rank], {})]
        elif entry.trainer == "eager":
            launches = [
                ([*hosts.inside(n), *rank], TUNED_MALLOC | {"RANK": str(n), "GLOO_SOCKET_IFNAME": "eth0"})
                for n in (0, 1)
            ]
        else:
            launches = [([*hosts.inside(0), *mpiexec, *hosts.launcher_options(), *rank], two.ENVIRONMENT)]
        for command, environment in launches:
            root = Path(__file__).parents[1]
            held.enter_context(
                subprocess.Popen(command, cwd=root, env=os.environ | environment, stdin=subprocess.DEVNULL)
            )
        yield Pair([held.enter_context(held.enter_context(door.accept()[0]).makefile("rw")) for _ in range(2)])


def _serve(folder: str, case: Workload, entry: BenchConfig) -> None:
    from benchmarks import trainers

    rank = int(os.environ.get("RANK") or os.environ["PMI_RANK"])
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])  # each host has a core of its own
    if entry.trainer == "eager":
        import torch

        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with trainers.BY_NAME[entry.trainer](case, entry) as (step, _, rest), socket.socket(socket.AF_UNIX) as door:
        door.connect(f"{folder}/door")
        with door.makefile("rw") as driver:
            for line in driver:
                step()
                start = time.perf_counter()
                for _ in range(int(line)):
                    step()
                seconds = time.perf_counter() - start
                rest()
                print(seconds, file=driver, flush=True)


if __name__ == "__main__":
    case_fields, entry_fields = json.loads(sys.argv[2])
    _serve(sys.argv[1], Workload(**case_fields), BenchConfig(**entry_fields))
