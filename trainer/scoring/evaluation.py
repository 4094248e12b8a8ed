"""Exact evaluation: each sample, or each of its pixels, counts once, however the ranks divide them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from fusefleet.trainer.data import Dataset, Split
from fusefleet.trainer.data.feeder import Feeder
from fusefleet.trainer.data.framing import tiles
from fusefleet.trainer.data.loader import render, render_masks
from fusefleet.trainer.data.sampling import eval_batches, share
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.scoring.tally import Evaluation, Tally, conclude

if TYPE_CHECKING:
    from fusefleet.comms.fleet import Fleet


def evaluate(engine: Engine, data: Dataset, split: Split, fleet: Fleet | None, progress: Progress) -> Evaluation:
    """Every rank gets the result. The engine must have settled."""
    rank, ranks = (fleet.rank, fleet.size) if fleet else (0, 1)
    mine, tally = share(np.arange(len(split)), rank, ranks), Tally(len(data.classes))
    is_tiled = (
        split.masks and data.rule.resize == "none" and (split.images.sizes(split.rows) != data.input_shape[1:]).any()
    )
    progress("evaluating", 0, len(split))
    for samples in (_load_tiles if is_tiled else _load_batches)(engine, data, split, mine):
        tally.add(samples, engine.labels[: len(samples)], engine.evaluate(len(samples)))
        progress("evaluating", int(samples[0] - mine[0]) * len(split) // len(mine), len(split))
    summaries = fleet.all_gather(tally.summary()) if fleet else [tally.summary()]
    return conclude(summaries, data.classes, split, data.ignore_label)


def _load_batches(engine: Engine, data: Dataset, split: Split, samples: np.ndarray) -> Iterator[np.ndarray]:
    batches = [samples[places] for places in eval_batches(len(samples), len(engine.labels))]
    with Feeder(data, split, (engine.images, engine.labels), (), engine.pool.threads, engine.pool.cpus) as feeder:
        for number, batch in enumerate(batches, start=1):
            feeder.load(batch)
            if number < len(batches):
                feeder.expect(batches[number])
            yield batch


def _load_tiles(engine: Engine, data: Dataset, split: Split, samples: np.ndarray) -> Iterator[np.ndarray]:
    """The tiles that `predict` takes. Where they overlap, all but one have their labels ignored."""
    assert split.masks
    for sample, (height, width) in zip(samples, split.images.sizes(split.rows[samples]), strict=True):
        boxes, parts = tiles(height, width, data.input_shape[1:])
        for places in eval_batches(len(boxes), len(engine.labels)):
            rows, labels = np.full(len(places), split.rows[sample]), engine.labels[: len(places)]
            render(split.images, rows, boxes[places], data.preprocessing, engine.images[: len(places)])
            render_masks(split.masks, rows, boxes[places], data.ignore_label, labels)
            for tile, place in zip(labels, places, strict=True):
                top, left, bottom, right = parts[place] - np.tile(boxes[place, :2], 2).astype(int)
                tile[:top] = tile[bottom:] = tile[:, :left] = tile[:, right:] = -1
            yield np.full(len(places), sample)
