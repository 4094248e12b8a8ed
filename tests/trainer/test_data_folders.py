"""Class folders, manifests, and folders of images and masks."""

import os
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from fusefleet.configs.errors import InputError
from tests.trainer.photos import class_folders, loaded, noise, opened, pixels_of, save


def samples(data, split):
    return list(zip(split.names(np.arange(len(split))), (data.classes[label] for label in split.labels), strict=True))


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("Train", "valid"), ("training", "Validation")])
def test_class_numbers_are_those_of_the_training_split(tmp_path, train, val):
    class_folders(tmp_path / train, {"cat": 1, "ant": 2, "bee": 1})
    class_folders(tmp_path / val, {"cat": 1, "bee": 1})
    save(tmp_path / "test" / "unlabelled.png", noise(0))
    data = opened(tmp_path, val_fraction=0.5)
    assert (data.classes, data.train.labels.tolist()) == (("ant", "bee", "cat"), [0, 0, 1, 2])
    assert samples(data, data.val) == [(f"{val}/bee/000.png", "bee"), (f"{val}/cat/000.png", "cat")]


def test_litter_is_neither_a_class_nor_an_image(tmp_path):
    clean = opened(class_folders(tmp_path, {"a": 2, "b": 2}))
    for name in (".ipynb_checkpoints/x.png", "__MACOSX/a/x.png", "a/._000.png", "a/.ipynb_checkpoints/x.png"):
        save(tmp_path / name, noise(0))
    for name in (".DS_Store", "a/.DS_Store", "b/Thumbs.db"):
        (tmp_path / name).write_bytes(b"\0")
    data = opened(tmp_path)
    assert (samples(data, data.train), data.notes) == (samples(clean, clean.train), ())


def test_odd_but_plain_layouts_are_understood(tmp_path):
    top = class_folders(tmp_path / "unpacked", {"train": 1, "car/red": 1, "e\u0301": 1, os.fsdecode(b"\xff"): 1})
    (top / "car" / "up").symlink_to(top / "car")
    (top / "car" / "phone.heic").touch()
    (top / "empty").mkdir()
    data = opened(tmp_path)
    assert (data.classes, len(data.train)) == (("\\xff", "car", "train", "é"), 4)
    assert "empty holds no images" in data.notes[0] and "phone.heic" in data.notes[1]


@pytest.mark.parametrize("augment", [[], ["random_resized_crop"]])
def test_the_validation_split_has_every_class_is_seeded_and_is_never_augmented(tmp_path, augment):
    class_folders(tmp_path, {"a": 20, "b": 10}, shape=(20, 30, 3))
    data, again, other = (
        opened(tmp_path, val_fraction=0.2, seed=seed, split={"seed": split}, augment=augment)
        for seed, split in ((0, 0), (1, 0), (0, 1))
    )
    assert set(data.val.labels) == {0, 1}
    assert samples(data, data.val) == samples(again, again.val) != samples(other, other.val)
    assert len({*samples(data, data.val), *samples(data, data.train)}) == 30 == len(data.val) + len(data.train)
    with Image.open(tmp_path / samples(data, data.val)[3][0]) as image:
        np.testing.assert_array_equal(
            pixels_of(data, data.val)[3].round(), image.resize((8, 8), Image.Resampling.BILINEAR)
        )


@pytest.mark.parametrize(
    ("counts", "data", "message"),
    [
        ({}, {}, "has no class folders"),
        ({".": 2}, {}, "put each class's images in a folder of its own"),
        ({"a": 2}, {}, "needs from 2 to 100,000 classes to train on, not 1: a"),
        ({"a": 1, "b": 1}, {"classes": 3}, "has 2, not 3 (a, b)"),
        ({"train/a": 1, "train/b": 1, "val/c": 1}, {}, "val/c/000.png is of the class `c`"),
        ({"train/a": 1, "val/a": 1, "valid/a": 1}, {}, "has both val/ and valid/"),
        ({"a": 1, "b": 1}, {"image_size": 9000}, "stay within 8192×8192"),
        ({"val/a": 1, "val/b": 1}, {}, "has no training split"),
        ({"images": 1, "masks": 1}, {}, "set `data.task: segmentation`"),
        ({"a": 1, "b": 1}, {"task": "segmentation"}, "needs the folders images/ and masks/"),
        ({"images": 2, "masks": 1}, {"task": "segmentation"}, "has no mask for images/001.png"),
        ({"images": 9, "masks": 9}, {"task": "segmentation"}, "look like photographs"),
    ],
)
def test_a_wrong_layout_is_named_by_the_quick_look(tmp_path, counts, data, message):
    with pytest.raises(InputError, match=re.escape(message)):
        opened(class_folders(tmp_path, counts), quick=True, **data)


CLEAN = (
    "path,label,split\np/000.png,007,train\np/001.png,NA,train\np/002.png,né,train\np/003.png,NA,val\np/9.png,x,test\n"
)
SAVED_AS = {
    "clean": CLEAN.encode(),
    "bom-crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "unicode-text": CLEAN.replace(",", "\t").encode("utf-16"),
    "backslashes": CLEAN.replace("p/", ".\\p\\").encode(),
    "title-and-blanks": ("Labels, by Ann\n\n" + CLEAN.replace("\n", "\n,,\n\n")).encode(),
    "spaces-and-case": CLEAN.replace(",", " , ").replace("path", "Path").replace("val", "Validation").encode(),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN).encode(),
    "other-columns": re.sub(r"(?m)^(.+),(.+),(.+)$", r"note,\3,\2,\1,", CLEAN).encode(),
    "joined": CLEAN.replace("p/002", "\ufeffpath,label,split\np/002").encode("utf-8-sig"),
    "decomposed": CLEAN.replace("é", "e\u0301").encode(),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, content):
    (class_folders(tmp_path, {"p": 4}) / "Labels.CSV").write_bytes(content)
    data = opened(tmp_path / "Labels.CSV")
    assert samples(data, data.train) == [("p/000.png", "007"), ("p/001.png", "NA"), ("p/002.png", "né")]
    assert samples(data, data.val) == [("p/003.png", "NA")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "needs a header row"),
        (b"file,class\na,b\n", "no column names images that are in"),
        (b"path,label\n", "has no rows"),
        (b"path,label,Label\n", "two columns called `label`"),
        (b"path,label\n\np/000.png\n", "line 3: `label` is empty"),
        (b"path,label\np/000.png,salt, pepper\n", "line 2 has more cells than the header"),
        (CLEAN.replace("val", "other").encode(), "line 5: the split is `other`"),
        (CLEAN.encode("cp1252"), "line 4 is not UTF-8"),
        (CLEAN.replace("003", "004").encode(), "p/004.png: no such file"),
    ],
)
def test_a_wrong_manifest_is_named_by_the_quick_look(tmp_path, content, message):
    (class_folders(tmp_path, {"p": 4}) / "m.csv").write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        opened(tmp_path / "m.csv", quick=True)


def test_a_pasted_no_break_space_makes_no_new_class(tmp_path):
    rows = "path,label\np/000.png,red ant\np/001.png,red\xa0ant\np/002.png,bee\n"
    (class_folders(tmp_path, {"p": 3}) / "m.csv").write_bytes(rows.encode())
    assert opened(tmp_path / "m.csv").classes == ("bee", "red ant")


def test_a_row_of_totals_makes_no_class(tmp_path):
    rows = [f"p/{number % 4:03}.png,{number % 2}" for number in range(100)]
    (class_folders(tmp_path, {"p": 4}) / "m.csv").write_text("\n".join(["path,label", *rows, "Total,100"]))
    with pytest.raises(InputError, match="no image of the class `100` can be read"):
        opened(tmp_path / "m.csv")


def masked_folder(folder, labels):
    for number, label in enumerate(labels):
        save(folder / "images" / f"{number}.png", noise(number))
        save(folder / "masks" / f"{number}.png", np.uint8(label) * np.eye(8, dtype=np.uint8))
    return folder


def test_a_class_that_only_a_held_out_mask_has_still_counts(tmp_path):
    masked_folder(tmp_path, [1, 2])
    found = [opened(tmp_path, task="segmentation", val_fraction=0.5, split={"seed": seed}) for seed in range(8)]
    assert {data.val.rows[0] for data in found} == {0, 1}
    assert {len(data.classes) for data in found} == {3}


def test_under_a_coordinator_no_file_lies_outside_the_roots(tmp_path, monkeypatch):
    root, outside = class_folders(tmp_path / "root", {"a": 1, "b": 1}), class_folders(tmp_path / "root2", {"c": 1})
    (root / "c").symlink_to(outside / "c")
    assert len(opened(root).classes) == 3
    monkeypatch.setenv("FUSEFLEET_DATA_ROOTS", str(root))
    with pytest.raises(InputError, match="leads outside"):
        opened(root)
    for path in (
        "c/000.png",
        "../root2/c/000.png",
        f"{outside}/c/000.png",
        f"{outside}/none.png",
        "..\\root2\\c\\000.png",
    ):
        (root / "m.csv").write_text(f"path,label\na/000.png,a\n{path},c\n")
        with pytest.raises(InputError, match=r"line 3: .* leads outside the coordinator's data roots"):
            opened(root / "m.csv")
    monkeypatch.setenv("FUSEFLEET_DATA_ROOTS", f"{root}{os.pathsep}{outside}")
    assert len(opened(root).classes) == 3


def with_masks(folder, masks):
    for number, mask in enumerate(masks):
        save(folder / "images" / f"{number}.jpg", noise(number, (*np.shape(mask)[:2], 3)))
        save(folder / "masks" / f"{number}.png", mask)
    return folder


def test_a_palettes_indices_are_the_labels_and_resizing_takes_the_nearest(tmp_path):
    labels = np.array([0, 3, 6, 255], np.uint8)[noise(0, (24, 16), top=4)]
    palette = Image.fromarray(labels)
    palette.putpalette(noise(1, 768).tobytes())
    with_masks(tmp_path / "train", [palette, labels, labels.astype(np.uint16), np.dstack([labels] * 3)])
    with_masks(tmp_path / "val", [Image.fromarray(labels == 3)])
    data = opened(tmp_path, task="segmentation")
    expected = np.asarray(Image.fromarray(labels).resize((8, 8), Image.Resampling.NEAREST)).astype(np.int8)
    assert (len(data.classes), data.preprocessing.resize) == (7, "whole")
    np.testing.assert_array_equal(loaded(data)[1], [expected] * 4)
    np.testing.assert_array_equal(loaded(data, data.val)[1], [expected == 3])


def test_a_manifest_can_name_masks(tmp_path):
    with_masks(tmp_path, masks := [noise(seed, (8, 8), top=3) for seed in range(2)])
    (tmp_path / "m.csv").write_text("path,mask\nimages/1.jpg,masks/1.png\nimages/0.jpg,masks/0.png\n")
    data = opened(tmp_path / "m.csv", task="segmentation")
    np.testing.assert_array_equal(loaded(data)[1], masks[::-1])
    assert data.preprocessing.resize == "none"


def test_a_wrong_mask_file_is_named(tmp_path):
    with_masks(tmp_path, [noise(0, (8, 8), top=2), noise(1, (8, 8), top=5)])
    with pytest.raises(InputError, match=r"masks/1\.png has the label 3, but classes run from 0 to 2"):
        opened(tmp_path, task="segmentation", classes=3)
    save(tmp_path / "masks" / "1.png", noise(0, (8, 9), top=2))
    with pytest.raises(InputError, match=r"masks/1\.png: it is 9 by 8 pixels, but its image is 8 by 8"):
        opened(tmp_path, task="segmentation")


def test_the_fingerprint_follows_the_files_and_not_their_place(tmp_path):
    before = opened(class_folders(tmp_path / "here", {"a": 2, "b": 2})).fingerprint
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert opened(moved).fingerprint == before
    save(moved / "b" / "001.png", noise(9))
    assert opened(moved).fingerprint != before
