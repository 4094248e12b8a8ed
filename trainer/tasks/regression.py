"""Amounts for each image. The model learns them standardised, and the user sees them in their own units."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusefleet.checkpoints.format import Calibration
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.scoring.tally import EvalResult, SampleTally, Tally, mean_of
from fusefleet.trainer.tasks import targets
from fusefleet.trainer.tasks.base import Answer, Names, Outputs, Task

if TYPE_CHECKING:
    from fusefleet.trainer.data.dataset import JobData, Split
    from fusefleet.trainer.data.files.entries import Entry, Listing
    from fusefleet.trainer.engine import Scores

_LARGEST = 1e100
_EXPECTED = "a number, or empty if it is not known"
_BINS = 8  # of the first target, as strata
_MANY_FRACTIONS, _MANY_WHOLE = 12, 30  # with more distinct values than these, labels are not classes
_MOST_POINTS, _MOST_PLOTS = 500, 24
# A sign that stands between thousands; the other is then the decimal sign.
_THOUSANDS = {sign: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{sign}\d{{3}})+([^{sign}\d]\d*)?") for sign in ",."}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


class Regression(Task):
    name = "regression"

    def claims_cells(self, columns: Sequence[Sequence[str]], is_named: bool) -> bool:
        def are_amounts(cells: Sequence[str]) -> bool:
            values = [_number(cell, ".") or _number(cell, ",") or 0 for cell in set(cells)]
            return self.fits_column(cells) and _are_amounts(np.array(values), is_named)

        return all(map(are_amounts, columns))

    def claims_array(self, labels: np.ndarray) -> bool:
        if labels.ndim > 2 or labels.dtype.kind in "USb":
            return False
        values = np.unique(labels[labels == labels])
        return len(values) > 2 if labels[0].size > 1 else labels.dtype.kind == "f" and _are_amounts(values, True)

    def fits_column(self, cells: Sequence[str]) -> bool:
        """Whether at least 3/4 of the given cells are numbers. Reading the column reports the others."""
        given = [cell for cell in cells if not targets.is_missing(cell)]
        numbers = sum(_number(cell, ".") is not None or _number(cell, ",") is not None for cell in given)
        return bool(given) and 4 * numbers >= 3 * len(given)

    def names_in(self, entries: list[Entry], listing: Listing) -> Names:
        return targets.chosen_names(targets.column_names(listing), listing.data, listing.where)

    def from_entries(self, entries: list[Entry], listing: Listing, names: Names) -> np.ndarray:
        return targets.read_columns(entries, listing, names, _reader, _EXPECTED)

    def from_array(
        self, labels: np.ndarray, where: str, samples: int, data: DataSpec, names: Names
    ) -> tuple[np.ndarray, Names]:
        values, names = targets.read_array(labels, where, samples, data, names)
        targets.refuse_cells(values, np.abs(values) > _LARGEST, where, "a finite number, or NaN if it is not known")
        return values, names

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Equal bins over the first target's range, without its outliers. Missing values form one more stratum."""
        values = labels[:, 0]
        if np.isnan(values).all():
            return np.zeros(len(values), np.int64)
        low, high = np.nanpercentile(values, [1, 99])
        edges = np.linspace(low, high, _BINS + 1)[1:-1]
        return np.where(np.isnan(values), _BINS, np.searchsorted(edges, values))

    def calibration(self, labels: np.ndarray, sigmoid: bool) -> Calibration:
        if sigmoid and ((labels < 0) | (labels > 1)).any():
            raise InputError(
                f"the model ends in a sigmoid, but the targets run from {np.nanmin(labels):g} to "
                f"{np.nanmax(labels):g}; take the sigmoid off, or bring them within 0 and 1"
            )
        if sigmoid:  # the model's author has chosen the scale
            return Calibration()
        columns = [column[~np.isnan(column)] for column in labels.T]
        means = tuple(float(column.mean()) if len(column) else 0.0 for column in columns)
        stds = tuple(float(column.std()) if len(column) and np.ptp(column) else 1.0 for column in columns)
        return Calibration(mean=means, std=stds)

    def targets(self, labels: np.ndarray, calibration: Calibration) -> np.ndarray:
        return (labels - (calibration.mean or 0)) / (calibration.std or 1)

    def counts(self, split: Split, classes: int, repeats: np.ndarray | None = None) -> np.ndarray:
        known = (~np.isnan(split.labels)).sum(axis=0)
        return np.stack([known, len(split) - known])

    def census(self, split: Split, names: Names) -> list[dict[str, float]]:
        columns = (column[~np.isnan(column)] for column in split.labels.T)
        return [{"min": own.min(), "mean": own.mean(), "max": own.max()} if len(own) else {} for own in columns]

    def caption(self, label: np.ndarray, names: Names) -> str:
        values = ["missing" if np.isnan(value) else _short(value) for value in label]
        return values[0] if len(names) == 1 else ", ".join(map(" ".join, zip(names, values, strict=True)))

    def tally(self, data: JobData, split: Split, outputs: Outputs, tuning: bool) -> Tally:
        return _Tally(self, split, outputs)

    def activated(self, logits: np.ndarray, outputs: Outputs) -> np.ndarray:
        if outputs.sigmoid:
            return super().activated(logits, outputs)
        return logits * np.array(outputs.calibration.std or 1) + np.array(outputs.calibration.mean or 0)

    def logits(self, activated: np.ndarray, outputs: Outputs) -> np.ndarray:
        return super().logits(activated, outputs) if outputs.sigmoid else self.targets(activated, outputs.calibration)

    def answer(self, result: np.ndarray, outputs: Outputs, top: int | None = None) -> Answer:
        return {"values": dict(zip(outputs.names, self.activated(result, outputs).tolist(), strict=True))}

    def main_output(self, logits: np.ndarray) -> tuple[int, int]:
        return 0, 1

    def in_words(self, answer: Answer, top: int | None) -> str:
        return "   ".join(f"{name} {_short(value)}" for name, value in answer["values"].items())

    def as_row(self, answer: Answer, names: Names, top: int | None) -> list[tuple[str, str | float]]:
        return list(answer["values"].items())


def _short(value: float) -> str:
    return f"{value:.2f}".removesuffix(".00") if 100 <= abs(value) < 1e15 else f"{value:.4g}"


def _are_amounts(values: np.ndarray, is_named: bool) -> bool:
    """Whether these distinct values are amounts. Integers under a name such as `class` are always classes."""
    if (values % 1).any():
        return len(values) > _MANY_FRACTIONS
    return not is_named and len(values) > _MANY_WHOLE


def _number(cell: str, point: str) -> float | None:
    """The cell's number, read with `point` as the decimal sign, or None."""
    text, other = re.sub(r"(?<=\d)[ '\u00a0\u202f](?=\d{3})", "", cell.replace("−", "-")), ",."[point == ","]
    if other in text and not _THOUSANDS[other].fullmatch(text):
        return None
    text = text.replace(other, "").replace(point, ".")
    return float(text) if _NUMBER.fullmatch(text) and abs(float(text)) <= _LARGEST else None


def _reader(cells: list[str], where: str) -> targets.Reader:
    """The column as a whole says whether `3,500` is three and a half."""
    pairs = {cell: (_number(cell, "."), _number(cell, ",")) for cell in set(cells)}
    points, commas = (sum(pair[n] is not None and pair[1 - n] is None for pair in pairs.values()) for n in (0, 1))
    doubtful = sorted(cell for cell, pair in pairs.items() if "," in cell and None not in pair and pair[0] != pair[1])
    if doubtful and bool(points) == bool(commas):
        raise InputError(
            f"{where} has numbers such as {doubtful[0]}, whose comma may stand before decimals or between thousands; "
            "write them with a decimal point and no commas"
        )
    usual = int(bool(commas) and not points)
    return lambda cell: pairs[cell][usual] if pairs[cell][usual] is not None else pairs[cell][1 - usual]


class _Tally(SampleTally):
    """A sample's row is its predictions, in the labels' units."""

    def __init__(self, task: Regression, split: Split, outputs: Outputs) -> None:
        super().__init__(split, len(outputs.names))
        self._task, self._outputs = task, outputs

    def rows(self, labels: np.ndarray, scores: Scores) -> np.ndarray:
        return self._task.activated(scores.logits.reshape(labels.shape).astype(np.float64), self._outputs)

    def conclude(self, losses: np.ndarray, rows: np.ndarray) -> EvalResult:
        labels, names, classes = self.split.labels, self._outputs.names, list[dict[str, Any]]()
        is_known = ~np.isnan(labels)
        for index, name in enumerate(names):
            true, predicted = labels[is_known[:, index], index], rows[is_known[:, index], index]
            points = np.column_stack([true, predicted])[:: len(true) // _MOST_POINTS + 1]
            classes.append({"name": name, "index": index, "count": len(true), **_errors(true, predicted)})
            classes[-1]["points"] = points[np.isfinite(points[:, 1])].tolist() if index < _MOST_PLOTS else None
        means = {key: mean_of([one[key] for one in classes]) for key in ("mae", "rmse", "r2")}
        metrics = {"loss": float(losses.sum() / max(is_known.mean(axis=1).sum(), 1e-9))}

        def facts(sample: int) -> dict[str, Any]:
            return {
                "label": self._task.caption(labels[sample], names),
                "predicted": self._task.caption(rows[sample], names),
            }

        details: dict[str, Any] = {"classes": classes, "worst": self.worst(losses, losses != 0, facts)}
        details["left_out"] = [one["name"] for one in classes if not one["count"]]
        return EvalResult(metrics | {name: value for name, value in means.items() if value is not None}, details)


def _errors(true: np.ndarray, predicted: np.ndarray) -> dict[str, float | None]:
    """As scikit-learn's, where a constant target has an R² of 1 if it is met exactly, and else 0."""
    if not len(true):
        return dict.fromkeys(("mae", "rmse", "r2"))
    squares = float(np.square(predicted - true).mean())
    r2 = 1 - squares / float(true.var()) if np.ptp(true) else float(squares == 0)
    return {"mae": float(np.abs(predicted - true).mean()), "rmse": squares**0.5, "r2": r2}
