"""Dice on hippocampus scans that a run never saw: `python -m benchmarks.hippocampus Task04_Hippocampus 10m`.

Every fifth case is kept out of the folder that `train` gets, so it neither trains nor chooses the checkpoint. Dice is
taken from the files that `predict` writes.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np


def voxels(path: Path) -> np.ndarray:
    return np.asarray(nibabel.Nifti1Image.from_filename(path).dataobj)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the Medical Segmentation Decathlon's folder")
    parser.add_argument("budget", help="such as 10m")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        top, command = Path(folder), [sys.executable, "-m", "fusefleet.cli"]
        shutil.copytree(options.data, top / "data")
        names = sorted(path.name for path in (top / "data/imagesTr").glob("[!.]*.nii.gz"))[::5]
        for source, target in (("imagesTr", "scans"), ("labelsTr", "truth")):
            (top / target).mkdir()
            for name in names:
                (top / "data" / source / name).rename(top / target / name)
        train = f"train --data data --arch unet3d --out run --set train.time_budget={options.budget}"
        for words in (train, "predict run/best.h5 scans --out masks"):
            subprocess.run([*command, *words.split()], cwd=top, check=True)
        pairs = [(voxels(top / "truth" / name), voxels(top / "masks" / name)) for name in names]
    dice = np.mean(
        [[2 * ((a == k) & (b == k)).sum() / ((a == k).sum() + (b == k).sum()) for k in (1, 2)] for a, b in pairs], 0
    )
    print(f"Dice on {len(names)} cases: {dice.mean():.4f}; anterior {dice[0]:.4f}, posterior {dice[1]:.4f}")


if __name__ == "__main__":
    main()
