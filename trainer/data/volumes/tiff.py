"""Stacks in multi-page, ImageJ and OME TIFF files, through tifffile."""

import json
import math
import re
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, imwrite

from fusefleet.configs.data_roots import require_inside_roots
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.files.tiff import ALONE
from fusefleet.trainer.data.volumes.scan import SOFTWARE, Scan, check_header

_MILLIMETRES = {"m": 1e3, "cm": 10, "mm": 1, "nm": 1e-6, "Å": 1e-7, "inch": 25.4}
_MILLIMETRES |= dict.fromkeys(("um", "µm", "μm", "\\u00B5m", "micron", "microns"), 1e-3)
_PAGES = {"T": "frames in time", "C": "channels"}

Tags = dict[str, Any]  # the arguments with which tifffile writes a stack of the same spacing


def has_depth(path: Path) -> bool:
    """Whether its tags say that its pages are slices."""
    with TiffFile(path, **ALONE) as file:
        return file.series[0].sizes.get("depth", 1) > 1


def open_tiff(path: Path, pages_are_depth: bool) -> Scan:
    """With `pages_are_depth`, pages are slices even if no tag says so."""
    with TiffFile(path, **ALONE) as file:
        parts, page = _parts(file), file.pages.first
        axes, shape = "Q" + parts[0].axes, (len(parts), *parts[0].shape)
        spacing, tags = _spacing(file)
        if beside := _spacing_beside(path):
            spacing, pages_are_depth = beside, True
        order = [_depth_axis(axes, shape, pages_are_depth), axes.index("Y"), axes.index("X")]
        stored_shape = tuple(shape[axis] for axis in order)

        def load() -> np.ndarray:
            with TiffFile(path, **ALONE) as file:
                arrays = [_read_series(part, file) for part in _parts(file)]
            voxels = (np.stack(arrays) if arrays[1:] else arrays[0]).reshape(shape)
            return np.moveaxis(voxels, order, (0, 1, 2)).reshape(*stored_shape, -1)

        scan = Scan(
            name=str(path),
            files=(path,),
            stored_shape=stored_shape,
            channels=math.prod(shape) // max(math.prod(stored_shape), 1),
            dtype=parts[0].dtype,
            load=load,
            save=partial(_save, tags),
            stack_spacing=spacing,
            is_ours=page.software == SOFTWARE,
        )
        is_plain = page.compression == 1 and page.bitspersample >= 8
        return check_header(scan, file.filehandle.size if is_plain else math.inf)


def _parts(file: TiffFile) -> list[Any]:
    """The series that make up the stack, without previews. Pages that were written one at a time are a series each."""
    first, *others = file.series
    parts = [first, *(one for one in others if 4 * one.keyframe.size > first.keyframe.size)]
    if any((one.shape, one.dtype) != (first.shape, first.dtype) for one in parts):
        raise UnreadableError(f"it holds {len(parts)} images of different sizes; save each stack in a file of its own")
    return parts


def _read_series(part: Any, file: TiffFile) -> np.ndarray:
    """Reads a series, and refuses one with a missing page, which tifffile would fill with zeros."""
    for page in part.pages:
        if (
            page is None
            or max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > file.filehandle.size
        ):
            raise UnreadableError("it is cut short, or a part of it lies in another file")
    return part.asarray(maxworkers=1)


def _depth_axis(axes: str, shape: tuple[int, ...], pages_are_depth: bool) -> int:
    stacked = [place for place, axis in enumerate(axes) if axis not in "YX" and shape[place] > 1]
    if not stacked:
        raise UnreadableError("it is one plane, and not a stack")
    # Given three or four planes and no more, tifffile stores them as colours.
    pages = [place for place in stacked if axes[place] != "S"] or stacked
    depth = next((place for place in pages if axes[place] == "Z"), None)
    if depth is None and not pages_are_depth:
        count, said = shape[pages[0]], _PAGES.get(axes[pages[0]])
        problem = (
            f"its tags say that its {count:,} pages are {said}" if said else f"it has {count:,} pages with no tags"
        )
        raise UnreadableError(
            f"{problem}. Are they depth, channels or time? If they are slices, set `data.pages: depth`; if they are "
            "the channels of a 2-D image, `data.pages: channels`"
        )
    depth = next((place for place in pages if axes[place] != "C"), pages[0]) if depth is None else depth
    for place in (place for place in pages if place != depth and axes[place] != "C"):
        raise UnreadableError(
            f"it holds {shape[place]:,} stacks, as {_PAGES.get(axes[place], 'pages with no tags')}; save each in a "
            "file of its own, or tag them as channels"
        )
    return depth


def _spacing(file: TiffFile) -> tuple[tuple[float, ...] | None, Tags]:
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata or "").find(".//{*}Pixels")
        said = {} if pixels is None else {key: text for key, text in pixels.items() if key.startswith("PhysicalSize")}
        tags: Tags = {"ome": True, "metadata": said}
        if not all(f"PhysicalSize{axis}" in said for axis in "ZYX"):
            return None, tags
        units = [_MILLIMETRES.get(said.get(f"PhysicalSize{axis}Unit", "µm"), 1) for axis in "ZYX"]
        return tuple(float(said[f"PhysicalSize{axis}"]) * unit for axis, unit in zip("ZYX", units, strict=True)), tags
    page, own = file.pages.first, file.imagej_metadata or {}
    said = {key: own[key] for key in ("spacing", "unit", "yunit", "zunit") if key in own}
    tags = {"imagej": file.is_imagej, "metadata": said, "resolution": page.resolution}
    tags["resolutionunit"] = page.resolutionunit
    if not said:
        return None, tags
    steps = own.get("spacing", 1), 1 / page.resolution[1], 1 / page.resolution[0]
    units = [_MILLIMETRES.get(own.get(key, own.get("unit", "")), 1) for key in ("zunit", "yunit", "unit")]
    return tuple(abs(float(step)) * unit for step, unit in zip(steps, units, strict=True)), tags


def _spacing_beside(path: Path) -> tuple[float, ...] | None:
    """The spacing from a JSON file beside the stack, as nnU-Net keeps that of `a_0000.tif` in `a.json`."""
    beside = path.with_name(re.sub(r"_\d{4}$", "", path.stem) + ".json")
    if beside.is_symlink():
        require_inside_roots(beside, f"the link {beside}")
    if not beside.is_file() or beside.stat().st_size > 1 << 16:
        return None
    match json.loads(beside.read_bytes()):
        case {"spacing": [depth, height, width]}:
            return float(depth), float(height), float(width)
    return None


def _save(tags: Tags, mask: np.ndarray, path: Path) -> None:
    tags = tags | {"metadata": tags["metadata"] | {"axes": "ZYX"}}
    if tags.get("imagej") and mask.dtype not in (np.uint8, np.uint16, np.int16):
        mask = mask.astype(np.float32)  # the only other type that ImageJ's format has
    imwrite(path, mask, photometric="minisblack", compression="zlib", software=SOFTWARE, **tags)
