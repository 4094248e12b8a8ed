"""One class for each image."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.found import is_given
from fusefleet.configs.sections.data import MAX_CLASSES, DataSpec
from fusefleet.trainer.data.masks.values import whole_numbers
from fusefleet.trainer.data.names import class_name, folded, is_fraction, spellings
from fusefleet.trainer.scoring.confusion import ConfusionCounts
from fusefleet.trainer.scoring.ranking import Ranking
from fusefleet.trainer.scoring.tally import EvalResult, SampleTally, Tally, mean_of
from fusefleet.trainer.tasks.base import Answer, Names, Outputs, Task, highest, ranked_row

if TYPE_CHECKING:
    from fusefleet.trainer.data.dataset import JobData, Split
    from fusefleet.trainer.data.files.entries import Entry, Listing
    from fusefleet.trainer.engine import Scores

_MOST_SCORES = 1 << 24  # samples × classes, for `auc`, which needs them all at once
_CLASSES_OR_VALUES = (
    "Are they classes, or values to predict? Set `data.task: classification` or `data.task: regression`"
)


class Classification(Task):
    name = "classification"

    def names_in(self, entries: list[Entry], listing: Listing) -> Names:
        data, labels, path = listing.data, [entry.label for entry in entries], listing.where
        if data.class_names:
            return data.class_names
        written = [[label] for label in set(labels)] if data.is_literal else spellings(labels)
        if merged := [" and ".join(f"`{label}`" for label in ways) for ways in written if ways[1:]]:
            listing.notes.append(
                f"{path}: {some(merged)} look like one class, and are read as one; to keep them apart, list "
                "`data.classes`"
            )
        names = sorted(ways[0] for ways in written)
        if data.columns and not is_given(data, "task") and (fractions := list(filter(is_fraction, names))):
            raise InputError(f"{path} has labels such as {some(fractions, 3)}. {_CLASSES_OR_VALUES}")
        if not 2 <= len(names) <= MAX_CLASSES:
            raise InputError(
                f"{path} needs from 2 to {MAX_CLASSES:,} classes to train on, not {len(names):,}: {some(names)}"
            )
        if data.classes not in (None, len(names)):
            raise InputError(
                f"data.classes: {path} has {len(names)}, not {data.classes} ({some(names)}); leave the key out"
            )
        if len(names) > max(20, len(entries) // 2):
            listing.notes.append(
                f"{path}: {len(entries):,} images have {len(names):,} different labels; are they classes? For amounts "
                "or lists of labels, set `data.task`"
            )
        return tuple(names)

    def from_entries(self, entries: list[Entry], listing: Listing, names: Names) -> np.ndarray:
        alike = {folded(name): number for number, name in enumerate(names)}
        exact = {name: number for number, name in enumerate(names)}
        numbers = {label: exact.get(label, alike.get(folded(label))) for label in {entry.label for entry in entries}}
        if unknown := next((entry for entry in entries if numbers[entry.label] is None), None):
            row = f" (line {unknown.line} of the table)" * bool(unknown.line)
            raise InputError(
                f"{listing.folder / unknown.path} is of the class `{unknown.label}`, which "
                f"{'`data.classes` lacks' if listing.data.class_names else 'no training image has'}{row}; "
                f"the classes are {some(names)}"
            )
        return np.array([numbers[entry.label] for entry in entries], np.int32)

    def from_array(
        self, labels: np.ndarray, where: str, samples: int, data: DataSpec, names: Names
    ) -> tuple[np.ndarray, Names]:
        """Accepts class numbers or names of shape (N,) or (N, 1), or N one-hot rows."""
        labels, count = labels.view(np.uint8) if labels.dtype == bool else labels, len(names) or data.class_count
        if labels.ndim == 2 and len(labels) == samples and labels.shape[1] > 1:
            if (wrong := ((labels == 1).sum(axis=1) != 1) | ((labels != 0).sum(axis=1) != 1)).any():
                raise InputError(
                    f"{where}: sample {wrong.argmax()} does not mark exactly one class with a 1; for several labels "
                    "or for amounts, set `data.task: multilabel` or `data.task: regression`"
                )
            labels, count = labels.argmax(axis=1), count or labels.shape[1]
        if labels.shape not in ((samples,), (samples, 1)):
            advice = "; for masks, set `data.task: segmentation`" if labels.ndim >= 3 else ""
            raise InputError(
                f"{where} has the shape {labels.shape}, not ({samples},): one class for each image{advice}"
            )
        if labels.dtype.kind in "US":
            return _by_name(labels.ravel(), where, names)
        if (whole := whole_numbers(labels.ravel())) is None:
            sample = int((labels.ravel() != np.rint(labels.ravel())).argmax())
            problem = f"{where} holds fractions or NaN, such as {labels.ravel()[sample]:g} for sample {sample}"
            raise InputError(
                f"{problem}. Are they classes, or values to predict? Store class numbers as integers, or set "
                "`data.task: regression`"
            )
        if (wrong := (whole < 0) | (whole >= (count or MAX_CLASSES))).any():
            sample = int(wrong.argmax())
            advice = "mend the label" + (", or raise `data.classes`" if count and whole[sample] > 0 else "")
            raise InputError(
                f"{where}: sample {sample} has the label {whole[sample]}, "
                f"but classes run from 0 to {(count or MAX_CLASSES) - 1}; {advice}"
            )
        return whole.astype(np.int32), names or tuple(map(str, range(count or int(whole.max()) + 1)))

    def counts(self, split: Split, classes: int, repeats: np.ndarray | None = None) -> np.ndarray:
        present = np.bincount(split.labels, repeats, classes)
        return np.stack([present, present.sum() - present])

    def caption(self, label: np.ndarray, names: Names) -> str:
        return names[int(label)]

    def tally(self, data: JobData, split: Split, outputs: Outputs, tuning: bool) -> Tally:
        return _Tally(self, split, outputs)

    def probabilities(self, logits: np.ndarray, outputs: Outputs) -> np.ndarray:
        """A probability for each class, even where two classes share a logit."""
        is_binary = logits.shape[-1] < len(outputs.names)
        return self.activated(np.concatenate([-logits, logits], axis=-1) if is_binary else logits, outputs)

    def answer(self, result: np.ndarray, outputs: Outputs, top: int | None = None) -> Answer:
        scores = highest(self.probabilities(result, outputs), outputs.names, top)
        return {"label": next(iter(scores)), "scores": scores}

    def main_output(self, logits: np.ndarray) -> tuple[int, int]:
        return int(logits.argmax()), -1 if len(logits) == 1 and logits[0] <= 0 else 1

    def as_row(self, answer: Answer, names: Names, top: int | None) -> list[tuple[str, str | float]]:
        return ranked_row(answer, "probability", top)


def _by_name(labels: np.ndarray, where: str, classes: Names) -> tuple[np.ndarray, Names]:
    written, which = np.unique(labels, return_inverse=True)
    names = [class_name(one.decode(errors="replace") if isinstance(one, bytes) else one) for one in written.tolist()]
    classes = classes or tuple(sorted(set(names)))
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in names if name not in numbers]:
        raise InputError(f"{where} has the label `{unknown[0]}`, but the classes are {some(classes)}")
    return np.array([numbers[name] for name in names], np.int32)[which], classes


class _Tally(SampleTally):
    """A sample's row: its predicted class, that class's probability, whether its label is in the top 5, all scores."""

    def __init__(self, task: Classification, split: Split, outputs: Outputs) -> None:
        self._task, self._outputs, classes = task, outputs, len(outputs.names)
        self._scores = classes if len(split) * classes <= _MOST_SCORES else 0
        super().__init__(split, 3 + self._scores)

    def rows(self, labels: np.ndarray, scores: Scores) -> np.ndarray:
        logits = scores.logits.reshape(len(labels), -1)
        chances = self._task.probabilities(logits.astype(np.float64), self._outputs)
        logits = logits if logits.shape == chances.shape else chances
        own = np.take_along_axis(logits, labels[:, None], axis=1)
        ahead = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < labels[:, None]))  # as argmax ties
        is_near = (ahead.sum(axis=1) < 5) & ~np.isnan(own[:, 0])
        return np.column_stack([scores.predictions, chances.max(axis=1), is_near, chances[:, : self._scores]])

    def conclude(self, losses: np.ndarray, rows: np.ndarray) -> EvalResult:
        labels, names, predictions = self.split.labels, self._outputs.names, rows[:, 0].astype(np.int64)
        confusion = ConfusionCounts(Counter((labels.astype(np.int64) * len(names) + predictions).tolist()), names)
        right, labelled, predicted = confusion.right, confusion.labelled, confusion.predicted
        is_there, seen = labelled > 0, confusion.seen
        metrics = {
            "loss": float(losses.mean()),
            "accuracy": confusion.accuracy,
            "top5": float(rows[:, 2].mean()),
            "balanced_accuracy": float((right[is_there] / labelled[is_there]).mean()),
            "f1": float((2 * right[seen] / (labelled + predicted)[seen]).mean()),
        }
        ranked = [1] if self._scores == 2 else range(self._scores)
        if (auc := mean_of([Ranking(rows[:, 3 + c], labels == c).auc for c in ranked])) is not None:
            metrics["auc"] = auc

        def facts(sample: int) -> dict[str, Any]:
            said = {"label": names[labels[sample]], "predicted": names[predictions[sample]]}
            return said | {"probability": float(rows[sample, 1])}

        details = confusion.details(seen) | {"worst": self.worst(losses, labels != predictions, facts)}
        return EvalResult(
            metrics, details | {"left_out": [names[c] for c in np.flatnonzero(~is_there[: self._scores])]}
        )
