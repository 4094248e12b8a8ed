"""NRRD and MetaImage files and folders of DICOM slices, through SimpleITK."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK

from fusefleet.configs.data_roots import require_inside_roots
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.volumes.detached import data_file, verify_metaimage
from fusefleet.trainer.data.volumes.scan import MAX_DEFLATE_RATIO, SOFTWARE, Scan, check_header, reversed_axes

sitk: Any = SimpleITK  # its own annotations are incomplete
sitk.ProcessObject.SetGlobalWarningDisplay(False)
sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)

_MODALITY = "0008|0060"
_UNEVEN = 0.1  # of the distance between slices


def open_itk(path: Path) -> Scan:
    (voxels, is_packed), is_nrrd = data_file(path), path.suffix.lower() in (".nrrd", ".nhdr")
    reader = _header(path, "NrrdImageIO" if is_nrrd else "MetaImageIO")
    sizes, components = reader.GetSize(), reader.GetNumberOfComponents()
    if len(sizes) not in (3, 4) or (len(sizes) == 4 and components > 1):
        raise UnreadableError(f"its size is {'×'.join(map(str, sizes))}, but a volume has three axes and its channels")

    def load() -> np.ndarray:
        if not is_nrrd:
            verify_metaimage(path, voxels)
        array = sitk.GetArrayFromImage(reader.Execute())
        return np.moveaxis(array, 0, 3) if len(sizes) == 4 else array.reshape(*sizes[::-1], components)

    steps, origin = _geometry(reader)
    scan = Scan(
        name=str(path),
        files=tuple(dict.fromkeys((path, voxels))),
        stored_shape=sizes[2::-1],
        channels=components * math.prod(sizes[3:]),
        dtype=_dtype(reader),
        load=load,
        save=partial(_save, reader),
        affine=_affine(steps, origin),
        is_ours=reader.HasMetaDataKey("Software") and reader.GetMetaData("Software") == SOFTWARE,
    )
    return check_header(scan, voxels.stat().st_size * (MAX_DEFLATE_RATIO if is_packed else 1))


def open_series(folder: Path) -> Scan:
    """The slices are put in order by their positions, whatever their names are."""
    from fusefleet.trainer.data.volumes.nifti import save_with_affine

    for entry in os.scandir(folder):
        if entry.is_symlink():
            require_inside_roots(entry.path, f"the link {entry.path}")
    if len(series := sitk.ImageSeriesReader.GetGDCMSeriesIDs(str(folder))) != 1:
        raise UnreadableError(f"it holds {len(series)} DICOM series; give each scan a folder with exactly one")
    files = tuple(map(Path, sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), series[0])))
    readers = [_header(file, "GDCMImageIO") for file in files]
    first, (width, height, frames) = readers[0], readers[0].GetSize()
    steps, origin = _geometry(first)
    if readers[1:]:
        steps[:, 2] = _slice_step(readers)

    def load() -> np.ndarray:
        # Each slice may have its own rescale slope, and so its own dtype.
        return np.concatenate([sitk.GetArrayFromImage(reader.Execute()) for reader in readers]).reshape(*shape, -1)

    shape, affine = (frames * len(files), height, width), _affine(steps, origin)
    scan = Scan(
        name=str(folder),
        files=files,
        stored_shape=shape,
        channels=first.GetNumberOfComponents(),
        dtype=_dtype(first),
        load=load,
        save=partial(save_with_affine, affine),
        affine=affine,
        is_ct=first.HasMetaDataKey(_MODALITY) and first.GetMetaData(_MODALITY).strip() == "CT",
    )
    return check_header(scan)


def _slice_step(readers: Sequence[Any]) -> np.ndarray:
    """The vector from one slice to the next. With a tilted gantry it is not perpendicular to the slices."""
    if len({reader.GetSize() for reader in readers}) > 1 or readers[0].GetSize()[2] > 1:
        raise UnreadableError("its DICOM files are not slices of one size")
    steps = np.diff([reader.GetOrigin() for reader in readers], axis=0)
    usual, lengths = np.median(steps, axis=0), np.linalg.norm(steps, axis=1)
    if not lengths.all() or np.linalg.norm(steps - usual, axis=1).max() > _UNEVEN * np.linalg.norm(usual):
        raise UnreadableError(
            f"its slices are from {lengths.min():.3g} to {lengths.max():.3g} mm apart; is one missing, or there twice?"
        )
    return steps.mean(axis=0)


def _header(path: Path, kind: str) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(kind)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _dtype(reader: Any) -> np.dtype:
    return sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype


def _geometry(reader: Any) -> tuple[np.ndarray, np.ndarray]:
    """A column for the step along each axis, and the first voxel's place."""
    axes = reader.GetDimension()
    steps = np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing()
    return steps[:3, :3], np.array(reader.GetOrigin()[:3])


def _affine(steps: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Our affine from ITK's geometry. ITK's x and y run left and back (LPS), and ours right and front."""
    affine = np.eye(4)
    affine[:3] = np.column_stack([steps, origin]) * [[-1], [-1], [1]]
    return reversed_axes(affine)


def _save(reader: Any, mask: np.ndarray, path: Path) -> None:
    image, (steps, origin) = sitk.GetImageFromArray(mask), _geometry(reader)
    image.SetSpacing(reader.GetSpacing()[:3])
    image.SetDirection((steps / reader.GetSpacing()[:3]).ravel().tolist())
    image.SetOrigin(origin.tolist())
    image.SetMetaData("Software", SOFTWARE)
    sitk.WriteImage(image, str(path), useCompression=True)
