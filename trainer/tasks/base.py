"""What the product asks of a task: how labels are read and batched, and what the model's outputs mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fusefleet.checkpoints.format import Calibration

if TYPE_CHECKING:
    from fusefleet.configs.sections.data import DataSpec
    from fusefleet.trainer.data.dataset import JobData, Split
    from fusefleet.trainer.data.files.entries import Entry, Listing
    from fusefleet.trainer.scoring.tally import Tally

Answer = dict[str, Any]  # as `predict --json` prints it
Names = tuple[str, ...]  # of the classes, the labels or the targets


@dataclass(frozen=True)
class Outputs:
    """What a model's logits stand for."""

    names: Names
    sigmoid: bool = False
    calibration: Calibration = field(default_factory=Calibration)


class Task:
    name: ClassVar[str]

    # Reading

    def claims_cells(self, columns: Sequence[Sequence[str]], is_named: bool) -> bool:
        """Whether these columns can only be this task's labels. `is_named`: the header is like `class` or `label`."""
        return False

    def claims_array(self, labels: np.ndarray) -> bool:
        return False

    def fits_column(self, cells: Sequence[str]) -> bool:
        """For a task with a column for each target: whether a table's column may be one of them."""
        return False

    def merged(self, entries: list[Entry]) -> list[Entry]:
        """A table's rows as samples."""
        return entries

    def names_in(self, entries: list[Entry], listing: Listing) -> Names:
        """The names of the classes, the labels or the targets, from the training split's entries."""
        raise NotImplementedError

    def from_entries(self, entries: list[Entry], listing: Listing, names: Names) -> np.ndarray:
        """The labels of image files. One that does not fit the task is an InputError that names its row."""
        raise NotImplementedError

    def from_array(
        self, labels: np.ndarray, where: str, samples: int, data: DataSpec, names: Names
    ) -> tuple[np.ndarray, Names]:
        """The labels, and their names: `names` if those are known."""
        raise NotImplementedError

    # Training

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Each sample's stratum, an integer. Splits are stratified by it, and balanced sampling evens it out."""
        return labels

    def calibration(self, labels: np.ndarray, sigmoid: bool) -> Calibration:
        return Calibration()

    def targets(self, labels: np.ndarray, calibration: Calibration) -> np.ndarray:
        """The labels as the loss takes them."""
        return labels

    def counts(self, split: Split, classes: int, repeats: np.ndarray | None = None) -> np.ndarray:
        """[2, classes]: how often each class is present, and how often absent. A sample counts `repeats` times."""
        raise NotImplementedError

    def census(self, split: Split, names: Names) -> list[dict[str, float]]:
        """What `check` says of each class, beside its count."""
        return [{} for _ in names]

    def caption(self, label: np.ndarray, names: Names) -> str:
        """One sample's label in words."""
        raise NotImplementedError

    # Evaluation and prediction

    def tally(self, data: JobData, split: Split, outputs: Outputs, tuning: bool) -> Tally:
        """`tuning`: the split is a run's validation split, on which thresholds may be chosen."""
        raise NotImplementedError

    def activated(self, logits: np.ndarray, outputs: Outputs) -> np.ndarray:
        """Probabilities or amounts, one for each logit. Ensembles take the mean of these."""
        with np.errstate(all="ignore"):
            if outputs.sigmoid:
                return np.exp(-np.logaddexp(0, -logits))
            return (odds := np.exp(logits - logits.max(axis=-1, keepdims=True))) / odds.sum(axis=-1, keepdims=True)

    def logits(self, activated: np.ndarray, outputs: Outputs) -> np.ndarray:
        """Undoes `activated`."""
        logits = np.log(np.maximum(activated, 1e-30))
        return logits - np.log(np.maximum(1 - activated, 1e-30)) if outputs.sigmoid else logits

    def answer(self, result: np.ndarray, outputs: Outputs, top: int | None = None) -> Answer:
        """One image's prediction, from its float64 logits or its mask. `top` limits the number of scores."""
        raise NotImplementedError

    def main_output(self, logits: np.ndarray) -> tuple[int, int]:
        """The logit that an explanation is about, and its sign."""
        return int(logits.argmax()), 1

    def in_words(self, answer: Answer, top: int | None) -> str:
        return "   ".join(f"{name} {score:.1%}" for name, score in list(answer["scores"].items())[: top or 3])

    def as_row(self, answer: Answer, names: Names, top: int | None) -> list[tuple[str, str | float]]:
        """(column, cell) for CSV. Every answer gives the same columns."""
        raise NotImplementedError


def highest(scores: np.ndarray, names: Names, top: int | None) -> dict[str, float]:
    return {names[index]: float(scores[index]) for index in np.argsort(-scores, kind="stable")[:top]}


def ranked_row(answer: Answer, score: str, top: int | None) -> list[tuple[str, str | float]]:
    """The runners-up come last, as `label_2`, `probability_2` and so on."""
    row: list[tuple[str, str | float]] = []
    for place, (label, value) in enumerate(list(answer["scores"].items())[: top or 1], start=1):
        ending = f"_{place}" * (place > 1)
        row += [(f"label{ending}", label), (f"{score}{ending}", round(value, 6))]
    return row
