"""Runs trained models on images, which are preprocessed exactly as they were for evaluation."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.feeder import threads_on
from fusefleet.trainer.data.files.decoding import Picture, can_convert, convert, decode
from fusefleet.trainer.data.files.form import form_of
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.files.screening import channels_problem
from fusefleet.trainer.data.framing import plain_boxes, tiles
from fusefleet.trainer.data.loader import render
from fusefleet.trainer.data.ranges import LARGEST, NOT_FINITE, Values, for_values
from fusefleet.trainer.data.sampling import eval_batches
from fusefleet.trainer.data.source import ArraySource
from fusefleet.trainer.scoring.enlarging import enlarged_bands
from fusefleet.trainer.scoring.models import Models

Image = Path | np.ndarray  # a file, or [H, W, C] in C order

_PROBES = 16  # images that are looked at to find the range of a type's values


@dataclass(frozen=True)
class ImagePrediction:
    """One image's prediction. `input` and `watched` are valid only until the next prediction is requested."""

    result: np.ndarray  # float64 logits; or an int32 mask, at the image's own size
    input: np.ndarray  # as the model took it
    watched: Mapping[str, np.ndarray]  # [H, W, C] by layer; for a tiled image, the mean over its tiles


class Predictor:
    def __init__(self, models: Models, stated: Mapping[str, Any] | None = None) -> None:
        """`stated` has keys of `data` that say how these images are read."""
        self._engine, self._rule = models.scorer, models.first.preprocessing
        data = models.first.spec.data.model_copy(update={"pixel_range": None, **(stated or {})})
        self._form, self._gives_masks = form_of(self._rule, data, grey=self._rule.input_shape[0] == 1), data.per_pixel
        self._range = data.pixel_range if isinstance(data.pixel_range, tuple) else None
        self._values: dict[np.dtype, Values] = {}
        self.remarks: dict[np.dtype, str] = {}  # on ranges that had to be guessed
        self._engine.labels[:] = -1

    def predict(self, images: Sequence[Image]) -> Iterator[ImagePrediction | UnreadableError]:
        """For each image in turn, its prediction, or else why there is none."""
        pictures = self._pictures(images)
        if not self._gives_masks:
            for places in eval_batches(len(images), len(self._engine.labels)):
                yield from self._batch(islice(pictures, len(places)))
            return
        for found in pictures:
            yield found if isinstance(found, UnreadableError) else self._mask(*found)

    def _batch(
        self, pictures: Iterator[tuple[Picture, Preprocessing] | UnreadableError]
    ) -> Iterator[ImagePrediction | UnreadableError]:
        rule, engine, count = self._rule, self._engine, 0
        places: list[int | UnreadableError] = []
        for found in pictures:
            places.append(found if isinstance(found, UnreadableError) else count)
            if not isinstance(found, UnreadableError):
                sizes = np.array([found[0].pixels.shape[:2]])
                self._render(*found, plain_boxes(sizes, rule.plane, rule.resize, rule.crop_fraction), count)
                count += 1
        scores = engine.evaluate(count)
        logits = scores.logits[:, 0, 0].astype(np.float64)
        for at in places:
            if isinstance(at, UnreadableError) or not np.isfinite(logits[at]).all():
                yield at if isinstance(at, UnreadableError) else UnreadableError("its scores are not finite")
            else:
                yield ImagePrediction(
                    logits[at], engine.images[at], {name: own[at] for name, own in scores.watched.items()}
                )

    def _mask(self, picture: Picture, rule: Preprocessing) -> ImagePrediction:
        mask, engine = np.empty(picture.own_size, np.int32), self._engine
        if self._rule.resize != "none":
            self._render(picture, rule, np.array([[0, 0, *picture.pixels.shape[:2]]], np.float64))
            scores = engine.evaluate(1)
            for top, band in enlarged_bands(scores.logits[0], scores.predictions[0], picture.own_size):
                mask[top : top + len(band)] = band
            return ImagePrediction(mask, engine.images[0], {name: own[0] for name, own in scores.watched.items()})
        (boxes, parts), watched = tiles(*picture.own_size, self._rule.plane), dict[str, np.ndarray]()
        for places in eval_batches(len(boxes), len(engine.labels)):
            self._render(picture, rule, boxes[places])
            scores = engine.evaluate(len(places))
            watched = {name: watched.get(name, 0) + own.sum(0) / len(boxes) for name, own in scores.watched.items()}
            for tile, place in zip(scores.predictions, places, strict=True):
                (y, x), (top, left, bottom, right) = boxes[place, :2].astype(int), parts[place]
                mask[top:bottom, left:right] = tile[top - y : bottom - y, left - x : right - x]
        return ImagePrediction(mask, engine.images[0], watched)

    def _render(self, picture: Picture, rule: Preprocessing, boxes: np.ndarray, first: int = 0) -> None:
        source, rows = ArraySource(picture.pixels[None]), np.zeros(len(boxes), np.int64)
        render(source, rows, boxes, rule, self._engine.images[first : first + len(boxes)])

    def _pictures(self, images: Sequence[Image]) -> Iterator[tuple[Picture, Preprocessing] | UnreadableError]:
        """Decodes images a little ahead, on several threads. Each comes with the rule that scales it for the model."""
        pool, self._values = self._engine.pool, {}

        def finished(coming: Future[Picture] | np.ndarray) -> tuple[Picture, Preprocessing] | UnreadableError:
            try:
                picture = self._decode(coming) if isinstance(coming, np.ndarray) else coming.result()
                return picture, self._rule_for(picture, images)
            except (UnreadableError, InputError) as error:
                return UnreadableError(error)

        threads = min(pool.threads, 8)
        with threads_on(threads, pool.cpus) as workers:
            ahead: deque[Future[Picture] | np.ndarray] = deque()
            for image in images:
                ahead.append(image if isinstance(image, np.ndarray) else workers.submit(self._decode, image))
                if len(ahead) > threads:
                    yield finished(ahead.popleft())
            while ahead:
                yield finished(ahead.popleft())

    def _decode(self, image: Image) -> Picture:
        picture = _of_array(image) if isinstance(image, np.ndarray) else decode(image, self._form)
        own, channels = picture.pixels.shape[2], self._rule.input_shape[0]
        if not can_convert(own, channels):
            raise UnreadableError(channels_problem(own, channels))
        if np.isnan(picture.extremes[0]):
            raise UnreadableError(f"it holds {NOT_FINITE}")
        return (
            picture
            if own == channels
            else replace(picture, pixels=convert(picture.pixels, channels, picture.pixels.dtype))
        )

    def _rule_for(self, picture: Picture, images: Sequence[Image]) -> Preprocessing:
        """One dark image does not show its type's range, so a few others of that type are looked at too."""
        if (dtype := picture.pixels.dtype) not in self._values:
            alike = [picture]
            for image in () if dtype == np.uint8 else images[:: len(images) // _PROBES + 1]:
                with suppress(UnreadableError):
                    alike.append(_subsampled(self._decode(image)))
            alike = [_subsampled(one) for one in alike if one.pixels.dtype == dtype]
            (lows, highs), means = np.transpose([one.extremes for one in alike]), [one.pixels.mean() for one in alike]
            self._values[dtype] = Values(dtype, float(lows.min()), float(highs.max()), float(np.mean(means)), 0)
        values, (low, high) = self._values[dtype], picture.extremes
        values = replace(values, low=min(values.low, low), high=max(values.high, high))
        rule, remark = for_values(self._rule, values, self._range)
        if remark:
            self.remarks.setdefault(dtype, remark)
        return rule


def _of_array(pixels: np.ndarray) -> Picture:
    low, high = (0.0, 255.0) if pixels.dtype == np.uint8 else (float(pixels.min()), float(pixels.max()))
    return Picture(
        pixels=pixels, own_size=pixels.shape[:2], extremes=(low if -LARGEST < low <= high < LARGEST else np.nan, high)
    )


def _subsampled(picture: Picture) -> Picture:
    return replace(picture, pixels=picture.pixels[:: len(picture.pixels) // 32 + 1].copy())
