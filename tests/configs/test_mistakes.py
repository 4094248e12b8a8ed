"""A refusal names all of a spec's mistakes, and nothing that only follows from one of them."""

import json

import pytest

from fusefleet.cli.specs.overrides import load
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import parse_spec

MODEL, DATA = "model: {arch: resnet20}\n", "data: {builtin: synthetic}\n"
SHORTEST = MODEL + DATA


def mistakes(text):
    with pytest.raises(InputError) as caught:
        parse_spec(text)
    return caught.value.mistakes


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        (MODEL + "data: {}\ntrain: {steps: -5, batchsize: 64}", ["data", "train.steps", "train.batchsize"]),
        (SHORTEST + "sed: 1\nnam: a\nfleet: {ranks: 0}", ["fleet.ranks", "sed", "nam"]),
        (SHORTEST + "train: {epochs: 1, steps: 1, log_every: 0}", ["train.log_every", "train"]),
        (SHORTEST + "train: {epochs: 1, steps: 1, zzz: 0}", ["train", "train.zzz"]),
        (SHORTEST + "seed: x\ncheckpoint: {best_by: mean_iou}", ["seed", ""]),
        (MODEL + "data: {val_fraction: 2}", ["data.val_fraction", "data"]),
        (MODEL + "data: {pth: a}", ["data.pth"]),
        (MODEL + "dta: {path: a}", ["dta"]),
        (DATA + "model: {arch: resnet-18}", ["model.arch"]),
        (SHORTEST + "train: {batch_size: 0, accumulate: 200}", ["train.batch_size"]),
        (DATA + "model: {layers: [{name: a, op: linear, feature: 3}]}", ["model.layers[0].feature"]),
        (DATA + "model: {layers: [{name: p, op: max_pool, kernel: 0}]}", ["model.layers[0].kernel"]),
    ],
)
def test_all_are_named_and_each_once(text, paths):
    assert [mistake.path for mistake in mistakes(text)] == paths


@pytest.mark.parametrize(
    ("text", "cause", "lines"),
    [
        (SHORTEST + "train:\n\tepochs: 1\n\tlog_every: 2", "a tab", [4, 5]),
        (SHORTEST + "train:\r\n  epochs: 1\r\n \tlog_every: 2\r\n", "a tab", [5]),
        (SHORTEST + "train:\n\xa0\xa0epochs: 1", "no-break space (U+00A0)", [4]),
        (SHORTEST + "train:\n  epochs:\xa01", "no-break space", [4]),
        (SHORTEST + "train:\n  epochs: 1\xa0 # one", "no-break space", [4]),
        (SHORTEST + "train:\n  epochs: 1\xa0# one", "no-break space", [4]),
        (SHORTEST + "train: {epochs: 1,\u202flog_every: 2}", "narrow no-break space", [3]),
        (SHORTEST + "seed\u200b: 1", "zero width space", [3]),
        ("name:\xa0a\n" + SHORTEST, "no-break space", [1]),
        (SHORTEST + "seed: 1\nseed: 2\nseed: 3", "is repeated", [4, 5]),
        ('{\n\t"seed": 1\n\t"name": "a"\n}', "not valid YAML", [3]),
    ],
)
def test_the_cause_of_a_flawed_text_is_named_on_each_line(text, cause, lines):
    assert [(mistake.line, cause in mistake.message) for mistake in mistakes(text)] == [(line, True) for line in lines]


def test_odd_spaces_may_stand_in_names_and_comments():
    assert parse_spec(f"name: Essai\xa0:\xa0deux  # un\xa0:\n{SHORTEST}").name == "Essai\xa0:\xa0deux"


def test_the_list_has_an_end():
    layers = [{"name": f"l{n}", "op": "relu", "zzz": 1} for n in range(60)]
    with pytest.raises(InputError, match=r"\nand 10 more$"):
        parse_spec(json.dumps({"model": {"layers": layers}, "data": {"builtin": "synthetic"}}))


def test_the_command_line_adds_missing_files(tmp_path):
    (spec := tmp_path / "spec.yaml").write_text(MODEL + "data: {path: absent}\ntrain:\n  steps: -5\n\tbatchsize: 64\n")
    with pytest.raises(InputError) as caught:
        load(spec, None)
    assert str(caught.value).splitlines() == [
        f"{spec} has several mistakes:",
        "  line 5: this line is indented with a tab, which YAML does not allow; use spaces",
        "  train.steps: should be greater than or equal to 1, not -5",
        "  train.batchsize: unknown key; did you mean `batch_size`?",
        f"  data.path: {tmp_path}/absent does not exist",
    ]
