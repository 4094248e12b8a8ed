"""Small scans with a known answer, saved by the libraries that users have."""

import json
import locale

import nibabel
import numpy as np
import SimpleITK as sitk

from fusefleet.checkpoints.format import CheckpointData, write_checkpoint
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.data.source import quietly
from fusefleet.trainer.job import open_job

HEAD = {"layers": [{"name": "head", "op": "conv", "filters": "classes", "kernel": 1}]}
RAS = np.array([[1.0, 0, 0, -7], [0, 1.5, 0, 11], [0, 0, 2, 3], [0, 0, 0, 1]])


def anatomy(seed=0, shape=(12, 10, 8), values=(1, 2)):
    """A scan and its mask, with x first as nibabel has them. Class k is 100 k brighter than the background."""
    random, classes = np.random.default_rng(seed), np.zeros(shape, np.uint8)
    for number in range(len(values)):
        x, y, z = 1 + 3 * number, *random.integers(1, 4, 2)
        classes[x : x + 3, y : y + 4, z : z + 3] = 1 + number
    return (100 * classes.astype(np.int16) + random.integers(0, 9, shape)).astype(np.int16), np.uint8([0, *values])[
        classes
    ]


def save(path, voxels, affine=RAS):
    """In the format that the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name:
        nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
    else:
        sitk.WriteImage(itk_image(voxels, affine), str(path))
    return path


def itk_image(voxels, affine):
    image = sitk.GetImageFromArray(voxels.transpose(2, 1, 0, *range(3, voxels.ndim)), isVector=voxels.ndim == 4)
    lps, spacing = affine[:3] * [[-1], [-1], [1]], np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps[:, 3].tolist())
    return image


def save_series(folder, voxels, affine=RAS, series="1.2.3", skip=None):
    """DICOM slices with no ending, whose names are not in their order."""
    folder.mkdir(parents=True, exist_ok=True)
    image, writer = itk_image(voxels, affine), sitk.ImageFileWriter()
    own_locale = locale.setlocale(locale.LC_ALL)
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    for z in set(range(voxels.shape[2])) - {skip}:
        tags = {
            "0008|0060": "CT",
            "0020|000e": series,
            "0020|0032": "\\".join(map(str, image.TransformIndexToPhysicalPoint((0, 0, z)))),
            "0020|0037": "\\".join(map(str, np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel())),
        }
        plane = image[:, :, z]
        for tag, text in tags.items():
            plane.SetMetaData(tag, text)
        writer.SetFileName(str(folder / f"IM{series[-1]}{z * 7 % 13}"))
        writer.Execute(plane)
    locale.setlocale(locale.LC_ALL, own_locale)  # the DICOM writer leaves the process in ASCII
    return folder


def turned(voxels, affine, codes):
    """The same anatomy, stored along other axes."""
    image = nibabel.Nifti1Image(voxels, affine)
    way = nibabel.orientations.ornt_transform(nibabel.io_orientation(affine), nibabel.orientations.axcodes2ornt(codes))
    image = image.as_reoriented(way)
    return np.asarray(image.dataobj), image.affine


def pairs(folder, count=3, ending=".nii.gz", affine=RAS, names=("images", "masks"), labels=None, **keys):
    for number in range(count):
        for name, voxels in zip(names, anatomy(number, **keys), strict=True):
            save(folder / name / f"case{number}{ending}", voxels, affine)
    if labels:
        (folder / "dataset.json").write_text(json.dumps({"labels": labels}))
    return folder


def job_on(path, model=HEAD, **data):
    keys = {"path": str(path), "task": "segmentation", "val_fraction": 0} | data
    return open_job(validate_spec({"model": model, "data": keys, "train": {"batch_size": 2}}), progress=quietly)


def batch(job, samples=None, epoch=1):
    """As the model gets it, with the spec's augmentation."""
    samples, (channels, *size) = np.arange(len(job.data.train)) if samples is None else samples, job.data.input_shape
    images = np.empty((len(samples), *size, channels), np.float32)
    labels = np.empty((len(samples), *(size if job.spec.data.per_pixel else ())), np.int32)
    fill(job.data, job.data.train, samples, images, labels, epoch=epoch, augment=job.spec.data.augment)
    return images, labels


def threshold_model(job, path):
    """A checkpoint of `HEAD` that gives a voxel the class of the nearest brightness. It needs `normalise: dataset`."""
    rule, classes = job.data.preprocessing, job.data.classes
    levels = (100 * np.arange(len(classes)) + 4 - rule.mean[0]) / rule.std[0]
    weight = np.zeros((len(classes), rule.input_shape[0], 1, 1, 1), np.float32)
    weight[:, 0, 0, 0, 0] = 2 * levels
    model = {"head.weight": weight, "head.bias": np.float32(-(levels**2))}
    state = {"step": 1, "model": model, "solver": {}, "graph": job.graph, "samples": job.data.digests}
    write_checkpoint(
        path, CheckpointData(**state, classes=classes, spec=job.spec, preprocessing=rule, data_fingerprint="")
    )
    return path
