"""`Model.predict` beside `fusefleet predict`, start-up included: `python -m benchmarks.predicting`."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.photos import write_jpegs

IMAGES, ROUNDS = 600, 3
TRAIN = "train --data photos --arch resnet18 --out run --set train.steps=1 --set train.reproducible=true"
SCRIPT = "import glob, fusefleet.inference as f; f.Model('run').predict(glob.glob('photos/*/*'))"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:

        def seconds(*arguments: str) -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - start

        write_jpegs(Path(folder, "photos"), IMAGES, (500, 375), 2)
        seconds("-m", "fusefleet.cli", *TRAIN.split())
        command = "-m", "fusefleet.cli", "predict", "run", "photos", "--json"
        rounds = [(seconds(*command), seconds("-c", SCRIPT)) for _ in range(1 + ROUNDS)][1:]  # the first compiles
    for name, times in zip(("predict", "Model"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {IMAGES / statistics.median(times):.0f} images a second")
    print(f"Model against predict: {statistics.median(theirs / ours for theirs, ours in rounds):.2f}")


if __name__ == "__main__":
    main()
