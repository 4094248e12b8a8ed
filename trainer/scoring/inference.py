"""A trained model at work on image files. It sees them exactly as its evaluations did."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from fusefleet.checkpoints.export import predicting_graph
from fusefleet.checkpoints.format import Checkpoint
from fusefleet.configs.topology import place_rank, read_topology
from fusefleet.trainer.data.feeder import threads_on
from fusefleet.trainer.data.files.decoding import Picture, UnreadableError, convert, decode, form_of, require_channels
from fusefleet.trainer.data.framing import plain_boxes, tiles
from fusefleet.trainer.data.loader import render
from fusefleet.trainer.data.rules import for_pixels
from fusefleet.trainer.data.sampling import eval_batches
from fusefleet.trainer.data.source import ArraySource, Progress
from fusefleet.trainer.engine import Engine, Settings

_TUNE_FROM_PIXELS = 1 << 28  # for fewer, timing the kernels takes longer than it saves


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

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self._engine, self._rule = engine, checkpoint.preprocessing
        self._channels = require_channels(self._rule)
        engine.labels[:] = -1

    def classify(self, paths: Sequence[Path]) -> Iterator[np.ndarray | UnreadableError]:
        """float64 [classes]: probabilities."""
        rule, engine, pictures = self._rule, self._engine, self._pictures(paths)
        for places in eval_batches(len(paths), len(engine.labels)):
            results: list[int | UnreadableError] = []
            count = 0
            for picture in islice(pictures, len(places)):
                if isinstance(picture, UnreadableError):
                    results.append(picture)
                    continue
                sizes = np.array([picture.pixels.shape[:2]])
                self._render(picture, plain_boxes(sizes, rule.input_shape[1:], rule.resize, rule.crop_fraction), count)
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
        for picture in self._pictures(paths):
            if isinstance(picture, UnreadableError):
                yield picture
            else:
                yield self._tiled(picture) if picture.pixels.shape[:2] == picture.own_size else self._whole(picture)

    def _tiled(self, picture: Picture) -> np.ndarray:
        mask, (boxes, parts) = (
            np.empty(picture.own_size, np.int32),
            tiles(*picture.own_size, self._rule.input_shape[1:]),
        )
        for places in eval_batches(len(boxes), len(self._engine.labels)):
            self._render(picture, boxes[places])
            for tile, place in zip(self._engine.evaluate(len(places)).predictions, places, strict=True):
                (y, x), (top, left, bottom, right) = boxes[place, :2].astype(int), parts[place]
                mask[top:bottom, left:right] = tile[top - y : bottom - y, left - x : right - x]
        return mask

    def _whole(self, picture: Picture) -> np.ndarray:
        """Resizing the logits, rather than the mask, keeps outlines smooth. One class at a time keeps it small."""
        self._render(picture, np.array([[0, 0, *picture.pixels.shape[:2]]], np.float64))
        scores = self._engine.evaluate(1)
        mask, best = np.zeros(picture.own_size, np.int32), np.full(picture.own_size, -np.inf, np.float32)
        for label in np.unique(scores.predictions):
            plane = Image.fromarray(np.ascontiguousarray(scores.logits[0, ..., label]))
            logits = np.asarray(plane.resize(picture.own_size[::-1], Image.Resampling.BILINEAR))
            mask[logits > best] = label
            np.maximum(best, logits, out=best)
        return mask

    def _render(self, picture: Picture, boxes: np.ndarray, first: int = 0) -> None:
        source, rule = ArraySource(picture.pixels[None]), for_pixels(self._rule, picture.pixels.dtype)
        render(source, np.zeros(len(boxes), np.int64), boxes, rule, self._engine.images[first : first + len(boxes)])

    def _pictures(self, paths: Iterable[Path]) -> Iterator[Picture | UnreadableError]:
        """Decoded a little ahead, on all cores."""
        pool, form = self._engine.pool, form_of(self._rule, grey=self._channels == 1)

        def read(path: Path) -> Picture | UnreadableError:
            try:
                pixels, own_size = decode(path, form)
            except UnreadableError as error:
                return error
            return Picture(convert(pixels, self._channels, pixels.dtype), own_size)

        threads = min(pool.threads, 8)
        with threads_on(threads, pool.cpus) as workers:
            ahead: deque[Future[Picture | UnreadableError]] = deque()
            for path in paths:
                ahead.append(workers.submit(read, path))
                if len(ahead) > threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
