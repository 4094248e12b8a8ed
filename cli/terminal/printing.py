"""Printing to a terminal, with control characters in users' text made harmless."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from fusefleet.system.text import printable


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs().split("\n")))


def complain(text: str, end: str = "\n") -> None:
    """Prints to standard error, which takes everything but a command's result."""
    with suppress(OSError):  # the terminal has been closed
        print(printable_lines(text), end=end, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    complain(f"warning: {printable(text)}")


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1, last: bool = False) -> str:
    """The first `left` columns hold text, as the `last` one may, and the others numbers."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(_width(row[column]) for row in cells) for column in range(len(header))]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - _width(cell))
        return cell + padding if column < left or (last and column == len(header) - 1) else padding + cell

    return "\n".join("  ".join(padded(*place) for place in enumerate(row)).rstrip() for row in cells)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, timedelta.max.days * 86_400))))


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"
