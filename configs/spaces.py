"""White space that looks like spaces and that YAML does not take for them, as text pasted from a page often has."""

import re
import unicodedata

from fusefleet.configs.errors import Mistake

_ODD = "[\u00a0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
# Where YAML needs a real space, or drops one. Anywhere else, such as inside a name, an odd space is just a character.
_MISPLACED = re.compile(rf"^ *+\t|(?:^|(?<=[-:,\[{{])) *+{_ODD}|{_ODD}(?= *+(?:[#:,\]}}]|$))")
_COMMENT = re.compile(r"(?:^| )#.*")


def has_odd_space(text: str) -> bool:
    return re.search(_ODD, text) is not None


def mend_spaces(text: str) -> tuple[str, list[Mistake]]:
    """The text with misplaced tabs and odd spaces replaced, and a mistake for each line that had to change."""
    lines, mistakes = text.split("\n"), []
    for place, line in enumerate(lines):
        code = _COMMENT.sub("", line.rstrip("\r"))
        if found := _MISPLACED.search(code):
            mistakes.append(Mistake(line=place + 1, message=_complaint(found[0][-1])))
            lines[place] = re.sub(_ODD, " ", re.sub("[\u200b\u2060\ufeff]", "", code)).expandtabs(2)
    return "\n".join(lines), mistakes


def _complaint(character: str) -> str:
    if character == "\t":
        return "this line is indented with a tab, which YAML does not allow; use spaces"
    name = unicodedata.name(character).lower()
    return f"this line has an invisible {name} (U+{ord(character):04X}); delete it, or type a plain space in its place"
