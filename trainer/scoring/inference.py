"""A trained model at work on image files. It sees them exactly as its evaluations did."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fusefleet.checkpoints.export import predicting_graph
from fusefleet.checkpoints.format import Checkpoint, Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.topology import place_rank, read_topology
from fusefleet.trainer.data.feeder import threads_on
from fusefleet.trainer.data.files.decoding import Picture, can_convert, convert, decode
from fusefleet.trainer.data.files.form import form_of
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.files.screening import channels_problem
from fusefleet.trainer.data.framing import plain_boxes, tiles
from fusefleet.trainer.data.loader import render
from fusefleet.trainer.data.ranges import NOT_FINITE, Values, for_values
from fusefleet.trainer.data.sampling import eval_batches
from fusefleet.trainer.data.source import ArraySource, Progress
from fusefleet.trainer.engine import Engine, Settings
from fusefleet.trainer.scoring.enlarging import enlarged_bands

_TUNE_FROM_PIXELS = 1 << 28  # for fewer, timing the kernels takes longer than it saves
_PROBES = 16  # files that are decoded to find the range of a type's values


def inference_engine(checkpoint: Checkpoint, images: int, progress: Progress | None = None) -> Engine:
    """An engine in float32 on all of this process's cores, for about that many `images`."""
    topology, (_, height, width) = read_topology(), checkpoint.preprocessing.input_shape
    place = place_rank(topology, [topology.cpus], 0, "auto")
    settings = Settings(
        capacity=max(min((4 if checkpoint.spec.data.per_pixel else 32), (1 << 21) // (height * width)), 1),
        threads=place.threads,
        cpus=place.cpus,
        training=False,
        reproducible=images * height * width < _TUNE_FROM_PIXELS,
    )
    engine = Engine(predicting_graph(checkpoint), settings, None, progress)
    engine.load(checkpoint.model)
    return engine


class Predictor:
    """Each method yields, for each path in turn, its result or else why the file cannot be read."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine, stated: Mapping[str, Any] | None = None) -> None:
        """`stated` has keys of `data` that say how these images are read."""
        self._engine, self._rule = engine, checkpoint.preprocessing
        data = checkpoint.spec.data.model_copy(update={"pixel_range": None, **(stated or {})})
        self._form = form_of(self._rule, data, grey=self._rule.input_shape[0] == 1)
        self._range = data.pixel_range if isinstance(data.pixel_range, tuple) else None
        self._values: dict[np.dtype, Values] = {}
        self.remarks: dict[np.dtype, str] = {}  # on ranges that had to be guessed
        engine.labels[:] = -1

    def classify(self, paths: Sequence[Path]) -> Iterator[np.ndarray | UnreadableError]:
        """float64 [classes]: probabilities."""
        rule, engine, pictures = self._rule, self._engine, self._pictures(paths)
        for places in eval_batches(len(paths), len(engine.labels)):
            results: list[int | UnreadableError] = []
            count = 0
            for found in islice(pictures, len(places)):
                if isinstance(found, UnreadableError):
                    results.append(found)
                    continue
                sizes = np.array([found[0].pixels.shape[:2]])
                self._render(*found, plain_boxes(sizes, rule.input_shape[1:], rule.resize, rule.crop_fraction), count)
                results.append(count)
                count += 1
            logits = engine.evaluate(count).logits[:, 0, 0].astype(np.float64) if count else np.empty((0, 1))
            if engine.model.graph.outputs[0].sigmoid:
                scores = np.exp(-np.logaddexp(0, -logits))
            else:
                scores = (odds := np.exp(logits - logits.max(axis=1, keepdims=True))) / odds.sum(axis=1, keepdims=True)
            yield from (scores[at] if isinstance(at, int) else at for at in results)

    def segment(self, paths: Sequence[Path]) -> Iterator[np.ndarray | UnreadableError]:
        """int32 [H, W]: each pixel's class, at the image's own size."""
        for found in self._pictures(paths):
            if isinstance(found, UnreadableError):
                yield found
            else:
                yield (self._tiled if found[0].pixels.shape[:2] == found[0].own_size else self._whole)(*found)

    def segment_array(self, pixels: np.ndarray) -> np.ndarray:
        """The same, for one sample of the arrays that the model was trained on."""
        picture = Picture(pixels=pixels, own_size=pixels.shape[:2])
        return (self._tiled if self._rule.resize == "none" else self._whole)(picture, self._rule)

    def _tiled(self, picture: Picture, rule: Preprocessing) -> np.ndarray:
        mask, (boxes, parts) = (
            np.empty(picture.own_size, np.int32),
            tiles(*picture.own_size, self._rule.input_shape[1:]),
        )
        for places in eval_batches(len(boxes), len(self._engine.labels)):
            self._render(picture, rule, boxes[places])
            for tile, place in zip(self._engine.evaluate(len(places)).predictions, places, strict=True):
                (y, x), (top, left, bottom, right) = boxes[place, :2].astype(int), parts[place]
                mask[top:bottom, left:right] = tile[top - y : bottom - y, left - x : right - x]
        return mask

    def _whole(self, picture: Picture, rule: Preprocessing) -> np.ndarray:
        self._render(picture, rule, np.array([[0, 0, *picture.pixels.shape[:2]]], np.float64))
        scores, mask = self._engine.evaluate(1), np.empty(picture.own_size, np.int32)
        for top, band in enlarged_bands(scores.logits[0], scores.predictions[0], picture.own_size):
            mask[top : top + len(band)] = band
        return mask

    def _render(self, picture: Picture, rule: Preprocessing, boxes: np.ndarray, first: int = 0) -> None:
        source, rows = ArraySource(picture.pixels[None]), np.zeros(len(boxes), np.int64)
        render(source, rows, boxes, rule, self._engine.images[first : first + len(boxes)])

    def _pictures(self, paths: Sequence[Path]) -> Iterator[tuple[Picture, Preprocessing] | UnreadableError]:
        """Decoded a little ahead, on all cores, and each with the rule that brings it to the model's range."""
        pool = self._engine.pool

        def finished(picture: Future[Picture]) -> tuple[Picture, Preprocessing] | UnreadableError:
            try:
                return picture.result(), self._rule_for(picture.result(), paths)
            except (UnreadableError, InputError) as error:
                return UnreadableError(error)

        threads = min(pool.threads, 8)
        with threads_on(threads, pool.cpus) as workers:
            ahead: deque[Future[Picture]] = deque()
            for path in paths:
                ahead.append(workers.submit(self._decode, path))
                if len(ahead) > threads:
                    yield finished(ahead.popleft())
            while ahead:
                yield finished(ahead.popleft())

    def _decode(self, path: Path) -> Picture:
        picture, channels = decode(path, self._form), self._rule.input_shape[0]
        if not can_convert(picture.pixels.shape[2], channels):
            raise UnreadableError(channels_problem(picture.pixels.shape[2], channels))
        if np.isnan(picture.extremes[0]):
            raise UnreadableError(f"it holds {NOT_FINITE}")
        return replace(picture, pixels=convert(picture.pixels, channels, picture.pixels.dtype))

    def _rule_for(self, picture: Picture, paths: Sequence[Path]) -> Preprocessing:
        """One dark image does not show its type's range, so a few others of that type are looked at too."""
        if (dtype := picture.pixels.dtype) not in self._values:
            alike = [picture]
            for path in () if dtype == np.uint8 else paths[:: len(paths) // _PROBES + 1]:
                with suppress(UnreadableError):
                    alike.append(_thinned(self._decode(path)))
            alike = [_thinned(one) for one in alike if one.pixels.dtype == dtype]
            (lows, highs), means = np.transpose([one.extremes for one in alike]), [one.pixels.mean() for one in alike]
            self._values[dtype] = Values(dtype, float(lows.min()), float(highs.max()), float(np.mean(means)), 0)
        values, (low, high) = self._values[dtype], picture.extremes
        values = replace(values, low=min(values.low, low), high=max(values.high, high))
        rule, remark = for_values(self._rule, values, self._range)
        if remark:
            self.remarks.setdefault(dtype, remark)
        return rule


def _thinned(picture: Picture) -> Picture:
    return replace(picture, pixels=picture.pixels[:: len(picture.pixels) // 32 + 1].copy())
