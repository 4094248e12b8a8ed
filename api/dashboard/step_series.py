"""One type of event as curves, in bounded memory. Each bucket of steps keeps its extremes and its file offsets."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusefleet.run_folder.event_log import lines_between, undoes_after

MAX_BUCKETS = 16384
MAX_POINTS = 1000  # in a reply, give or take its edges
MAX_REREAD = 50_000  # events, for one zoom

Event = dict[str, Any]
# A table has a row for each bucket: these columns, and then each field's minima, maxima, sums and counts of values.
FIRST, LAST, START, END, EVENTS = range(5)  # steps; offsets in the file; a count


class StepSeries:
    """The curves hold only steps that still stand. Steps that a later event undoes move to `_undone`."""

    def __init__(self, path: Path, kind: str, fields: Sequence[str]) -> None:
        self._path, self._kind, self._fields = path, kind, fields
        self._table = self._undone = self._as_table([])
        self._width = 1  # steps to a bucket: a power of two, so that buckets nest
        self._fresh: list[tuple[Any, ...]] = []
        self._last = -1

    def add(self, start: int, end: int, event: Event) -> None:
        self.go_back_to((step := event["step"]) - 1)  # a step may be evaluated again, after a resume from it
        self._fresh.append(self._point(start, end, event))
        self._last = step
        if len(self._fresh) >= MAX_BUCKETS:
            self._flush()

    def go_back_to(self, step: int) -> None:
        if step >= self._last:
            return
        self._flush()
        kept, undone = np.split(self._table, [np.searchsorted(self._table[:, LAST], step, side="right")])
        if len(undone) and undone[0, FIRST] <= step:  # the step lies inside this bucket
            before, after = np.split(points := self._reread(undone[:1]), [int(np.sum(points[:, LAST] <= step))])
            kept, undone = np.vstack([kept, _merged(before, self._width)]), np.vstack([after, undone[1:]])
        undone = np.vstack([self._undone, undone])
        self._undone = _thinned(undone[np.argsort(undone[:, FIRST], kind="stable")], 1, MAX_BUCKETS)[0]
        self._table, self._last = kept, step

    def curves(self, low: float, high: float, windows: Mapping[str, int]) -> dict[str, Any]:
        """The steps from `low` to `high` and a neighbour on each side, so that lines run to a chart's edges.

        Each field in `windows` also gets `smooth`, its mean over that many steps up to each point.
        """
        self._flush()
        table = _within(self._table, low, high)
        finest = self._table  # the whole run, in the most detail that is at hand
        if len(table) < MAX_POINTS // 2 and len(table) < table[:, EVENTS].sum() <= MAX_REREAD:
            finest = np.vstack([finest[finest[:, LAST] < table[0, FIRST]], self._reread(table)])
            table = _within(finest, low, high)
        curves = self._as_json(table)
        for field in windows.keys() & curves.keys():
            curves[field]["smooth"] = self._smoothed(finest, field, np.array(curves["step"]), windows[field])
        undone = self._undone[(self._undone[:, LAST] >= low) & (self._undone[:, FIRST] <= high)]
        end = max(self._last, int(self._undone[:, LAST].max(initial=0)))
        return curves | {"undone": self._as_json(undone), "end": end}

    def _smoothed(self, table: np.ndarray, field: str, steps: np.ndarray, window: int) -> list[float | None]:
        """The window is in steps and reaches back past a chart's edge, so a step's value is the same at any zoom."""
        _, _, totals, counts = (part[:, self._fields.index(field)] for part in np.hsplit(table[:, EVENTS + 1 :], 4))
        starts = np.searchsorted(table[:, LAST], steps - window, side="right")
        ends = np.searchsorted(table[:, FIRST], steps, side="right")
        # Each is summed by itself: after one loss of 1e38, a running sum would have no digits left for the rest.
        means = [totals[a:b].sum() / (counts[a:b].sum() or np.nan) for a, b in zip(starts, ends, strict=True)]
        return _short(np.array(means))

    def _point(self, start: int, end: int, event: Event) -> tuple[Any, ...]:
        return event["step"], start, end, *map(event.get, self._fields)

    def _flush(self) -> None:
        if self._fresh:
            table, self._fresh = np.vstack([self._table, self._as_table(self._fresh)]), []
            self._table, self._width = _thinned(table, self._width, MAX_BUCKETS)

    def _reread(self, buckets: np.ndarray) -> np.ndarray:
        """Reads the buckets' events again, one to a row. An event that undid steps between them lies in those bytes."""
        points: list[tuple[Any, ...]] = []
        last = buckets[-1, LAST]
        for start, end, event, _ in lines_between(self._path, int(buckets[0, START]), int(buckets[-1, END])):
            is_own = event.get("type") == self._kind and "step" in event
            standing = event["step"] - 1 if is_own else undoes_after(event)
            while standing is not None and points and points[-1][0] > standing:
                points.pop()
            if is_own and event["step"] <= last:
                points.append(self._point(start, end, event))
        return self._as_table(points)

    def _as_table(self, points: list[tuple[Any, ...]]) -> np.ndarray:
        raw = np.array(points, np.float64).reshape(-1, 3 + len(self._fields))  # None becomes NaN
        is_finite = np.isfinite(raw[:, 3:])
        values, ones = np.where(is_finite, raw[:, 3:], np.nan), np.ones((len(raw), 1))
        return np.hstack([raw[:, [0, 0, 1, 2]], ones, values, values, np.nan_to_num(values), is_finite])

    def _as_json(self, table: np.ndarray) -> dict[str, Any]:
        """A field has `min` and `max` only where points were merged."""
        table = _thinned(table, 1, MAX_POINTS)[0]
        low, high, total, count = np.hsplit(table[:, EVENTS + 1 :], 4)
        figures = {"mean": total / np.where(count > 0, count, np.nan)}
        figures |= {"min": low, "max": high} if (table[:, EVENTS] > 1).any() else {}
        return {"step": ((table[:, FIRST] + table[:, LAST]) // 2).astype(np.int64).tolist()} | {
            field: {name: _short(values[:, column]) for name, values in figures.items()}
            for column, field in enumerate(self._fields)
            if count[:, column].any()
        }


def _within(table: np.ndarray, low: float, high: float) -> np.ndarray:
    first, after = np.searchsorted(table[:, LAST], low), np.searchsorted(table[:, FIRST], high, side="right")
    return table[max(int(first) - 1, 0) : after + 1]


def _thinned(table: np.ndarray, width: int, most: int) -> tuple[np.ndarray, int]:
    """The table merged into at most `most` buckets, and their width, which is `width` doubled as often as needed."""
    steps = table[:, FIRST].astype(np.int64)
    while np.count_nonzero(np.diff(steps // width)) >= most:
        width *= 2
    return _merged(table, width), width


def _merged(table: np.ndarray, width: int) -> np.ndarray:
    if not len(table):
        return table
    starts = np.flatnonzero(np.diff(table[:, FIRST].astype(np.int64) // width, prepend=-1))
    fields = (table.shape[1] - 5) // 4
    ways = [np.fmin, np.fmax, np.fmin, np.fmax, np.add]  # for FIRST, LAST, START, END and EVENTS
    ways += [np.fmin] * fields + [np.fmax] * fields + [np.add] * 2 * fields
    return np.stack([way.reduceat(column, starts) for way, column in zip(ways, table.T, strict=True)], axis=1)


def _short(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values.tolist()]
