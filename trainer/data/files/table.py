"""The cells of a table, as a spreadsheet or a person may have saved it."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fusefleet.configs.data_paths import TEXT_TABLE_SUFFIXES
from fusefleet.configs.errors import InputError
from fusefleet.system.text import decode_text

MAX_SHEET_BYTES = 1 << 30  # unpacked; a spreadsheet is read whole
_PROBED_ROWS = 200
_GAP = re.compile(r"\s{2,}|\t")


class Row(NamedTuple):
    line: int  # from 1
    cells: list[str]


def read_sheets(path: Path) -> Iterator[list[Row]]:
    """The rows that are not blank: of each visible sheet of a spreadsheet, or of the one table in a text file."""
    try:
        if path.suffix.lower() in TEXT_TABLE_SUFFIXES:
            yield _filled(_text_rows(path))
        else:
            yield from map(_filled, _spreadsheet_rows(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _filled(rows: Iterator[Row]) -> list[Row]:
    tidy = (Row(line, [cell.lstrip("\ufeff").strip() for cell in cells]) for line, cells in rows)
    return [row for row in tidy if any(row.cells)]


def _text_rows(path: Path) -> Iterator[Row]:
    from clevercsv import Detector  # slow to import

    content = path.read_bytes()
    try:
        text = decode_text(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not UTF-8; save the file as `CSV UTF-8`") from None
    sample = list(islice(filter(str.strip, io.StringIO(text[: 1 << 16], newline=None)), _PROBED_ROWS))
    dialect = Detector().detect("".join(sample), delimiters=list(",;\t| "))
    separator = dialect.delimiter.strip(" ") if dialect and dialect.delimiter else ""
    return _cut(path, text, separator or ("  " if _is_aligned(sample) else " "))


def _is_aligned(lines: list[str]) -> bool:
    """Whether the columns are separated by wide gaps, with single spaces inside cells."""
    rows = [cells for line in lines if len(cells := _GAP.split(line.strip())) > 1]
    return 2 * len(rows) > len(lines) and len(set(map(len, rows))) == 1 and " " in "".join(map("".join, rows))


def _cut(path: Path, text: str, separator: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline="")
    if separator == "  ":  # columns that are aligned, whose cells may hold single spaces
        yield from (Row(n, _GAP.split(line.strip())) for n, line in enumerate(lines, 1))
        return
    reader = csv.reader(
        map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    try:
        yield from (Row(reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num} is not CSV: {error}") from None


def _spreadsheet_rows(path: Path) -> Iterator[Iterator[Row]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_SHEET_BYTES:
                    raise InputError(f"{path} unpacks to over {MAX_SHEET_BYTES >> 30} GiB; save it as `CSV UTF-8`")
        with CalamineWorkbook.from_path(path) as book:
            for sheet in book.sheets_metadata:
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
                    rows = book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
                    yield (Row(line, list(map(_cell_text, cells))) for line, cells in enumerate(rows, 1))
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged or is not a spreadsheet: {error}") from None


def _cell_text(cell: object) -> str:
    """The cell as text, with 7.0 as `7`, since a spreadsheet stores every number as a float."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
