"""Draws docs/volumes.png, the sheet of four made-up scans: `python -m tests.volumes.picture`."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage

from fusefleet.trainer.data.volumes.sheet import write_volume_sheet
from tests.manual.pages import ROOT
from tests.volumes.scans import job_on, save

# The middle and the radii of each part, from -1 to 1 along x, y and z; its brightness; and its class.
PARTS = [
    ((0, 0, 0), (0.92, 0.75, 1.6), 70, 0),
    ((0, -0.5, 0), (0.12, 0.13, 2), 220, 0),
    ((0.3, 0.1, 0.15), (0.45, 0.42, 0.55), 120, 1),
    ((-0.45, 0, 0.05), (0.22, 0.3, 0.4), 145, 2),
    ((0.35, 0.1, 0.1), (0.14, 0.13, 0.16), 40, 3),
]


def phantom(seed, shape=(96, 96, 48)):
    random, (scan, mask) = np.random.default_rng(seed), np.zeros((2, *shape), np.float32)
    places = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
    places += 5 * ndimage.gaussian_filter(random.normal(size=(3, *shape)), (0, 10, 10, 5))
    for middle, radii, brightness, label in PARTS:
        is_inside = (((places.T - middle) / radii).T ** 2).sum(axis=0) < 1
        scan[is_inside], mask[is_inside] = brightness, label
    return np.float32(ndimage.gaussian_filter(scan + random.normal(0, 20, shape), 0.7)), np.uint8(mask)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for number in range(4):
            for name, voxels in zip(("images", "masks"), phantom(number), strict=True):
                save(Path(folder, name, f"phantom_{number}.nii.gz"), voxels, np.diag([1.5, 1.5, 3, 1]))
        job = job_on(folder, {"arch": "unet3d"})
        write_volume_sheet(ROOT / "docs/volumes.png", job.data, job.spec.data.augment)
