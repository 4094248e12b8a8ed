"""The README and the pages under docs/, and the examples in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))


@dataclass(frozen=True)
class Example:
    page: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page}: {self.text.splitlines()[0]}"


def examples(*languages):
    found = ((page.stem, *block) for page in PAGES for block in re.findall(r"(?s)```(\w+)\n(.*?)```", page.read_text()))
    return [Example(*each) for each in found if each[1] in languages]
