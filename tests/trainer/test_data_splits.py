"""What is held out stays so as the data grows, and nothing is on both sides unseen."""

import shutil

import numpy as np
import pytest

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.holdout import by_content
from tests.trainer.photos import class_folders, noise, opened, save


def names(split):
    return set(split.names(np.arange(len(split))))


def test_no_image_changes_sides_as_files_are_added_renamed_or_resized(tmp_path):
    before = opened(class_folders(tmp_path, {"a": 50, "b": 50}), val_fraction=0.2)
    after = opened(class_folders(tmp_path, {"a": 70, "b": 51, "c": 20}), val_fraction=0.2, image_size=5, seed=7)
    assert names(before.val) < names(after.val) and names(before.train) < names(after.train)
    (tmp_path / "a").rename(tmp_path / "z")
    assert names(opened(tmp_path, val_fraction=0.2).val) == {name.replace("a/", "z/") for name in names(after.val)}


def test_rows_of_arrays_keep_their_sides_in_any_order(tmp_path):
    pixels, held = noise(0, (300, 4, 4)), []
    for rows in (np.arange(200), np.arange(300)[::-1]):
        np.savez(tmp_path / "d.npz", images=pixels[rows], labels=rows % 2)
        held.append(set(rows[opened(tmp_path / "d.npz", val_fraction=0.2, image_size=None).val.rows]))
    assert held[0] == {row for row in held[1] if row < 200}


@pytest.mark.parametrize("seed", range(20))
def test_the_share_is_right_and_every_class_is_on_the_sides_that_it_can_be(seed):
    labels = np.repeat([0, 1, 2, 4], [4000, 5, 2, 1])
    held = by_content(labels, np.arange(len(labels), dtype=np.uint64), None, 0.2, seed)
    assert 720 < held[labels == 0].sum() < 880 and held[labels == 1].any()
    assert set(labels[~held]) == {0, 1, 2, 4}


def test_copies_stay_on_one_side_in_any_format(tmp_path):
    for n in range(30):
        for name in (f"{n}.png", f"copy/{n}.png", f"{n}.bmp", f"{n}.tif"):
            save(tmp_path / "ab"[n % 2] / name, noise(n))
    data = opened(tmp_path, val_fraction=0.3)
    train, val = (
        {name.rpartition("/")[2].partition(".")[0] for name in names(split)} for split in (data.train, data.val)
    )
    assert val and not train & val


def test_files_that_the_users_own_splits_share_are_counted(tmp_path):
    class_folders(tmp_path / "train", {"a": 5, "b": 5})
    class_folders(tmp_path / "val", {"a": 6, "b": 2})
    shutil.copytree(tmp_path / "val" / "a", tmp_path / "test" / "a")
    first, second = opened(tmp_path).notes
    assert first.startswith("5 of the 6 test images are also training images")
    assert second.startswith("7 of the 8 validation images are also training images")


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("", {"split": {"group_by": "folder"}}),
        ("", {"split": {"group_by": {"pattern": r"^(p\d+)_"}}}),
        ("t.txt", {"split": {"group_by": "Patient"}}),
        ("t.txt", {"columns": {"group": "patient"}}),
    ],
)
def test_a_patient_is_on_one_side(tmp_path, path, keys):
    files = [(f"{label}/p{who}/p{who}_{n}.png", label, who) for label in "ab" for who in range(12) for n in range(2)]
    for number, (name, _, _) in enumerate(files):
        save(tmp_path / name, noise(number % 47))  # the first patient's image is also the last one's
    (tmp_path / "t.txt").write_text("path,label,patient\n" + "".join("{},{},{}\n".format(*row) for row in files))
    for seed in range(4):
        data = opened(tmp_path / path, val_fraction=0.3, **keys | {"split": keys.get("split", {}) | {"seed": seed}})
        train, val = ({name.split("/")[1] for name in names(split)} for split in (data.train, data.val))
        assert val and not train & val and ("p0" in val) == ("p11" in val)
    assert "set `data.split: {group_by: patient}`" in opened(tmp_path / "t.txt").notes[0]


@pytest.mark.parametrize(
    ("folders", "group_by", "message"),
    [
        (["a", "b"], "folder", "no group of .* can be held out"),
        (["a", "b"], "patient", "is a column, and this data has no table"),
        (["a", "b"], {"pattern": "^p"}, "the pattern does not match a/000.png"),
        (["train/a/ann", "train/b/bo", "val/a/ann"], "folder", "`train` and `val` splits both have the groups ann"),
    ],
)
def test_groups_that_cannot_be_kept_together_are_refused(tmp_path, folders, group_by, message):
    with pytest.raises(InputError, match=message):
        opened(class_folders(tmp_path, dict.fromkeys(folders, 3)), val_fraction=0.2, split={"group_by": group_by})


@pytest.mark.parametrize("group_by", [None, "folder"])
def test_each_sample_is_validated_in_one_fold(tmp_path, group_by):
    for n in range(24):
        save(tmp_path / "ab"[n % 2] / f"p{n % 12}" / f"{n}.png", noise(n))
    folds = [opened(tmp_path, split={"folds": 3, "fold": fold, "group_by": group_by}) for fold in range(3)]
    assert len(set().union(*(names(data.val) for data in folds))) == 24
    for data in folds:
        assert np.bincount(data.val.labels).tolist() == [4, 4] and len(data.train) == 16
        train, val = ({name.split("/")[1] for name in names(split)} for split in (data.train, data.val))
        assert not (group_by and train & val)
    with pytest.raises(InputError, match="must be below `folds`"):
        opened(tmp_path, split={"folds": 3, "fold": 3})
