"""What the commands that work on a model or its data share: tables, warnings and a line of progress."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fusefleet.configs.errors import InputError


def printable(text: str) -> str:
    """A file's or a class's name cannot then steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns hold text, and the others numbers."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(header))]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < left else padding + cell

    return "\n".join("  ".join(padded(*place) for place in enumerate(row)).rstrip() for row in cells)


@contextmanager
def progress_line() -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console

    with Console(stderr=True).status("loading") as status:
        yield lambda phase, done, total: status.update(f"{phase} {done:,}/{total:,}")


def find_checkpoint(path: Path) -> Path:
    """The file itself, or the best one in a folder that `fusefleet train` left."""
    found = path / "best.h5" if path.is_dir() else path
    if not found.is_file():
        raise InputError(f"{found}: no such file; give a checkpoint, or the folder that `fusefleet train` wrote")
    return found
