"""Start-up time and private memory at ten times the data: `python -m benchmarks.data_size`.

One worker trains resnet20 for a few steps on a folder of JPEGs, first with nothing decoded and then again. Start-up
lasts until its first step. Memory is the peak of its anonymous pages, which leaves out the files that it maps or reads.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.photos import write_jpegs
from fusefleet.run_folder.folder import RunFolder

STEPS = 20


def measure(spec: Path, out: Path, cache: Path) -> tuple[float, float]:
    """Seconds, and MiB."""
    command = [sys.executable, "-m", "fusefleet.cli", "worker", str(spec), "--out", str(out)]
    began, peak = time.time(), 0
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stderr=log, env=os.environ | {"FUSEFLEET_IMAGE_CACHE": str(cache)}) as worker,
    ):
        while worker.poll() is None:
            with suppress(OSError, IndexError):  # it is just ending
                peak = max(peak, int(Path(f"/proc/{worker.pid}/status").read_text().split("RssAnon:")[1].split()[0]))
            time.sleep(0.02)
        if worker.returncode:
            log.seek(0)
            sys.exit(log.read())
    first = next(event for event in RunFolder(out).read_events() if event["type"] == "step")
    return first["time"] - began, peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000, help="in the smaller folder")
    small = parser.parse_args().images
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in (small, 10 * small):
            folder = Path(scratch, str(count))
            write_jpegs(folder / "photos", count, (48, 48), 10)
            data = {"path": "photos", "val_fraction": 0, "augment": ["random_resized_crop", "flip"]}
            spec = {"model": {"arch": "resnet20"}, "data": data, "train": {"steps": STEPS, "reproducible": True}}
            (folder / "spec.json").write_text(json.dumps(spec))
            if count == small:  # compiles the kernels, which is no cost of the data
                measure(folder / "spec.json", folder / "warm-up", folder / "warm-up-cache")
            for state in ("empty", "full"):
                results[state, count] = measure(folder / "spec.json", folder / state, folder / "cache")
    print("| image cache | images | start-up, s | private memory, MiB |\n|---|---|---|---|")
    for (state, count), (seconds, memory) in sorted(results.items()):
        slower, larger = seconds / results[state, small][0], memory / results[state, small][1]
        print(f"| {state} | {count:,} | {seconds:.1f} ({slower:.1f}×) | {memory:.0f} ({larger:.2f}×) |")


if __name__ == "__main__":
    main()
