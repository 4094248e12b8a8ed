"""The samples in a CSV file, as a spreadsheet or a person may have saved it."""

import codecs
import csv
import io
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.files.listing import SPLITS, Entry, Listing, class_name
from fusefleet.trainer.data.files.roots import require_inside_roots
from fusefleet.trainer.data.source import Progress

_TITLE_ROWS = 20  # the header may come after this many others


def list_manifest(path: Path, per_pixel: bool, progress: Progress) -> Listing:
    listing, text = Listing(path.parent), _text(path)
    lines = text.count("\n") + 1
    for number, (line, row) in enumerate(_rows(path, text, per_pixel)):
        if number % 1000 == 0:  # following links is slow on a network's disk
            progress("loading", min(line, lines), lines)
        where = f"{path}, line {line}"
        if empty := [column for column, cell in row.items() if not cell or "\0" in cell]:
            raise InputError(f"{where}: `{empty[0]}` is empty or is not text; fill it in, or delete the row")
        if (split := SPLITS.get(row.get("split", "train").lower())) is None:
            raise InputError(f"{where}: the split is `{row['split'][:80]}`; write train, val or test")
        image = _file(row["path"], listing.folder, where)
        label = _file(row["label"], listing.folder, where) if per_pixel else class_name(row["label"])
        listing.splits.setdefault(split, []).append(Entry(image, label))
    if not listing.splits:
        raise InputError(f"{path} has no rows below its header")
    return listing


def _file(cell: str, folder: Path, where: str) -> str:
    path = os.fsdecode(cell.replace("\\", "/").removeprefix("./").encode())  # names are UTF-8, whatever the locale
    require_inside_roots(f"{folder}/{path}" if path[:1] != "/" else path, f"{where}: {path[:200]}")
    return path


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not UTF-8; save the file as `CSV UTF-8`") from None


def _rows(path: Path, text: str, per_pixel: bool) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with its line. The separator is the one that makes a header appear."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        rows = ([cell.lstrip("\ufeff").strip() for cell in row] for row in reader)
        try:
            for header in islice(rows, _TITLE_ROWS + 1):
                names = [cell.lower() for cell in header]
                if per_pixel and "mask" in names:
                    names = [{"mask": "label", "label": "-"}.get(name, name) for name in names]
                if "path" not in names or "label" not in names:
                    continue
                columns = {name: names.index(name) for name in ("path", "label", "split") if name in names}
                if twice := [name for name in columns if names.count(name) > 1]:
                    raise InputError(f"{path} has two columns called `{twice[0]}`; rename one")
                for row in filter(any, rows):
                    if any(row[len(names) :]):
                        raise InputError(
                            f"{path}, line {reader.line_num} has more cells than the header; "
                            f"put quotes around a cell that holds a {separator!r}"
                        )
                    if row != header:  # which comes again where two files were joined
                        yield reader.line_num, {name: "".join(row[at : at + 1]) for name, at in columns.items()}
                return
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num} is not CSV: {error}") from None
    raise InputError(f"{path} needs a header row with the columns `path` and `label`, and optionally `split`")
