"""The samples in a table, read by the columns that its spec records."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fusefleet.configs.data_paths import TABLE_SUFFIXES
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.found import with_found
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.reading import Columns
from fusefleet.trainer.data.files.columns import GROUP_WORDS, PEOPLE, Table, find_columns, find_table, path_column
from fusefleet.trainer.data.files.entries import Entry, Listing, keep_inner_splits
from fusefleet.trainer.data.files.listing import locate
from fusefleet.trainer.data.files.lookup import Lookup, is_image_name
from fusefleet.trainer.data.files.table import read_sheets
from fusefleet.trainer.data.files.tree import name_of, shown, without_ending
from fusefleet.trainer.data.names import are_numbered, class_name, folded, split_named, words
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.data.volumes.tree import tree_for

_FILE_FACTS = {"width", "height", "size", "channels", "format", "license", "licence"}  # columns that are no labels
_TASK_HINT = "for several labels, set `data.task: multilabel`"


class TableOrFoldersError(InputError):
    """The labels may be in the table or in the folders' names, and the user must say which."""


class MasksInTableError(InputError):
    """The table's labels are masks, but the task is classification."""


def list_manifest(path: Path, data: DataSpec, progress: Progress) -> Listing:
    return _list(path, data, progress)[0]


def label_columns(path: Path, data: DataSpec) -> tuple[list[list[str]], bool]:
    """The cells of the columns that would be read as labels, and whether the first is named as classes are."""
    table, columns, _ = _sheet(path, data, *_lookups(path, data))
    chosen = columns.label if isinstance(columns.label, tuple) else (columns.label or 1,)
    indices = [table.index(column, "columns") for column in chosen]
    return list(map(table.column, indices)), table.is_label(indices[0]) or not table.header


def portable_table(path: Path, data: DataSpec) -> tuple[list[list[str]], dict[str, Path]]:
    """The header and the samples' rows, and the files by their new names, which all lie below the table.

    With `data.masks`, the files go into images/ and masks/. Otherwise the rows name them in full.
    """
    listing, table = _list(path, data, quietly)
    assert listing.data.columns
    rows, files, columns = dict(table.rows), {}, listing.data.columns
    entries = sorted((entry for split in listing.splits.values() for entry in split), key=lambda entry: entry.line)
    for entry in entries:
        name = _portable_path(entry.path)
        cells = [(columns.path, name), *[(columns.label, _portable_path(entry.label))] * data.per_pixel]
        if data.masks:
            ending = entry.label[len(without_ending(entry.label)) :]
            files[f"masks/{without_ending(name)}{ending}"] = path.parent / entry.label
            files[f"images/{name}"], cells = path.parent / entry.path, [(column, name) for column, _ in cells]
        else:
            files |= {new: path.parent / old for (_, new), old in zip(cells, (entry.path, entry.label), strict=False)}
        for column, cell in cells:
            assert isinstance(column, int | str)
            rows[entry.line][table.index(column, "columns")] = cell
    return [*([table.header] if table.header else []), *(rows[entry.line] for entry in entries)], files


def _portable_path(path: str) -> str:
    """A file's new path below the table's folder. A file from outside keeps its folders, which may name its group."""
    parts = os.path.normpath(path).split("/")
    own = [part for part in parts if part not in ("", "..")]
    return "/".join(own if own == parts else ["_elsewhere", str(parts.count("..")), *own])


def refuse_other_labels(path: Path, listing: Listing) -> None:
    """Refuses to take folders such as `part_1/` for classes, if the table at `path` labels their images otherwise."""
    folders = {os.path.normpath(f"{listing.folder}/{one.path}"): one.label for one in listing.splits.get("train", ())}
    lookup = Lookup(tree_for(path.parent, listing.data, lenient=True))
    try:
        table = find_table(path, next(read_sheets(path), []), lookup)
        found = (
            [lookup.candidates(cell)[:1] if cell else [] for cell in table.column(path_column(table, lookup))]
            if table.rows
            else []
        )
    except InputError:
        return
    own = [folders.get(os.path.normpath(f"{path.parent}/{file[0]}")) if file else None for file in found]

    def agrees(index: int) -> bool:
        pairs = {(one, folded(cell)) for one, cell in zip(own, table.column(index), strict=True) if one}
        return len(pairs) == len({one for one, _ in pairs}) == len({cell for _, cell in pairs})

    if 2 * sum(map(bool, own)) <= len(folders):
        return
    named = [index for index in range(table.width) if table.is_label(index)]
    agreeing = list(filter(agrees, named or range(table.width)))
    are_people = agreeing and all(table.words(index) & PEOPLE for index in agreeing)
    choice = f"set `data.path: {path}`, or if the folders are the classes, `data.layout: literal`"
    if are_people or (not agreeing and (named or are_numbered(folders.values()))):
        raise InputError(f"{path} gives the images other labels than their folders do; {choice}")
    # Whatever its header, a column may be the label if it has two values, or a few in a table of two columns.
    kinds = {index: len(set(table.column(index)) - {""}) for index in range(table.width)}
    most = max(2, len(table.rows) // 4 if table.width == 2 else 0)
    doubtful = [index for index in kinds if 1 < kinds[index] <= most and not table.words(index) & _FILE_FACTS]
    if doubtful and not agreeing:
        raise TableOrFoldersError(
            f"the labels may be the folders, or in `{table.name(doubtful[0])}` of {path}; {choice}"
        )


def _lookups(path: Path, data: DataSpec) -> tuple[Lookup, Lookup]:
    images, masks = (
        Lookup(
            tree_for(path.parent, data, lenient=True),
            locate(path.parent, folder or "."),
            is_mask=is_mask,
            is_literal=data.is_literal,
        )
        for folder, is_mask in ((data.images, False), (data.masks, True))
    )
    return images, masks


def _list(path: Path, data: DataSpec, progress: Progress) -> tuple[Listing, Table]:
    images, masks = _lookups(path, data)
    table, columns, unread = _sheet(path, data, images, masks)
    listing = Listing(path.parent, with_found(data, columns=columns), notes=unread, table=path)
    unlabelled, own_split = 0, None if columns.split else split_named(path.stem)
    for number, (line, split, entry) in enumerate(_rows(table, columns, data.kind.has_targets)):
        if number % 1000 == 0:  # following links is slow on a network's disk
            progress("loading", number, len(table.rows))
        where = f"{path}, line {line}"
        if split == "test" and not any(entry.values):
            unlabelled += 1
            continue
        for key, cell in (
            ("path", entry.path),
            ("label", None if entry.cells else entry.label),
            ("group", entry.group),
        ):
            if cell == "" or "\0" in (cell or ""):
                raise InputError(
                    f"{where}: `{getattr(columns, key)}` is empty or is not text; fill it in, or delete the row"
                )
        hint = own_split or split
        label = masks.find(entry.label, where, hint) if data.per_pixel else class_name(entry.label)
        listing.splits.setdefault(split, []).append(
            entry._replace(path=images.find(entry.path, where, hint, label), label=label, line=line)
        )
    for split, entries in listing.splits.items():
        for entry in entries:
            for lookup, file in [(images, entry.path), (masks, entry.label)][: 1 + data.per_pixel]:
                if lookup.is_false_match(file, own_split or split):
                    raise InputError(f"{path}, line {entry.line}: its file is missing, unless it is {shown(file)}")
    if unlabelled:
        listing.notes.append(f"{path}: {unlabelled:,} rows of the test split have no label, and are left out")
    if not data.is_literal:
        if not data.kind.has_targets:
            _check_rows(path, listing)
        if not columns.split and len({split_named(name) for name in _folder_names(listing)} - {None}) > 1:
            keep_inner_splits(listing, lambda entry: entry.path.split("/")[:-1])
        _note_unused(table, columns, listing, images)
    return listing, table


def _folder_names(listing: Listing) -> set[str]:
    folders = {(entry.path.rpartition("/")[0], entry.label) for entry in listing.splits.get("train", ())}
    return {name for folder, label in folders for name in folder.split("/") if name != label}


def _sheet(path: Path, data: DataSpec, images: Lookup, masks: Lookup) -> tuple[Table, Columns, list[str]]:
    """The first sheet that lists images, since a spreadsheet may begin with a cover."""
    errors, found = [], []
    for rows in read_sheets(path):
        try:
            table = find_table(path, rows, images, needs_labels=not data.masks)
            found.append((table, find_columns(table, data, images, masks)))
        except InputError as error:
            errors.append((len(rows), error))
    if not found:
        raise max(errors, key=lambda item: item[0])[1] if errors else InputError(f"{path} has no visible sheet")
    more = [f"{path}: {len(found)} sheets list images, and only the first is read"] if found[1:] else []
    return *found[0], more


def _rows(table: Table, columns: Columns, has_targets: bool) -> Iterator[tuple[int, str, Entry]]:
    """Each row's line, split and cells."""
    assert columns.path and columns.label

    def cells(column: int | str) -> list[str]:
        return table.column(table.index(column, "columns"))

    for line, row in table.rows:
        if any(row[table.width :]):
            raise InputError(
                f"{table.path}, line {line} has more cells than the header; put quotes around a cell with a separator"
            )
    chosen = columns.label if isinstance(columns.label, tuple) else (columns.label,)
    labels = list(zip(*map(cells, chosen), strict=True))
    if isinstance(columns.label, tuple) and not has_targets:
        labels = list(zip(_one_hot_labels(table, columns.label)))
    groups = cells(columns.group) if columns.group else [None] * len(labels)
    written, splits = ["train"] * len(labels), {"train": "train"}
    if columns.split:
        written, index = cells(columns.split), table.index(columns.split, "columns")
        splits = {cell: table.split(index, cell) or "" for cell in set(written)}
    for (line, _), split, path, label, group in zip(
        table.rows, written, cells(columns.path), labels, groups, strict=True
    ):
        if not splits[split]:
            raise InputError(f"{table.path}, line {line}: the split is `{split[:80]}`; write train, val or test")
        yield line, splits[split], Entry(path, "", group, cells=label) if has_targets else Entry(path, label[0], group)


def _one_hot_labels(table: Table, columns: tuple[int | str, ...]) -> list[str]:
    """For one-hot columns, one for each class: the name of the column that each row marks."""
    labels = [""] * len(table.rows)
    for column in columns:
        for row, cell in enumerate(table.column(table.index(column, "columns.label"))):
            if folded(cell) not in ("", "0", "false", "no"):
                if labels[row]:
                    line = table.rows[row].line
                    raise InputError(
                        f"{table.path}, line {line} marks two classes, and an image can have only one; {_TASK_HINT}"
                    )
                labels[row] = str(column)
    return labels


def _check_rows(path: Path, listing: Listing) -> None:
    entries = [entry for rows in listing.splits.values() for entry in rows]
    if not listing.data.per_pixel and all(is_image_name(entry.label) for entry in entries):
        raise MasksInTableError(f"{path}: the labels are image files, and so masks; set `data.task: segmentation`")
    labels, written = defaultdict(set), {entry.label for entry in entries}
    meant = {label: label if listing.data.per_pixel else folded(label) for label in written}
    for entry in entries:
        labels[entry.path].add(meant[entry.label])
    if conflicts := [shown(file) for file, own in labels.items() if len(own) > 1]:
        problem = f"{path}: {len(conflicts):,} files are listed twice or more, with different labels: {some(conflicts)}"
        if 10 * len(conflicts) > len(labels):  # a few conflicts may only be annotators who disagree
            raise InputError(f"{problem}. An image can have only one; keep one row for each, or {_TASK_HINT}")
        listing.notes.append(problem)
    elif repeats := len(entries) - len(labels):
        listing.notes.append(f"{path}: {repeats:,} rows repeat an earlier one, so those images count more than once")


def _note_unused(table: Table, columns: Columns, listing: Listing, images: Lookup) -> None:
    """Warns of images and tables that are not used, and of columns that look like groups."""
    entries = [entry for rows in listing.splits.values() for entry in rows]
    listed = {path for entry in entries for path in (entry.path, entry.label)}
    folders = dict.fromkeys(os.path.dirname(entry.path) or "." for entry in entries)
    if rest := [shown(path) for one in folders for path in images.tree.contents(one).images if path not in listed]:
        listing.notes.append(f"{table.path}: {len(rest):,} images beside the listed ones are in no row: {some(rest)}")
    others = [path for path in images.tree.contents(".").others if path.lower().endswith(TABLE_SUFFIXES)]
    if splits := [
        path for path in others if path != table.path.name and {"val", "valid", "validation"} & {*words(path)}
    ]:
        listing.notes.append(
            f"{some(list(map(name_of, splits)))} beside {table.path} is not read; join the two, with a column `split`"
        )
    if listing.data.split.group_by or columns.group or "val" in listing.splits:
        return
    for index in range(table.width):
        is_named = table.words(index) & GROUP_WORDS and table.name(index) != columns.label
        if is_named and 1 < len(set(table.column(index))) < len(table.rows):
            listing.notes.append(
                f"{table.path}: rows with the same `{table.name(index)}` may fall on both sides of the split; "
                f"to keep them together, set `data.split: {{group_by: {table.name(index)}}}`"
            )
