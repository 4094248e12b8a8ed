"""Writes the manual's tables of spec keys and of flags from the code: `make docs`.

Each follows a line such as `<!-- keys: guard checkpoint -->` or `<!-- flags: serve -->`.
"""

import json
import re

from pydantic import BaseModel

from fusefleet.configs.descriptions import DESCRIPTIONS
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.sweep import SweepSpec
from tests.manual.pages import PAGES
from tests.manual.surface import commands


def with_tables(page):
    def table(found):
        kind, names = found[1], found[2].split()
        rows = [(kind[:-1], "default", "meaning"), *(_keys(names) if kind == "keys" else _flags(*names))]
        heading, *lines = (f"| {' | '.join(row)} |\n".replace("|  |", "| |") for row in rows)
        return f"<!-- {kind}: {found[2]} -->\n{heading}|---|---|---|\n{''.join(lines)}"

    return re.sub(r"<!-- (keys|flags): (.*?) -->\n(?:\|.*\n)*", table, page)


def _keys(names):
    for name in names:
        section = SweepSpec if name == "sweep" else JobSpec.model_fields[name].annotation
        yield from _section(section, f"{name}." if len(names) > 1 else "")


def _section(section, prefix):
    for key, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _section(field.annotation, f"{prefix}{key}.")
        else:
            yield f"`{prefix}{key}`", _default(field.default), DESCRIPTIONS[section][key]


def _flags(name):
    for each in commands()[name].params:
        if each.param_type_name == "option" and not each.hidden:
            value = "" if each.is_flag else f" {each.metavar or each.name.rpartition('_')[2].upper()}"
            shown = each.show_default if isinstance(each.show_default, str) else _default(each.default or None)
            yield f"`{each.opts[0]}{value}`", shown, each.help


def _default(value):
    if isinstance(value, bool | str):
        return f"`{json.dumps(value).strip(chr(34))}`"
    return f"{value:g}" if isinstance(value, int | float) else ""


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text()))
