"""The manual agrees with the code."""

import re
import shlex

import pytest

from fusefleet.api.settings import load_config
from fusefleet.configs.document import parse_document
from fusefleet.configs.layers import build_graph
from fusefleet.configs.sections.model import PLANNED_ARCHS
from fusefleet.configs.spec import validate_spec
from fusefleet.configs.sweep import split_sweep, valid_trials
from tests.manual.pages import PAGES, ROOT, examples
from tests.manual.surface import commands
from tests.manual.tables import with_tables

LEAST = {"model": {"arch": "resnet20"}, "data": {"builtin": "synthetic"}}


def test_the_tables_are_those_of_the_code():
    assert [page.name for page in PAGES if with_tables(page.read_text()) != page.read_text()] == [], "run `make docs`"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)}) |" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], name


@pytest.mark.parametrize("example", [each for each in examples("yaml") if "scrape_configs" not in each.text], ids=str)
def test_each_yaml_example_is_a_valid_spec_or_config(example, tmp_path):
    if example.text.startswith("# config.yaml"):
        (tmp_path / "config.yaml").write_text(example.text)
        assert load_config(tmp_path / "config.yaml").model_fields_set
    else:
        document = LEAST | parse_document(example.text, if_empty={})
        spec = valid_trials(*split_sweep(document))[0] if "sweep" in document else validate_spec(document)
        has_layers = not (spec.model.file or spec.model.arch in PLANNED_ARCHS)
        assert not has_layers or build_graph(spec.model, (3, 31, 33), 5, per_pixel=spec.data.per_pixel).nodes


def test_every_command_line_has_only_flags_that_exist():
    known = {
        name: {flag for each in command.params for flag in each.opts + each.secondary_opts}
        for name, command in commands().items()
    }
    lines = [
        line for page in PAGES for line in re.findall(r"(?<![\w/-])fusefleet ([a-z]+ --?[^`\n|)\"]*)", page.read_text())
    ]
    lines += [
        line for each in examples("sh") for line in re.findall(r"(?m)(?:^|\(|&& )fusefleet ([^\n|)&]*)", each.text)
    ]
    assert len(lines) > 30
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        assert {word for word in words if word.startswith("-")} <= known[name], (name, words)
