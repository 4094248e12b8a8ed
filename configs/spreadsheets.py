"""Users' text in a CSV file that a spreadsheet may open."""

import re


def as_text(cell: str) -> str:
    """Puts `'` before a cell that a spreadsheet would run as a formula. Plain numbers are left alone."""
    return "'" + cell if cell.startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[+-][0-9.]+", cell) else cell
