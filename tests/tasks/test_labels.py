"""Labels and amounts, as people write them in tables and arrays."""

import numpy as np
import pytest

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.starting import find_data
from tests.trainer.photos import noise, opened, save

NAN = np.nan


def table(folder, header, *rows, separator=";"):
    for number in range(len(rows)):
        save(folder / f"{number}.png", noise(number))
    lines = [f"file{separator}{header}", *(f"{number}.png{separator}{row}" for number, row in enumerate(rows))]
    (folder / "t.csv").write_text("\n".join(lines), encoding="utf-8")
    return folder / "t.csv"


def arrays(folder, labels):
    np.savez(folder / "d.npz", images=noise(0, (len(labels), 8, 8)), labels=labels)
    return folder / "d.npz"


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("cat;dog", ["1;0", "1;1", "0;0", "0;1"]),
        ("cat;dog", ["TRUE;no", "1.0;Yes", "0,0;false", "0;x"]),
        ("labels", ["cat", "cat|dog", "", "dog"]),
        ("tags", ["cat", "dog, Cat", "none", "dog"]),
        ("labels", ["['cat']", "['cat', 'dog']", "[]", "['dog']"]),
        ("tags", ["cat", "cat dog", "", "dog"]),
    ],
)
def test_every_way_to_write_several_labels_gives_the_same(tmp_path, header, rows):
    data = opened(table(tmp_path, header, *rows), task="multilabel")
    assert [name.lower() for name in data.classes] == ["cat", "dog"]
    assert data.train.labels.tolist() == [[1, 0], [1, 1], [0, 0], [0, 1]]


def test_a_row_for_each_label_is_one_sample(tmp_path):
    path = table(tmp_path, "label", "red ant", "bee")
    path.write_text(path.read_text() + "\n0.png;bee")
    data = opened(path, task="multilabel")
    assert (data.classes, data.train.labels.tolist()) == (("bee", "red ant"), [[1, 1], [1, 0]])


def test_what_is_not_known_is_missing(tmp_path):
    flags = opened(table(tmp_path, "cat;dog", "1;", "n/a;0", "0;1"), task="multilabel")
    np.testing.assert_equal(flags.train.labels, [[1, NAN], [NAN, 0], [0, 1]])
    lists = opened(table(tmp_path, "labels", "a|b", "n/a", "a"), task="multilabel")
    np.testing.assert_equal(lists.train.labels, [[1, 1], [NAN, NAN], [1, 0]])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["3,5", "n/a", "", "−2", "1.234,5"], [3.5, NAN, NAN, -2, 1234.5]),
        (["1,234.5", "2,000", "1e3", "#N/A"], [1234.5, 2000, 1000, NAN]),
        (["1000000.25", "1 000 001", "0.125"], [1000000.25, 1000001, 0.125]),
        (["0,125", "3,500"], [0.125, 3.5]),
    ],
)
def test_amounts(tmp_path, cells, values):
    data = opened(table(tmp_path, "mass", *cells), task="regression")
    assert data.classes == ("mass",)
    np.testing.assert_equal(data.train.labels.ravel(), values)


@pytest.mark.parametrize(
    ("task", "header", "rows", "message"),
    [
        ("multilabel", "cat;dog", ["1;0", "0;1", "1;1", "0;-1"], "line 5: `dog` is `-1`, but should be 0 or 1"),
        ("regression", "age", ["7", "12", "30", "old"], "line 5: `age` is `old`, but should be a number"),
        ("regression", "age", ["7", "inf"], "line 3: `age` is `inf`"),
        ("regression", "age", ["1,234", "2,500"], "before decimals or between thousands"),
        ("regression", "age", ["n/a", "NaN"], "every training label is missing"),
        (None, "defect", ["0.33", "0.66", "0.33"], "Are they classes, or values to predict"),
        (None, "cat;dog", ["1;0", "1;1", "0;1"], "data.task: multilabel"),
    ],
)
def test_a_label_that_does_not_fit(tmp_path, task, header, rows, message):
    with pytest.raises(InputError, match=message):
        opened(table(tmp_path, header, *rows), task=task)


def test_fractions_are_classes_once_the_task_says_so(tmp_path):
    assert opened(table(tmp_path, "defect", "0.33", "0.66"), task="classification").classes == ("0.33", "0.66")


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("multilabel", [[0, 1], [2, 0]], "sample 1 has 2 in column 0, but should have 0 or 1"),
        ("regression", [1.5, np.inf], "sample 1 has inf in column 0"),
        ("regression", ["a", "b"], r"needs numbers of the shape \(2,\)"),
        (None, [0.33, 0.66], "0.33 for sample 0. Are they classes, or values"),
    ],
)
def test_an_array_that_does_not_fit(tmp_path, task, labels, message):
    with pytest.raises(InputError, match=message):
        opened(arrays(tmp_path, np.array(labels)), task=task)


def test_the_task_is_found(tmp_path):
    def of_table(header, *rows):
        return find_data(table(tmp_path, header, *rows))[1]

    assert of_table("cat;dog", "1;0", "1;1", "0;0") == of_table("labels", "a|b", "a", "b|c") == "multilabel"
    assert of_table("age", *range(20, 60)) == of_table("x;y", *(f"{n}.5;0.{n}1" for n in range(20))) == "regression"
    for header, rows in {"class": range(20, 60), "a;b": ["1;0", "0;1"], "label": ["tench, fish", "hen, bird"]}.items():
        assert of_table(header, *rows) == "classification"
    labels = {"multilabel": [[1, 1], [0, 1]], "regression": np.arange(20) / 7, "classification": np.eye(3)}
    assert [find_data(arrays(tmp_path, own))[1] for own in labels.values()] == list(labels)


def test_rare_labels_are_on_both_sides_of_the_split(tmp_path):
    labels = np.column_stack([np.ones(100), np.arange(100) < 10])
    data = opened(arrays(tmp_path, labels), task="multilabel", val_fraction=0.1)
    assert data.val.labels[:, 1].any() and data.train.labels[:, 1].any()


@pytest.mark.parametrize(
    ("data", "train", "message"),
    [
        ({}, {"loss": "dice"}, "needs `data.task: segmentation`"),
        ({"task": "regression"}, {"loss": "bce"}, "choose from mse, l1, huber"),
        ({"task": "regression"}, {"label_smoothing": 0.1}, "not with mse"),
        ({}, {"time_budget": "soon"}, "such as 90s, 15m"),
        ({}, {"time_budget": "1m", "epochs": 2}, "takes the place of"),
    ],
)
def test_keys_that_do_not_suit_each_other(data, train, message):
    with pytest.raises(InputError, match=message):
        validate_spec({"model": {"arch": "resnet20"}, "data": {"path": ".", **data}, "train": train})
