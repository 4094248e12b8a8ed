"""`Model`: what `fusefleet predict` does, for paths and arrays."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from fusefleet.checkpoints.export import predicting_graph
from fusefleet.checkpoints.finding import checkpoints_at
from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.masks.legend import Legend
from fusefleet.trainer.data.volumes.listing import channels_last
from fusefleet.trainer.scoring import explaining
from fusefleet.trainer.scoring.inference import Image, ImagePrediction
from fusefleet.trainer.scoring.models import Models, is_worth_tuning
from fusefleet.trainer.scoring.volumes import ScanPrediction, predictor_for

T = TypeVar("T")
File = str | os.PathLike[str]
Images = File | np.ndarray | Iterable[File | np.ndarray]


class Model:
    """One checkpoint or `train` folder, or several as an ensemble. Threads may share it, and then take turns.

    Each method takes one image or many, and gives one result for each. An image that cannot be used is an `InputError`.
    """

    def __init__(self, checkpoint: File | Iterable[File], *, tta: bool | None = None) -> None:
        given = [checkpoint] if isinstance(checkpoint, str | os.PathLike) else list(checkpoint)
        if not given:
            raise InputError("give at least one checkpoint")
        self._checkpoints = [read_checkpoint(file) for path in given for file in checkpoints_at(Path(path))]
        self._first, self._tta, self._lock = self._checkpoints[0], tta, threading.Lock()
        self._graph, self._held = predicting_graph(self._first), ExitStack()
        self._opened: dict[tuple[str, ...], Models] = {}  # by the layers that they watch
        weakref.finalize(self, self._held.close)
        self._models()

    @property
    def task(self) -> str:
        return self._first.spec.data.kind.name

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes; for multilabel, of the labels; and for regression, of the targets."""
        return self._first.classes

    def predict(self, images: Images) -> list[dict[str, Any]]:
        """For each image, what `predict --json` prints. A `mask` is an array with the training masks' values.

        A scan's mask has the axes of its file, the slowest first, as SimpleITK and tifffile give them.
        """

        def answer(models: Models, prediction: ImagePrediction) -> dict[str, Any]:
            found = models.task.answer(prediction.result, models.outputs)
            if "mask" in found and isinstance(prediction, ScanPrediction):
                found["mask"] = prediction.scan.as_stored(found["mask"])
            return found | ({"mask": Legend.of_model(self._first).pixels(found["mask"])} if "mask" in found else {})

        return self._each(images, answer)

    def features(self, images: Images) -> np.ndarray:
        """float32 [N, F]: the input of the last layer."""
        layer = explaining.feature_layer(self._graph)
        return np.array(self._each(images, lambda _, one: explaining.features(self._graph, one), layer), np.float32)

    def explain(self, images: Images) -> np.ndarray:
        """float32 [N, h, w] from 0 to 1: a class activation map over the model's input."""
        layer = explaining.map_layer(self._graph)
        return np.array(self._each(images, lambda _, one: self._explainer.heat(one), layer), np.float32)

    def close(self) -> None:
        """Stops the model's threads. They start again if the model is used again."""
        with self._lock:
            self._held.close()
            self._opened.clear()
            vars(self).pop("_explainer", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each(self, given: Images, make: Callable[[Models, ImagePrediction], T], *watched: str) -> list[T]:
        images, results = self._images(given), []
        with self._lock:
            predictor = predictor_for(models := self._models(*watched, images=len(images)))
            for number, (image, found) in enumerate(zip(images, predictor.predict(images), strict=True)):
                if isinstance(found, UnreadableError):
                    raise InputError(f"{image if isinstance(image, Path) else f'image {number}'}: {found}")
                results.append(make(models, found))
        for remark in predictor.remarks.values():
            warnings.warn(remark, stacklevel=3)
        return results

    def _models(self, *watched: str, images: int = 1) -> Models:
        if watched and self._checkpoints[1:]:
            raise InputError("features and activation maps are one model's; give only one checkpoint")
        known = self._opened.get(watched)
        if known and known.settings.reproducible and is_worth_tuning(self._first, images):
            self._opened.pop(watched).close()
        if watched not in self._opened:  # the caller's own threads must keep their cores
            models = Models(self._checkpoints, images, tta=self._tta, watched=watched, pinned=False)
            self._opened[watched] = self._held.enter_context(models)
        return self._opened[watched]

    @cached_property
    def _explainer(self) -> explaining.Explainer:
        explainer = explaining.Explainer(self._models(explaining.map_layer(self._graph)))
        self._held.callback(explainer.close)
        return explainer

    def _images(self, given: Images) -> list[Image]:
        if isinstance(given, str | os.PathLike):
            return [Path(given)]
        if hasattr(given, "__array__") and (array := np.asarray(given)).dtype.kind not in "OUS":
            return [self._pixels(one) for one in ([array] if self._is_one_image(array.shape) else array)]
        return [Path(one) if isinstance(one, str | os.PathLike) else self._pixels(np.asarray(one)) for one in given]

    def _is_one_image(self, shape: tuple[int, ...]) -> bool:
        """Whether an array is a single image. Three axes (four for volumes) are a batch, unless one is channels."""
        channels, *size = self._first.preprocessing.input_shape
        if len(size) == 3:
            return len(shape) < 4 or (len(shape) == 4 and (channels > 1 or shape[3] == 1))
        if len(shape) != 3 or (channels == 1 and list(shape[1:]) == size):
            return len(shape) < 3
        return shape[2] in (1, 3, channels) or (bool(self._first.spec.data.channels_first) and shape[0] == channels)

    def _voxels(self, array: np.ndarray) -> np.ndarray:
        """[D, H, W, C]"""
        if array.ndim not in (3, 4):
            raise InputError(f"a volume must be D×H×W×C or D×H×W numbers, not of the shape {array.shape}")
        if array.ndim == 3:
            return array[..., None]
        return channels_last(array[None], self._first.spec.data.channels_first)[0]

    def _pixels(self, array: np.ndarray) -> np.ndarray:
        """[H, W, C], as the compiled loader reads it."""
        if self._first.preprocessing.is_for_volumes:
            return self._voxels(array)
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf" or array.itemsize > 8:
            raise InputError(f"an image must be H×W×C or H×W numbers, not {array.dtype} of the shape {array.shape}")
        channels = self._first.preprocessing.input_shape[0]
        if (
            array.ndim == 3
            and len(array) == channels
            and (self._first.spec.data.channels_first or array.shape[2] > 4 > channels)
        ):
            array = array.transpose(1, 2, 0)
        dtype = {"?": np.uint8, "e": np.float32}.get(array.dtype.char, array.dtype.newbyteorder("="))
        return np.ascontiguousarray(array.reshape(*array.shape[:2], -1), dtype)
