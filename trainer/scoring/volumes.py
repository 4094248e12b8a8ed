"""Trained models at work on volumes: in an evaluation, and on scans that have no labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.dataset import JobData, Split
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.data.volumes.cases import ScanCase
from fusefleet.trainer.data.volumes.formats import open_scan
from fusefleet.trainer.data.volumes.listing import array_scan, require_channels
from fusefleet.trainer.data.volumes.preparing import prepare, prepare_labels, prepared_shape
from fusefleet.trainer.data.volumes.scan import Scan, slabs
from fusefleet.trainer.data.volumes.source import Volumes
from fusefleet.trainer.engine import Scores
from fusefleet.trainer.scoring.ensemble import Scorer
from fusefleet.trainer.scoring.inference import Image, ImagePrediction, Predictor
from fusefleet.trainer.scoring.models import Models
from fusefleet.trainer.scoring.tally import EvalResult, mean_of
from fusefleet.trainer.scoring.windows import Corner, count_windows, cut, predict_mask
from fusefleet.trainer.tasks.segmentation import MaskTally

if TYPE_CHECKING:
    from fusefleet.comms.fleet import Fleet

_WORST = 6  # scans that an evaluation lists; drawing each takes a prediction


@dataclass(frozen=True)
class ScanPrediction(ImagePrediction):
    """A scan's prediction. A mask has upright axes; `scan.as_stored` gives it the file's own."""

    scan: Scan


def evaluate_masks(
    scorer: Scorer, data: JobData, split: Split, samples: np.ndarray, fleet: "Fleet | None", progress: Progress, *,
    with_surfaces: bool,
) -> EvalResult:  # fmt: skip
    """Scores the masks that `predict` would write. The loss is the mean over the windows. `samples` are this rank's."""
    source, legend, size = split.images, data.legend, data.input_shape[1:]
    assert isinstance(source, Volumes) and split.masks and legend
    tally, by_class, done = MaskTally(split, legend), [], 0
    total = sum(count_windows(tuple(shape), size) for shape in source.sizes(split.rows[samples]))

    def score(sample: int, row: int) -> None:
        assert split.masks and legend
        case, volume, values = source.cases[row], source.prepared(row), source.facts[row].values
        table = split.masks.table[split.masks.starts[row] :][: len(values)].astype(
            np.min_scalar_type(-len(legend.names) - 1)
        )

        def label(corner: Corner, labels: np.ndarray) -> None:
            inside = cut(volume.labels, corner, labels)
            inside[...] = table[inside]

        def scored(labels: np.ndarray, scores: Scores) -> None:
            nonlocal done
            tally.add(np.full(len(labels), sample), labels, scores)
            progress("evaluating", min((done := done + len(labels)) * len(split) // total, len(split)), len(split))

        shape, rule = case.scan.shape, data.preprocessing
        mask = predict_mask(scorer, rule, volume.voxels, shape, len(legend.names), label=label, scored=scored)
        own = volume.labels if volume.labels.shape == shape else prepare_labels(case.mask_values(), shape, values)
        truth = np.empty(shape, table.dtype)
        for slab in slabs(shape):
            truth[slab] = table[own[slab]]
            tally.add_pixels(sample, truth[slab], mask[slab])
        if with_surfaces:
            from fusefleet.trainer.scoring.surfaces import class_scores  # SciPy is slow to import

            by_class.append(class_scores(truth, mask, case.scan.spacing or rule.spacing or (1, 1, 1), legend))

    for sample in samples.tolist():
        score(sample, int(split.rows[sample]))
    result = tally.result(fleet)
    details = result.details | {"worst": result.details["worst"][:_WORST]}
    if with_surfaces:
        details["cases"] = [case | {"classes": rows} for case, rows in zip(details["cases"], by_class, strict=True)]
        for one in details["classes"]:
            own = [row for rows in by_class for row in rows if row["name"] == one["name"]]
            one |= {"case_dice": mean_of([row["dice"] for row in own]), "hd95": mean_of([row["hd95"] for row in own])}
    return replace(result, details=details)


def predictor_for(models: Models, stated: Mapping[str, Any] | None = None) -> "Predictor | ScanPredictor":
    return (ScanPredictor if models.first.preprocessing.is_for_volumes else Predictor)(models, stated)


class ScanPredictor:
    """As `Predictor`, one scan at a time."""

    def __init__(self, models: Models, stated: Mapping[str, Any] | None = None) -> None:
        self._models, self._data = models, models.first.spec.data.model_copy(update=stated)
        self.remarks: dict[object, str] = {}

    def predict(self, scans: Sequence[Image]) -> Iterator[ImagePrediction | UnreadableError]:
        """Each scan is a file, or an array [D, H, W, C] at the model's spacing."""
        for given in scans:
            name = str(given) if isinstance(given, Path) else "it"
            try:
                yield self.predict_scan(
                    open_scan(given, self._data.pages == "depth")
                    if isinstance(given, Path)
                    else array_scan(given, name)
                )
            except InputError as error:  # whoever reports it names the scan
                text = str(error)
                yield UnreadableError(text.removeprefix(f"{name}: ").replace(f"{name} ", "it ", text.startswith(name)))

    def predict_scan(self, scan: Scan) -> ScanPrediction:
        scorer, rule = self._models.scorer, self._models.first.preprocessing
        require_channels(scan, rule.input_shape[0])
        if rule.spacing and not scan.spacing and scan.files:
            self.remarks["spacing"] = "some scans state no spacing, and are taken to have the model's"
        shape = prepared_shape(scan, rule)
        voxels = prepare(ScanCase(scan.name, scan, fill_nan=self._data.fill_nan).voxels(), shape, rule)

        def require_finite(labels: np.ndarray, scores: Scores) -> None:
            if not np.isfinite(scores.logits).all():
                raise InputError(f"{scan.name}: its scores are not finite")

        if self._data.per_pixel:
            mask = predict_mask(
                scorer, rule, voxels, scan.shape, len(self._models.first.classes), scored=require_finite
            )
            return ScanPrediction(mask, scorer.images[0], {}, scan)
        scorer.images[0], scorer.labels[0] = (voxels - rule.mean) / rule.std, -1
        require_finite(scorer.labels, scores := scorer.evaluate(1))
        watched = {name: own[0] for name, own in scores.watched.items()}
        return ScanPrediction(scores.logits[0].ravel().astype(np.float64), scorer.images[0], watched, scan)
