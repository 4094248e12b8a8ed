"""Finds a table's header, and which of its columns hold the paths, the labels, the splits and the groups."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.fields import suggest
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.reading import Columns
from fusefleet.trainer.data.files.lookup import Lookup, is_image_name
from fusefleet.trainer.data.files.table import Row
from fusefleet.trainer.data.names import folded, role_named, split_named, words
from fusefleet.trainer.tasks import task_of
from fusefleet.trainer.tasks.base import Task

_TITLE_ROWS = 20  # the header may come after this many others
_PROBES = 40
_PATH_WORDS = {"path", "filepath", "file", "filename", "fname", "image", "img", "imagename", "imageid", "photo"}
_LABEL_WORDS = {"label", "class", "category", "target", "diagnosis", "dx", "species", "breed", "grade", "level"}
_SPLIT_WORDS = {"split", "set", "subset", "partition", "usage", "phase"}
PEOPLE = {"patient", "patientid", "subject", "lesion", "participant"}
GROUP_WORDS = PEOPLE | {"animal", "site", "slide", "group"}
_NO_TARGETS = {"fold", "index", "unnamed"} | GROUP_WORDS
_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str] | None
    rows: list[Row]
    width: int

    def column(self, index: int) -> list[str]:
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def index(self, column: int | str, key: str) -> int:
        if isinstance(column, int):
            if column > self.width:
                raise InputError(f"data.{key}: {self.path} has only {self.width} columns")
            return column - 1
        if self._names.count(column.lower()) > 1:
            raise InputError(f"{self.path} has two columns called `{column}`; rename one")
        if column.lower() not in self._names:
            advice = suggest(column, self._names) if self.header else "it has no header, so give a number from 1"
            raise InputError(f"data.{key}: {self.path} has no column `{column}`; {advice}")
        return self._names.index(column.lower())

    def name(self, index: int) -> int | str:
        """How a spec refers to the column."""
        name = self._names[index]
        is_usable = self.header and name and name.isprintable() and len(name) < 200 and self._names.count(name) == 1
        return self.header[index] if self.header and is_usable else index + 1

    def named(self, name: str) -> int | None:
        return self.index(name, "columns") if name in self._names else None

    def words(self, index: int) -> set[str]:
        return set(words(self.header[index])) if self.header else set()

    def is_label(self, index: int) -> bool:
        """Whether the header names a label: `Class` and `label_name`, but not `zoom_level` or `label_source`."""
        return bool(said := self.words(index) - {"id", "name", "code", "idx", "index"}) and said <= _LABEL_WORDS

    def split(self, index: int, cell: str) -> str | None:
        """The split that a cell names. In a column such as `is_valid`, the cell is a true or false flag."""
        if "is" in self.words(index) and (flag := _FLAGS.get(cell.lower())) is not None:
            named = split_named(" ".join(self.words(index) - {"is"}))
            return named and (named if flag else "val" if named == "train" else "train")
        return split_named(cell)

    @cached_property
    def _names(self) -> list[str]:
        return [cell.lower() for cell in self.header or [""] * self.width]


def find_table(path: Path, rows: list[Row], lookup: Lookup, *, needs_labels: bool = True) -> Table:
    widths = Counter(_filled_width(row.cells) for row in rows[: 10 * _TITLE_ROWS] if _filled_width(row.cells) > 1)
    if not widths and (needs_labels or not rows):
        raise InputError(f"{path} needs a header row and rows of at least two cells: an image's name, and its label")
    usual, first = max(widths, key=widths.__getitem__, default=1), rows[: _TITLE_ROWS + 1]
    plain = (n for n, row in enumerate(first) if {"path", "label"} <= {cell.lower() for cell in row.cells})
    if (at := next(plain, None)) is None:
        # Title rows are skipped: the header is the last full-width row before the first sample.
        wide = [n for n, row in enumerate(first) if _filled_width(row.cells) >= usual] or [0]
        sample = next((n for n in wide if _is_sample(rows, n, lookup)), wide[0] + 1)
        if (at := max((n for n in wide if n < sample), default=None)) is None:
            return Table(path, None, rows[sample:], max(_filled_width(row.cells) for row in rows[sample:]))
    header = rows[at].cells
    body = [row for row in rows[at + 1 :] if row.cells != header]  # the header repeats where two files were joined
    return Table(path, header, body, len(header))


def _filled_width(cells: Sequence[str]) -> int:
    return max((n for n, cell in enumerate(cells, 1) if cell), default=0)


def _is_sample(rows: list[Row], at: int, lookup: Lookup) -> bool:
    """Whether the row is a sample and not a header: it names an image, or one of its cells recurs lower down."""
    cells = rows[at].cells
    if any(map(is_image_name, cells)):
        return True
    # pandas writes the header 0, 1, 2 and so on for columns with no names.
    is_numbered = [cell for cell in cells if cell] == list(map(str, range(len(cells) - (not cells[0]))))
    is_named = any("id" in words(cell) or cell.lower() in {*_PATH_WORDS, "name"} for cell in cells)
    if is_named or (is_numbered and at == 0 and cells[-1] not in [row.cells[-1] for row in rows[1:200]]):
        return False
    later = (other for _, other in rows[at + 1 : at + 200] if other != cells)
    recurs = any(cell and cell == same for other in later for cell, same in zip(cells, other, strict=False))
    return recurs or any(cell and lookup.candidates(cell) for cell in cells)


def find_columns(table: Table, data: DataSpec, images: Lookup, masks: Lookup) -> Columns:
    """`data.columns`, with what it leaves out filled in."""
    given, group_by = data.columns or Columns(), data.split.group_by
    chosen: dict[str, list[int]] = {}
    for key, value in given:
        if value is not None:
            chosen[key] = [
                table.index(one, f"columns.{key}") for one in (value if isinstance(value, tuple) else [value])
            ]
    if isinstance(group_by, int | str) and (group_by != "folder" or table.named("folder") is not None):
        chosen["group"] = [table.index(group_by, "split.group_by")]
    for key, name in [("path", "path"), *[("label", "mask")] * data.per_pixel, ("label", "label"), ("split", "split")]:
        if key not in chosen and (index := table.named(name)) is not None and [index] not in chosen.values():
            chosen[key] = [index]
    if not table.rows:
        raise InputError(f"{table.path} has no rows below its header")

    def free() -> list[int]:
        taken = {index for indices in chosen.values() for index in indices}
        return [index for index in range(table.width) if index not in taken and any(table.column(index))]

    is_open = "split" not in chosen and not data.is_literal
    if is_open and (splits := [index for index in free() if _holds_splits(table, index)]):
        chosen["split"] = [_only_candidate(table, "split", splits, chosen)]
    if "path" not in chosen:
        chosen["path"] = [_file_column(table, "path", free(), images, chosen)]
    if "label" not in chosen and data.masks and not any(_names_files(table, index, masks) for index in free()):
        chosen["label"] = chosen["path"]  # one id serves for the image and its mask
    elif "label" not in chosen and data.per_pixel:
        chosen["label"] = [_file_column(table, "label", free(), masks, chosen)]
    elif "label" not in chosen and data.kind.has_targets:
        chosen["label"] = _targets(table, free(), chosen, task_of(data))
    elif "label" not in chosen:
        chosen["label"] = _labels(table, free(), chosen)
    return _columns(table, chosen)


def _columns(table: Table, chosen: dict[str, list[int]]) -> Columns:
    names = {key: tuple(map(table.name, indices)) for key, indices in chosen.items()}
    return Columns.model_validate({key: value if value[1:] else value[0] for key, value in names.items()})


def _holds_splits(table: Table, index: int) -> bool:
    """Whether the column names splits. Stray values do not rule it out, or its test rows would be trained on.

    They are reported when the column is read.
    """
    values = set(table.column(index)) - {""}
    splits = {table.split(index, cell) for cell in values} if len(values) < 20 else set()
    is_named = table.words(index) & _SPLIT_WORDS
    return len(splits - {None}) > 1 or bool(is_named and splits - {None}) or splits == {"train"}


def _share_found(table: Table, index: int, lookup: Lookup) -> float:
    """The fraction of a sample of the column's cells that name an existing file."""
    cells = table.column(index)[:: len(table.rows) // _PROBES + 1]
    return sum(bool(cell and lookup.candidates(cell)) for cell in cells) / len(cells)


def _names_files(table: Table, index: int, lookup: Lookup) -> bool:
    cells = table.column(index)
    return 2 * sum(map(is_image_name, cells)) > len(cells) or (
        len(set(cells)) > min(len(cells) // 4, 20) - 1 and _share_found(table, index, lookup) > 0.5
    )


def path_column(table: Table, lookup: Lookup) -> int:
    return _file_column(table, "path", list(range(table.width)), lookup, {})


def _file_column(table: Table, key: str, free: list[int], lookup: Lookup, chosen: dict[str, list[int]]) -> int:
    """The column that names the files. Labels or row numbers can match numbered files, so the header counts too."""
    scores = {}
    for index in free:
        if _names_files(table, index, lookup):
            cells = table.column(index)[:1]
            is_mask = any(role_named(name) == "labels" for name in [*table.words(index), *cells[0].split("/")])
            is_varied = 4 * len(set(table.column(index))) > len(table.rows) and not table.words(index) & _LABEL_WORDS
            is_named = 2 * bool(table.words(index) & _PATH_WORDS) + bool(table.words(index) & {"id", "name"})
            scores[index] = (
                is_mask == (key == "label"),
                is_image_name(cells[0]),
                is_varied,
                is_named,
                _share_found(table, index, lookup),
            )
    if not scores:
        first = some([cell[:40] for cell in table.rows[0].cells])
        kind = "masks" if key == "label" else "images"
        raise InputError(
            f"{table.path}: no column names {kind} that are in {lookup.tree.root} or below it (line "
            f"{table.rows[0].line} has {first}); set `data.{kind}` to their folder, and `data.columns.{key}`"
        )
    return _only_candidate(table, key, [index for index in scores if scores[index] == max(scores.values())], chosen)


def _labels(table: Table, free: list[int], chosen: dict[str, list[int]]) -> list[int]:
    values = {index: set(table.column(index)) - {""} for index in free}
    flags = [index for index in free if all(map(_FLAGS.__contains__, map(folded, values[index])))]
    named = [index for index in free if table.is_label(index)]
    if not named and (masks := [index for index in free if all(map(is_image_name, values[index]))]):
        return masks[:1]  # so that the check of the labels can say what the task is
    if len(flags) > 1 and table.header and set(named) <= set(flags):
        marks = zip(*map(table.column, flags), strict=True)
        if all(sum(_FLAGS.get(folded(cell), False) for cell in row) == 1 for row in marks):
            return flags
    others = [index for index in free if len(values[index]) > 1 and not _is_identifier(table, index)]
    if not (likely := named or others or free):
        raise InputError(f"{table.path} has no column of labels")

    def sort_key(index: int) -> tuple[bool, bool, int]:
        """A sort key. The likeliest column has no decimals, a name that ends in a label word, and few values."""
        last = words(table.header[index])[-1:] if table.header else []
        return any("." in cell for cell in values[index]), _LABEL_WORDS.isdisjoint(last), len(values[index])

    likely.sort(key=sort_key)
    # Of columns that say the same, such as `class_id` and `class_name`, prefer the one with names.
    if len(set(zip(*map(table.column, likely), strict=True))) == min(len(values[index]) for index in likely):
        return [max(likely, key=lambda index: not all(cell.isdigit() for cell in values[index]))]
    return [_only_candidate(table, "label", likely, chosen)]


def _is_identifier(table: Table, index: int) -> bool:
    """Whether the column holds row numbers or ids, such as patients', and so cannot be the labels."""
    is_counter = set(table.column(index)) - {""} in ({*map(str, range(n, n + len(table.rows)))} for n in (0, 1))
    return is_counter or bool(table.words(index) & {*PEOPLE, "id"})


def _targets(table: Table, free: list[int], chosen: dict[str, list[int]], task: Task) -> list[int]:
    """The columns whose cells fit the task. If fewer than three fit, a single column with a label's name wins.

    If that leaves none, the columns are chosen as for classification.
    """
    usable = [index for index in free if not _is_identifier(table, index) and not table.words(index) & _NO_TARGETS]
    named = [
        index
        for index in usable
        if table.is_label(index) or "labels" in table.words(index) or "tags" in table.words(index)
    ]
    fitting = [index for index in usable if task.fits_column(table.column(index))]
    return (named if len(named) == 1 and len(fitting) < 3 else fitting) or _labels(table, free, chosen)


def _only_candidate(table: Table, key: str, indices: list[int], chosen: dict[str, list[int]]) -> int:
    if len(indices) > 1:
        guess = _columns(table, chosen | {key: indices[:1]}).model_dump(exclude_none=True)
        keys = ", ".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in guess.items())
        samples = [f"{table.name(index)} ({table.column(index)[0][:30]}, ...)" for index in indices]
        raise InputError(
            f"{table.path}: the {key} may be in the column {some(samples, 8)}; "
            f"say which, as in `data.columns: {{{keys}}}`"
            + ". To predict several of them, set `data.task: multilabel` or `regression`"
            * (key == "label")
        )
    return indices[0]
