"""Each sample's prediction by the one model of a cross-validation that did not train on it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fusefleet.checkpoints.format import CheckpointData
from fusefleet.configs.spec import with_paths
from fusefleet.trainer.data.dataset import JobData, Split
from fusefleet.trainer.data.feeder import Feeder
from fusefleet.trainer.data.sampling import eval_batches
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.job import open_job
from fusefleet.trainer.scoring.evaluation import evaluate
from fusefleet.trainer.scoring.models import Models

Cells = list[tuple[str, Any]]  # (column, cell)


def out_of_fold_rows(
    checkpoints: Iterable[CheckpointData], paths: Mapping[str, str], progress: Progress
) -> Iterator[list[Any]]:
    """A header, and then a row for each sample. `paths` say where the spec's files lie on this machine."""
    has_header = False
    for checkpoint in checkpoints:
        data = open_job(with_paths(checkpoint.spec, paths), check_weights=False, progress=progress).data
        assert data.val
        with Models([checkpoint], len(data.val), progress) as models:
            for sample, cells in (_mask_scores if data.val.masks else _predictions)(models, data, data.val, progress):
                if not has_header:
                    yield ["sample", "fold", *(column for column, _ in cells)]
                    has_header = True
                yield [sample, checkpoint.spec.data.split.fold, *(cell for _, cell in cells)]


def _predictions(models: Models, data: JobData, split: Split, progress: Progress) -> Iterator[tuple[str, Cells]]:
    engine, task, outputs = models.scorer, data.task, models.outputs
    with Feeder(data, split, (engine.images, engine.labels), (), engine.pool.threads, engine.pool.cpus) as feeder:
        for places in eval_batches(len(split), len(engine.labels)):
            feeder.load(batch := np.arange(len(split))[places])
            logits = engine.evaluate(len(batch)).logits
            progress("predicting", int(batch[0]), len(split))
            for name, label, own in zip(split.names(batch), split.labels[batch], logits, strict=False):
                answer = task.answer(own.ravel().astype(np.float64), outputs)
                cells = [("true", task.caption(label, outputs.names)), *task.as_row(answer, outputs.names, None)]
                # A classification's row has only its winner, but curves and stacking need every class's probability.
                others = outputs.names if "label" in answer else ()
                yield name, cells + [(f"score_{other}", answer["scores"][other]) for other in others]


def _mask_scores(models: Models, data: JobData, split: Split, progress: Progress) -> Iterator[tuple[str, Cells]]:
    """A mask does not fit in a cell, so its Dice stands for it."""
    for case in evaluate(models.scorer, models.outputs, data, split, None, progress).details["cases"]:
        yield case["sample"], [("dice", case["dice"])]
