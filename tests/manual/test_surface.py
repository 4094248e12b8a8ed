"""A program that was written against a release keeps working in every later one."""

import re
from pathlib import Path

import pytest

from tests.manual.pages import PAGES
from tests.manual.surface import surface

PROMISED = Path(__file__).with_name("surface.txt").read_text().splitlines()
NAME = r"--[\w-]+|\w+"
NOT_A_NAME = r"^\w+|fusefleet\.\w+(\.Client\.)?|\d: |\[any]|(?<=])\.name\b| ?=.*|.*(?=]\.name)"


@pytest.fixture(scope="module")
def present():
    return surface()


def test_nothing_that_was_promised_is_gone(present):
    assert [line for line in PROMISED if line not in present] == []


def test_nothing_is_public_by_accident(present):
    assert [line for line in present if line not in PROMISED] == [], "make these private, or add them to surface.txt"


def code_by_section():
    """For each section of the manual, the names in its heading, its code and its generated tables' marks."""
    for page in PAGES:
        for section in re.split(r"\n(?=##+ )", page.read_text()):
            code = re.findall(r"(?s)```.*?```|`[^`]+`|<!--.*?-->", section)
            yield set(re.findall(NAME, " ".join([page.stem, section.partition("\n")[0].lower(), *code])))


def undocumented(lines):
    """Those whose name is in no section's code together with the name of what it belongs to."""
    sections = list(code_by_section())
    names = {line: re.findall(NAME, re.sub(NOT_A_NAME, "", line))[-2:] for line in lines}
    return [line for line in lines if not any(section.issuperset(names[line]) for section in sections)]


def test_the_manual_names_all_of_it():
    # The OpenAPI document describes routes and replies, and `--help` the short flags and the arguments.
    elsewhere = r"route|reply|command \S+ (-\w$|[A-Z[])|python fusefleet.client.(Job|Dataset|Checkpoint)[.:]"
    assert undocumented([line for line in PROMISED if not re.match(elsewhere, line)]) == []


def test_a_name_that_the_manual_has_only_in_prose_or_for_something_else_is_undocumented():
    made_up = ["spec comms.epoch", "spec guard.batch_size", "command doctor --out", "event blowup.model"]
    made_up += ["python fusefleet.client.Client.wait(padding=0)"]
    assert undocumented(made_up) == made_up
