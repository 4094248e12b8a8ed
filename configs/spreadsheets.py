"""Users' text in a CSV file that a spreadsheet may open."""

import re


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts so as a formula, unless it is just a number."""
    return "'" + cell if cell.startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[+-][0-9.]+", cell) else cell
