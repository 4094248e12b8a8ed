"""Exact evaluation: each sample, or each of its pixels, counts once, however the ranks divide them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from fusefleet.trainer.data.dataset import JobData, Split
from fusefleet.trainer.data.feeder import Feeder
from fusefleet.trainer.data.framing import tiles
from fusefleet.trainer.data.loader import render, render_masks
from fusefleet.trainer.data.sampling import eval_batches, share
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.engine import Scores
from fusefleet.trainer.scoring.enlarging import enlarged_bands
from fusefleet.trainer.scoring.ensemble import Scorer
from fusefleet.trainer.scoring.tally import EvalResult, Tally
from fusefleet.trainer.tasks.base import Outputs
from fusefleet.trainer.tasks.segmentation import MaskTally

if TYPE_CHECKING:
    from fusefleet.comms.fleet import Fleet


def evaluate(
    engine: Scorer,
    outputs: Outputs,
    data: JobData,
    split: Split,
    fleet: Fleet | None,
    progress: Progress,
    *,
    tuning: bool = False,
) -> EvalResult:
    """Every rank gets the result. The engine must have settled. With `tuning`, thresholds are chosen on this split."""
    rank, ranks = (fleet.rank, fleet.size) if fleet else (0, 1)
    mine, tally = share(np.arange(len(split)), rank, ranks), data.task.tally(data, split, outputs, tuning)
    if split.masks and data.rule.is_for_volumes:
        from fusefleet.trainer.scoring.volumes import evaluate_masks

        return evaluate_masks(engine, data, split, mine, fleet, progress, with_surfaces=not (tuning or fleet))
    is_tiled = (
        split.masks and data.rule.resize == "none" and (split.images.sizes(split.rows) != data.input_shape[1:]).any()
    )
    progress("evaluating", 0, len(split))
    for samples in (_score_tiles if is_tiled else _score_batches)(engine, data, split, mine, tally):
        progress("evaluating", int(samples[0] - mine[0]) * len(split) // len(mine), len(split))
    return tally.result(fleet)


def _score_batches(
    engine: Scorer, data: JobData, split: Split, samples: np.ndarray, tally: Tally
) -> Iterator[np.ndarray]:
    batches = [samples[places] for places in eval_batches(len(samples), len(engine.labels))]
    with Feeder(data, split, (engine.images, engine.labels), (), engine.pool.threads, engine.pool.cpus) as feeder:
        for number, batch in enumerate(batches, start=1):
            feeder.load(batch)
            if number < len(batches):
                feeder.expect(batches[number])
            scores = engine.evaluate(len(batch))
            tally.add(batch, engine.labels[: len(batch)], scores)
            if isinstance(tally, MaskTally):
                for n, sample in enumerate(batch.tolist()):
                    for labels, predictions in _at_own_size(split, sample, engine.labels[n], scores, n):
                        tally.add_pixels(sample, labels, predictions)
            yield batch


def _at_own_size(
    split: Split, sample: int, labels: np.ndarray, scores: Scores, n: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A sample's mask and the one that `predict` would write, in bands. `labels` is the mask at the model's size."""
    assert split.masks
    rows = split.rows[[sample]]
    height, width = split.masks.source.sizes(rows)[0].tolist()
    if (height, width) == labels.shape:
        yield labels, scores.predictions[n]
        return
    for top, band in enlarged_bands(scores.logits[n], scores.predictions[n], (height, width)):
        render_masks(split.masks, rows, np.array([[top, 0, *band.shape]], np.float64), own := np.empty_like(band[None]))
        yield own, band


def _score_tiles(
    engine: Scorer, data: JobData, split: Split, samples: np.ndarray, tally: Tally
) -> Iterator[np.ndarray]:
    """Scores the same tiles that `predict` uses. Where tiles overlap, each pixel counts in only one."""
    assert split.masks and isinstance(tally, MaskTally)
    for sample, (height, width) in zip(samples.tolist(), split.images.sizes(split.rows[samples]), strict=True):
        boxes, parts = tiles(height, width, data.rule.plane)
        for places in eval_batches(len(boxes), len(engine.labels)):
            rows, labels = np.full(len(places), split.rows[sample]), engine.labels[: len(places)]
            render(split.images, rows, boxes[places], data.preprocessing, engine.images[: len(places)])
            render_masks(split.masks, rows, boxes[places], labels)
            inner = parts[places] - np.tile(boxes[places, :2], 2).astype(int)
            for tile, (top, left, bottom, right) in zip(labels, inner, strict=True):
                tile[:top] = tile[bottom:] = tile[:, :left] = tile[:, right:] = -1
            scores = engine.evaluate(len(places))
            tally.add(batch := np.full(len(places), sample), labels, scores)
            for n, (top, left, bottom, right) in enumerate(inner):
                tally.add_pixels(
                    sample, labels[n, top:bottom, left:right], scores.predictions[n, top:bottom, left:right]
                )
            yield batch
