"""Any number of labels for each image: a column of 0 and 1 for each label, or one column that lists their names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusefleet.checkpoints.format import Calibration
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.sections.data import MAX_CLASSES, DataSpec
from fusefleet.trainer.data.names import class_name, folded, spellings
from fusefleet.trainer.scoring.ranking import Ranking
from fusefleet.trainer.scoring.tally import EvalResult, SampleTally, Tally, mean_of
from fusefleet.trainer.tasks import targets
from fusefleet.trainer.tasks.base import Answer, Names, Outputs, Task, highest

if TYPE_CHECKING:
    from fusefleet.trainer.data.dataset import JobData, Split
    from fusefleet.trainer.data.files.entries import Entry, Listing
    from fusefleet.trainer.engine import Scores

_FLAGS = {**dict.fromkeys(("1", "true", "yes", "y", "x"), 1.0), **dict.fromkeys(("0", "false", "no", "n"), 0.0)}
_EXPECTED = "0 or 1, or empty if it is not known"
_MOST_CURVES = 100


class Multilabel(Task):
    name = "multilabel"

    def claims_cells(self, columns: Sequence[Sequence[str]], is_named: bool) -> bool:
        if len(columns) > 1:
            marks = (sum(_flag(cell) == 1 for cell in row) for row in zip(*columns, strict=True))
            return all(map(self.fits_column, columns)) and any(count != 1 for count in marks)
        # A cell such as `tench, Tinca tinca` is one class. Cells are lists only if some name recurs among them.
        cells = set(columns[0])
        names = [name for cell in cells for name in _listed(cell, _separator(cells) or "|")]
        return len(set(names)) < len(names) and not any(map(_is_number, names))

    def claims_array(self, labels: np.ndarray) -> bool:
        if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind in "US":
            return False
        return bool(((labels == 0) | (labels == 1) | (labels != labels)).all() and (labels.sum(axis=1) != 1).any())

    def fits_column(self, cells: Sequence[str]) -> bool:
        """Whether at least 3/4 of the given cells are flags. Reading the column reports the others."""
        given = [cell for cell in cells if not targets.is_missing(cell)]
        return bool(given) and 4 * sum(_flag(cell) is not None for cell in given) >= 3 * len(given)

    def merged(self, entries: list[Entry]) -> list[Entry]:
        """A table may have a row for each label of an image."""
        if not entries or not self._lists_names(entries) or len({entry.path for entry in entries}) == len(entries):
            return entries
        separator, merged = _separator({entry.values[0] for entry in entries}) or "|", dict[str, "Entry"]()
        for entry in entries:
            first = merged.get(entry.path)
            names = [name for one in (first, entry) if one for name in _listed(one.values[0], separator)]
            merged[entry.path] = (first or entry)._replace(cells=(separator.join(names) + separator,))
        return list(merged.values())

    def names_in(self, entries: list[Entry], listing: Listing) -> Names:
        data = listing.data
        if not self._lists_names(entries):
            return targets.chosen_names(targets.column_names(listing), data, listing.where)
        if empty := sum(not entry.values[0] for entry in entries):
            listing.notes.append(
                f"{listing.where}: {empty:,} rows list no label, and so have none; write n/a where they are not known"
            )
        if data.class_names:
            return data.class_names
        lists = _lists(entries, ())
        names = sorted(ways[0] for ways in spellings([name for own in lists.values() for name in own or ()]))
        if not 1 <= len(names) <= MAX_CLASSES:
            raise InputError(f"{listing.where} needs from 1 to {MAX_CLASSES:,} labels, not {len(names):,}")
        return targets.chosen_names(tuple(names), data, listing.where)

    def from_entries(self, entries: list[Entry], listing: Listing, names: Names) -> np.ndarray:
        if self._lists_names(entries) or len(entries[0].values) == 1 < len(names):
            return self._from_lists(entries, listing, names)
        return targets.read_columns(entries, listing, names, lambda *_: _flag, _EXPECTED).astype(np.float32)

    def _from_lists(self, entries: list[Entry], listing: Listing, names: Names) -> np.ndarray:
        numbers = {folded(name): number for number, name in enumerate(names)}
        labels, lists = np.zeros((len(entries), len(names)), np.float32), _lists(entries, names)
        for row, entry in zip(labels, entries, strict=True):
            if (own := lists[entry.values[0]]) is None:
                row[:] = np.nan
            for name in own or ():
                if folded(name) not in numbers:
                    raise InputError(f"{listing.place(entry)} lists `{name[:80]}`, but the labels are {some(names)}")
                row[numbers[folded(name)]] = 1
        return labels

    def _lists_names(self, entries: list[Entry]) -> bool:
        """Whether the labels are one column that lists names. One column of 0 and 1 is a single label instead."""
        return len(entries[0].values) == 1 and not self.fits_column([entry.values[0] for entry in entries])

    def from_array(
        self, labels: np.ndarray, where: str, samples: int, data: DataSpec, names: Names
    ) -> tuple[np.ndarray, Names]:
        values, names = targets.read_array(labels, where, samples, data, names)
        targets.refuse_cells(values, (values != 0) & (values != 1) & ~np.isnan(values), where, "0 or 1, or NaN")
        return values.astype(np.float32), names

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Each sample's rarest label. Samples with no label form one more stratum."""
        by_rarity = np.argsort((labels == 1).sum(axis=0), kind="stable")
        marks = (labels == 1)[:, by_rarity]
        return np.where(marks.any(axis=1), by_rarity[marks.argmax(axis=1)], len(by_rarity))

    def counts(self, split: Split, classes: int, repeats: np.ndarray | None = None) -> np.ndarray:
        repeats = np.ones(len(split), np.int64) if repeats is None else repeats
        return np.stack([(repeats[:, None] * (split.labels == value)).sum(axis=0) for value in (1, 0)])

    def caption(self, label: np.ndarray, names: Names) -> str:
        return ", ".join(names[index] for index in np.flatnonzero(label >= 0.5)) or "no label"

    def tally(self, data: JobData, split: Split, outputs: Outputs, tuning: bool) -> Tally:
        return _Tally(self, split, outputs, tuning)

    def answer(self, result: np.ndarray, outputs: Outputs, top: int | None = None) -> Answer:
        scores = self.activated(result, outputs)
        is_there = scores >= (outputs.calibration.thresholds or 0.5)
        return {
            "labels": [outputs.names[c] for c in np.flatnonzero(is_there)],
            "scores": highest(scores, outputs.names, top),
        }

    def in_words(self, answer: Answer, top: int | None) -> str:
        scores = answer["scores"]
        return (
            "   ".join(name + (f" {scores[name]:.1%}" if name in scores else "") for name in answer["labels"])
            or "no label"
        )

    def as_row(self, answer: Answer, names: Names, top: int | None) -> list[tuple[str, str | float]]:
        scores = answer["scores"]
        return [
            ("labels", "|".join(answer["labels"])),
            *((n, round(scores[n], 6) if n in scores else "") for n in names),
        ]


def _flag(cell: str) -> float | None:
    return _FLAGS.get(folded(cell.replace(",", ".")).casefold())


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+0-9.]+", text))


def _separator(cells: set[str]) -> str | None:
    return next((sign for sign in "|;,\n" if any(sign in cell for cell in cells)), None)


def _listed(cell: str, separator: str | None) -> list[str]:
    """The names in a cell, which may be a Python or JSON list. With no separator, spaces part the names."""
    inner = cell[1:-1] if cell[:1] + cell[-1:] in ("[]", "{}") else cell
    return [name for part in inner.split(separator) if (name := class_name(part).strip().strip("'\""))]


def _lists(entries: list[Entry], known: Names) -> dict[str, list[str] | None]:
    """The names in each different cell, or None if it is missing."""
    cells = {entry.values[0] for entry in entries}
    separator = _separator(cells) or ("|" if not entries[0].line or any(" " in name for name in known) else None)
    lists = {cell: None if targets.is_missing(cell) else _listed(cell, separator) for cell in cells}
    return lists | {cell: [] for cell in cells if cell.casefold() in ("", "none")}


class _Tally(SampleTally):
    """A sample's row is its probabilities."""

    def __init__(self, task: Multilabel, split: Split, outputs: Outputs, tuning: bool) -> None:
        super().__init__(split, len(outputs.names))
        self._task, self._outputs, self._tuning = task, outputs, tuning

    def rows(self, labels: np.ndarray, scores: Scores) -> np.ndarray:
        return self._task.activated(scores.logits.reshape(labels.shape).astype(np.float64), self._outputs)

    def conclude(self, losses: np.ndarray, rows: np.ndarray) -> EvalResult:
        labels, names, classes = self.split.labels, self._outputs.names, list[dict[str, Any]]()
        is_known, stored = ~np.isnan(labels), self._outputs.calibration.thresholds or [0.5] * len(names)
        for index, name in enumerate(names):
            ranking = Ranking(rows[is_known[:, index], index], labels[is_known[:, index], index] == 1)
            threshold = ranking.best_threshold if self._tuning else stored[index]
            scores = ranking.at(threshold) | {"average_precision": ranking.average_precision, "auc": ranking.auc}
            curve = ranking.curve if index < _MOST_CURVES else None
            classes.append({"name": name, "index": index, "count": ranking.positives, **scores})
            classes[-1] |= {"threshold": threshold, "curve": curve}
        thresholds = tuple(one["threshold"] for one in classes)
        fields = {"map": "average_precision", "f1": "f1", "auc": "auc"}
        means = {metric: mean_of([one[field] for one in classes]) for metric, field in fields.items()}
        metrics = {"loss": float(losses.sum() / max(is_known.mean(axis=1).sum(), 1e-9))}
        predicted = rows >= thresholds

        def facts(sample: int) -> dict[str, Any]:
            caption = self._task.caption
            return {"label": caption(labels[sample], names), "predicted": caption(predicted[sample], names)}

        details = {
            "classes": classes,
            "worst": self.worst(losses, (is_known & (predicted != labels)).any(axis=1), facts),
            "left_out": [one["name"] for one in classes if not one["count"]],
        }
        metrics |= {name: value for name, value in means.items() if value is not None}
        return EvalResult(metrics, details, Calibration(thresholds=thresholds))
