"""Label reading that multilabel and regression share: columns of a table, N×K arrays, and missing values."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.sections.data import MAX_CLASSES, DataSpec
from fusefleet.trainer.data.names import class_name, folded
from fusefleet.trainer.tasks.base import Names

if TYPE_CHECKING:
    from fusefleet.trainer.data.files.entries import Entry, Listing

_MISSING = {"", "nan", "n/a", "#n/a", "na", "<na>", "null", "none", "-", "–", "—", "?", "."}

Reader = Callable[[str], float | None]  # of a cell: NaN if it is missing, and None if it does not fit


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def column_names(listing: Listing) -> Names:
    """The names of the label columns. Class folders count as one column."""
    label = listing.data.columns.label if listing.data.columns else "value"
    return tuple(class_name(str(one)) for one in (label if isinstance(label, tuple) else [label]))


def chosen_names(found: Names, data: DataSpec, where: object) -> Names:
    """The `found` names, unless `data.classes` renames them or puts them in another order."""
    if data.class_count not in (None, len(found)):
        raise InputError(
            f"data.classes: {where} has {len(found)}, not {data.class_count} ({some(found)}); leave the key out"
        )
    return data.class_names or found


def read_columns(
    entries: list[Entry], listing: Listing, names: Names, reader: Callable[[list[str], str], Reader], expected: str
) -> np.ndarray:
    """float64 [N, K], in the order of `names`. `reader` is given each whole column, and where that is."""
    own = column_names(listing)
    places = {folded(name): place for place, name in enumerate(own)}
    order = [places.get(folded(name), -1) for name in names]
    if -1 in order and (len(own) != len(names) or max(order) >= 0):
        raise InputError(f"{listing.where} has the columns {some(own)}, but {some(names)} are needed")
    labels = np.empty((len(entries), len(names)))
    for index, place in enumerate(range(len(own)) if -1 in order else order):
        cells = [entry.values[place] for entry in entries]
        read = reader(cells, f"{listing.where}: `{own[place]}`")
        values = {cell: np.nan if is_missing(cell) else read(cell) for cell in set(cells)}
        for entry, cell in zip(entries, cells, strict=True):
            if values[cell] is None:
                raise InputError(f"{listing.place(entry)}: `{own[place]}` is `{cell[:80]}`, but should be {expected}")
        labels[:, index] = [values[cell] for cell in cells]
    return labels


def read_array(labels: np.ndarray, where: str, samples: int, data: DataSpec, names: Names) -> tuple[np.ndarray, Names]:
    """float64 [N, K]"""
    if labels.dtype.kind in "US" or labels.ndim > 2 or len(labels) != samples or labels[0].size > MAX_CLASSES:
        raise InputError(
            f"{where} has the shape {labels.shape} and the type {labels.dtype}, but {data.kind.name} needs numbers "
            f"of the shape ({samples},) or ({samples}, K)"
        )
    values = labels.reshape(samples, -1).astype(np.float64)
    if names and len(names) != values.shape[1]:
        raise InputError(f"{where} has {values.shape[1]} columns, but {len(names)} are needed: {some(names)}")
    return values, names or chosen_names(tuple(map(str, range(values.shape[1]))), data, where)


def refuse_cells(labels: np.ndarray, is_wrong: np.ndarray, where: str, expected: str) -> None:
    if is_wrong.any():
        sample, column = np.argwhere(is_wrong)[0]
        raise InputError(
            f"{where}: sample {sample} has {labels[sample, column]:g} in column {column}, but should have {expected}"
        )
