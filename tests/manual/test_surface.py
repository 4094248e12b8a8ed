"""A program that was written against a release keeps working in every later one."""

import re
from pathlib import Path

import pytest

from tests.manual.pages import PAGES
from tests.manual.surface import surface

PROMISED = Path(__file__).with_name("surface.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def present():
    return surface()


def test_nothing_that_was_promised_is_gone(present):
    assert [line for line in PROMISED if line not in present] == []


def test_nothing_is_public_by_accident(present):
    assert [line for line in present if line not in PROMISED] == [], "make these private, or add them to surface.txt"


def test_the_manual_names_all_of_it():
    words = set(re.findall(r"--[\w-]+|\w+", " ".join(page.read_text() for page in PAGES)))
    # The OpenAPI document describes routes and replies, and `--help` the short flags and the arguments.
    lines = [line for line in PROMISED if not re.match(r"route|reply|command \S+ (-\w$|[A-Z[])|.*Job: \w+$", line)]
    assert [line for line in lines if re.findall(r"--[\w-]+|\w+", re.split(" ?=", line)[0])[-1] not in words] == []
