"""The image that a format's reader returns, before any resizing or conversion, and the memory limit on decoding."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fusefleet.configs.graph import Pair

MAX_PIXELS = 178_956_970  # Pillow's own limit
SHARED_BYTES = 256 << 20  # for all the files that a process is decoding; a larger one is decoded alone

Reserve = Callable[[int], None]  # a reader calls it with the memory that it will need, before it reads any pixel


class UnreadableError(Exception):
    """A file cannot be decoded. The message says why, without the file's name."""


@dataclass(frozen=True, kw_only=True)
class Raw:
    """An upright image. 8-bit grey or colour may stay with Pillow, which then resizes it without a copy."""

    pixels: np.ndarray | Image.Image  # [H, W, C]
    own_size: Pair  # a JPEG may have been decoded smaller
    has_alpha: bool = False  # as the last channel
    palette: np.ndarray | None = None  # for a mask of indices: uint8 [indices, 4]
    is_turned: bool = False  # by its EXIF orientation
    is_lossy: bool = False


def stack_error(count: int, what: str) -> UnreadableError:
    return UnreadableError(
        f"it is a stack of {count:,} {what}; if they are the slices of a volume, set `data.pages: depth`; "
        "if they are its channels, set `data.pages: channels`, or else `data.pages: first`"
    )


class DecodeMemory:
    """Keeps the threads that decode from taking more memory together than `SHARED_BYTES`, or than the largest file."""

    def __init__(self) -> None:
        self._used, self._changed = 0, threading.Condition()

    @contextmanager
    def share(self) -> Iterator[tuple[Reserve, list[int]]]:
        """Yields a function to call once with the bytes needed, and a list that then holds that amount."""
        taken: list[int] = []

        def reserve(size: int) -> None:
            with self._changed:
                self._changed.wait_for(lambda: not self._used or self._used + size <= SHARED_BYTES)
                self._used += size
                taken.append(size)

        try:
            yield reserve, taken
        finally:
            with self._changed:
                self._used -= sum(taken)
                self._changed.notify_all()


def strips(image: Image.Image) -> Iterator[np.ndarray]:
    """The image in strips of [lines, W, C]. Converting a large image at once would make two more copies of it."""
    lines = max((1 << 20) // image.width, 1)
    for top in range(0, image.height, lines):
        whole = lines >= image.height
        strip = image if whole else image.crop((0, top, image.width, min(top + lines, image.height)))
        yield np.atleast_3d(np.asarray(strip))


def as_array(image: np.ndarray | Image.Image) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return image
    array, top = None, 0
    for strip in strips(image):
        if len(strip) == image.height:
            return strip
        array = np.empty((image.height, *strip.shape[1:]), strip.dtype) if array is None else array
        array[top : top + len(strip)], top = strip, top + len(strip)
    assert array is not None
    return array


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotates or mirrors the pixels as an EXIF or TIFF orientation from 1 to 8 says."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
