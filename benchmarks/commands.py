"""How long `--help` and the client commands take, from the start of the process to its end.

    python -m benchmarks.commands

It starts a coordinator on loopback, with 30 jobs that have stopped. `submit` is timed with a spec that is refused at
once, since a real one also waits for the check of its data. It exits with 1 if any median is over the limit.
"""

import argparse
import os
import resource
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from fusefleet.api.server import serving
from fusefleet.api.settings import Settings
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.configs.replies import Job, State

LIMIT_S = 0.5
COMMANDS = {  # and the exit status that each should have
    "--help": 0,
    "train --help": 0,
    "jobs": 0,
    "status job0": 0,
    "logs job0": 0,
    "cancel job0": 0,
    "download job0": 2,
    "submit spec.yaml --set train.epochs=3": 2,
}


def time_once(command: list[str], status: int, folder: Path, environment: dict[str, str]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    cpu, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if result.returncode != status:
        raise RuntimeError(f"{command} ended with status {result.returncode}: {result.stderr}")
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=7)
    repeats, token, slowest = parser.parse_args().repeats, secrets.token_hex(16), 0.0
    with tempfile.TemporaryDirectory(prefix="fusefleet-commands-") as name:
        (folder := Path(name)).joinpath("spec.yaml").write_text("model: {arch: resnet20}")
        with closing(Store(Home(folder).database)) as store:
            for number in range(30):
                job = Job(id=f"job{number}", name="job", spec={}, total_steps=1, created_at=datetime.now(UTC))
                store.add(Record(job=job).stopped(State.CANCELLED))
        with serving(Settings(home=folder, token=token)) as url:
            environment = os.environ | {"FUSEFLEET_SERVER": url, "FUSEFLEET_TOKEN": token}
            print(f"{'fusefleet':40}{'clock':>8}{'CPU':>8}  (median seconds)")
            for words, status in COMMANDS.items():
                command = [str(Path(sys.executable).with_name("fusefleet")), *words.split()]
                times = [time_once(command, status, folder, environment) for _ in range(repeats)]
                clock, cpu = map(statistics.median, zip(*times, strict=True))
                print(f"{words:40}{clock:8.3f}{cpu:8.3f}")
                slowest = max(slowest, clock)
    sys.exit(0 if slowest < LIMIT_S else 1)


if __name__ == "__main__":
    main()
