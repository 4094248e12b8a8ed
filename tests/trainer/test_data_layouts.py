"""The layouts and tables that people have give the samples that they mean, and nothing is left out in silence."""

import re
import zipfile

import numpy as np
import pytest

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import load_spec
from fusefleet.trainer.data import open_dataset
from fusefleet.trainer.data.starting import find_data
from tests.trainer.photos import loaded, noise, opened, save

NUMBERS = {"train": range(1, 13), "val": range(13, 17), "test": range(17, 20)}
CLASSES = ("ant", "bee")


def mask_of(n):
    mask = np.zeros((24, 24), np.uint8)
    mask[2:12, : n + 2] = 1
    return mask


def write(folder, images, masks=None, **names):
    """Each pattern takes `n`, `label` and `split`, which `names` may rename. With no `split` in it, only `train` is."""
    for split, numbers in NUMBERS.items() if "{split}" in images else [("train", NUMBERS["train"])]:
        for n in numbers:
            keys = {"n": n, "label": CLASSES[n % 2], "split": names.get(split, split), "half": n // 7}
            save(folder / images.format(**keys), noise(n, (24, 24, 3)))
            if masks:
                save(folder / masks.format(**keys), mask_of(n))
    return folder


def numbers_in(split):
    return [int(re.findall(r"\d+", name.rpartition("/")[2])[0]) for name in split.names(np.arange(len(split)))]


def assert_samples(data, has_splits):
    for name, split in {"train": data.train, "val": data.val}.items() if has_splits else [("train", data.train)]:
        numbers = numbers_in(split)
        assert sorted(numbers) == list(NUMBERS[name])
        if split.masks:
            np.testing.assert_array_equal(loaded(data, split)[1], [mask_of(n) for n in numbers])
        else:
            assert [data.classes[label] for label in split.labels] == [CLASSES[n % 2] for n in numbers]


@pytest.mark.parametrize(
    ("images", "masks", "names"),
    [
        ("image/{n}.png", "label/{n}.png", {}),
        ("JPEGImages/{n}.jpg", "annotations/{n}.png", {}),
        ("images/{n}.png", "annotations/trimaps/{n}.png", {}),
        ("Original/{n}.tif", "Ground Truth/{n}.gif", {}),
        ("images/{n}.png", "masks/{n}_mask.png", {}),
        ("images/img_{n}.png", "masks/mask_{n}.png", {}),
        ("images/{n}_training.png", "1st_manual/{n}_manual1.png", {}),
        ("{n:03}.bmp", "{n:03}.png", {}),
        ("{n:03}.png", "{n:03}.bmp", {}),
        ("{n}.png", "{n}_mask.png", {}),
        ("{n}_sat.jpg", "{n}_mask.png", {}),
        ("{n}.png", "masks/{n}.png", {}),
        ("patient_{half}/{n}.png", "patient_{half}/{n}_mask.png", {}),
        ("site{half}/images/{n}.png", "site{half}/masks/{n}.png", {}),
        ("a/b/images/{half}/{n}.png", "a/b/masks/{half}/{n}.png", {}),
        ("images/{split}/{n}.png", "masks/{split}/{n}.png", {}),
        ("{split}/img/{n}.png", "{split}/gt/{n}.png", {}),
        ("{split}_images/{n}.png", "{split}_masks/{n}.png", {}),
        ("{split}/{n}.png", "{split}annot/{n}.png", {}),
        ("{split}/{n}.png", "{split}/{n}_mask.png", {}),
        ("leftImg/{split}/c{half}/{n}_leftImg.png", "gtFine/{split}/c{half}/{n}_gtFine.png", {}),
        ("images/{split}/{n}.png", "annotations/{split}/{n}.png", {"train": "training", "val": "validation"}),
    ],
)
def test_images_and_masks_are_paired_and_their_splits_kept(tmp_path, images, masks, names):
    write(tmp_path, images, masks, **names)
    assert find_data(tmp_path) == (tmp_path, "segmentation")
    data = opened(tmp_path, task="segmentation", image_size=24)
    assert_samples(data, "{split}" in images)
    assert data.notes == ()
    assert_samples(opened(**data.spec.model_dump(exclude_none=True)), "{split}" in images)
    if not images.startswith("patient"):  # whose folders may be classes
        with pytest.raises(InputError, match=r"set `data\.task: segmentation`"):
            opened(tmp_path)


@pytest.mark.parametrize(
    ("images", "names"),
    [
        ("{split}/{label}/{n}.png", {"train": "training_set", "val": "Validation Data", "test": "test_set"}),
        ("{split}/{split}/{label}/{n}.png", {"train": "seg_train", "val": "seg_val", "test": "seg_test"}),
        ("a/b/{split}/{label}/{n}.png", {"train": "bugs-train2017", "val": "bugs-val2017", "test": "bugs-test2017"}),
        ("images/{split}/{label}/{n}.png", {}),
        ("{label}/{split}/{n}.png", {}),
        ("images/{label}/{n}.ppm", {}),
    ],
)
def test_splits_are_never_classes(tmp_path, images, names):
    (write(tmp_path, images, **names) / "annotations").mkdir()
    assert find_data(tmp_path) == (tmp_path, "classification")
    data = opened(tmp_path)
    assert_samples(data, "{split}" in images)
    assert_samples(opened(**data.spec.model_dump(exclude_none=True)), "{split}" in images)


@pytest.mark.parametrize(
    "classes",
    [("mask", "no_mask"), ("face", "mask"), ("train_station", "test_tube"), ("train", "car"), ("tr", "ts"), ("A", "a")],
)
def test_classes_are_never_splits_or_masks(tmp_path, classes):
    for number, name in enumerate(classes):
        for n in range(4):
            save(tmp_path / name / f"{n}.png", noise([number, n]))
    assert find_data(tmp_path)[1] == "classification" and opened(tmp_path).classes == tuple(sorted(classes))


@pytest.mark.parametrize(
    ("extra", "note"),
    [
        ("extra/ant/{n}.png", "12 in extra/ant/"),
        ("copy/train/{label}/{n}.png", "6 in copy/train/ant/"),
        ("train/train/{label}/{n}.png", "train/train repeats the folders beside it"),
        ("train/{label}/{n}_mask.png", "since they are masks"),
    ],
)
def test_whatever_is_left_out_is_named(tmp_path, extra, note):
    data = opened(write(write(tmp_path, "{split}/{label}/{n}.png"), extra))
    assert_samples(data, has_splits=True)
    assert note in data.notes[0]


def test_two_sets_of_masks_are_refused_with_the_keys_that_choose_one(tmp_path):
    write(write(tmp_path, "images/{n}.png", "truth/{n}_mask.png"), "images/{n}.png", "truth/{n}_outline.png")
    with pytest.raises(InputError, match=re.escape('`data.images: "images"` and `data.masks: "truth/*_mask.*"`')):
        opened(tmp_path, task="segmentation")
    assert_samples(opened(tmp_path, task="segmentation", image_size=24, images="images", masks="truth/*_mask.*"), False)


@pytest.mark.parametrize(
    "keys", ["images: d/a, masks: 'd/b/*_m.png'", "path: d, images: 'a/*.jpg', masks: 'd/b/*_m.png'"]
)
def test_given_patterns_start_from_the_spec_or_the_path_and_keep_the_splits(tmp_path, keys):
    write(tmp_path / "d", "a/{split}/{n}.jpg", "b/{split}/{n}_m.png")
    (tmp_path / "s.yaml").write_text(f"model: {{arch: unet}}\ndata: {{task: segmentation, {keys}}}")
    assert_samples(open_dataset(load_spec(tmp_path / "s.yaml")), has_splits=True)


def test_patterns_stay_inside_the_data_roots(tmp_path, monkeypatch):
    write(tmp_path, "root/images/{n}.png", "outside/{n}.png")
    monkeypatch.setenv("FUSEFLEET_DATA_ROOTS", str(tmp_path / "root"))
    layout = {"train": {"images": "images", "labels": "../outside/*.png"}}
    for keys in (
        {"images": "images", "masks": "../outside"},
        {"images": "images", "masks": "../none"},
        {"layout": layout},
    ):
        with pytest.raises(InputError, match="leads outside"):
            opened(tmp_path / "root", task="segmentation", **keys)


def table(folder, header, row, name="train.csv", splits=("train",)):
    keys = [{"n": n, "label": CLASSES[n % 2], "odd": n % 2, "even": 1 - n % 2, "split": split, "is_val": split == "val"}
            for split in splits for n in NUMBERS[split]]  # fmt: skip
    (folder / name).write_text("\n".join([*filter(None, [header]), *(row.format(**one) for one in keys)]) + "\n")
    return folder / name


@pytest.mark.parametrize(
    ("images", "header", "row"),
    [
        ("train_images/{n}.png", "id_code,diagnosis", "{n},{label}"),
        ("train/train/{n}.jpg", "id,has_wings", "{n}.jpg,{label}"),
        ("images/{n:03}.png", "Image ID;Species;Width", "{n};{label};24"),
        ("part_{half}/{n}.png", ",image_id,dx,age", "{n},{n},{label},{n}0"),
        ("images/{label}/{n}.png", "filename,class_id,class_name", "{n}.png,{odd},{label}"),
        ("images/{n}.png", "image_id,ant,bee", "{n},{even},{odd}"),
        ("images/{n}.png", "id,class", "{n}.0,{label}"),
        ("images/{n}.png", "label,file", "{label},images/{n}"),
        ("images/{n}.png", "", "images/{n}.png,{label}"),
        ("images/{n}.png", "", "{n}\t{label}"),
        ("images/{n}.png", "", "images/{n}.png {label}"),
        ("my images/{n}.png", "", "my images/{n}.png     {label}   seen once"),
        ("images/{n}.png", "Insects, by Ann\n\nfile      kind", "{n}.png    {label}"),
    ],
)
def test_a_table_is_read_whatever_its_columns_are_called(tmp_path, images, header, row):
    path = table(write(tmp_path, images), header, row)
    write(tmp_path, "test_images/{n}.png")  # with the same ids
    (tmp_path / "sample_submission.csv").write_text("id,label\n1,ant\n2,ant\n")
    data = opened(path)
    assert_samples(data, has_splits=False)
    assert all(name.startswith(images[:4]) for name in data.train.names(np.arange(12)))
    assert_samples(opened(**data.spec.model_dump(exclude_none=True)), has_splits=False)
    assert find_data(path) == (path, "classification")


def test_a_missing_image_is_not_replaced_by_a_test_image_with_its_id(tmp_path):
    path = table(write(write(tmp_path, "train/{n}.png"), "test/{n}.png"), "id,label", "{n},{label}")
    (tmp_path / "train" / "1.png").unlink()
    with pytest.raises(InputError, match=r"line 2: its file is missing, unless it is test/1\.png"):
        opened(path)


@pytest.mark.parametrize("images", ["train/{n}.png", "part_{half}/{n}.png", "{n}.png"])
def test_a_folder_with_a_table_stands_for_that_table(tmp_path, images):
    path = table(write(tmp_path, images), "id,label", "{n},{label}")
    assert find_data(tmp_path) == (path, "classification")
    with pytest.raises(InputError, match=re.escape(f"set `data.path: {path}`")):
        opened(tmp_path)


@pytest.mark.parametrize(("header", "cell"), [("set", "{split}"), ("Usage", "{split}"), ("is_valid", "{is_val}")])
def test_a_column_of_splits_is_found_and_decides_between_files(tmp_path, header, cell):
    write(tmp_path, "{split}/{n}.png")
    save(tmp_path / "val" / "1.png", noise(0))
    data = opened(table(tmp_path, f"id,label,{header}", "{n},{label}," + cell, splits=("train", "val")))
    assert_samples(data, has_splits=True)
    assert "train/1.png" in data.train.names(np.arange(12)) and "in no row: val/1.png" in data.notes[0]


def test_a_column_of_splits_with_a_stray_word_is_not_passed_over(tmp_path):
    path = table(write(tmp_path, "{split}/{n}.png"), "id,label,part", "{n},{label},{split}", splits=tuple(NUMBERS))
    path.write_text(path.read_text().replace("2,ant,train", "2,ant,trian"))
    with pytest.raises(InputError, match="line 3: the split is `trian`"):
        opened(path)


def test_an_ambiguous_table_is_refused_with_a_key_that_works(tmp_path):
    path = write(tmp_path, "{n}.png") / "labels.txt"
    path.write_text("".join(f"{n}.png   0.{n % 3}   {CLASSES[n % 2]}\n" for n in NUMBERS["train"]))
    with pytest.raises(InputError, match=re.escape("`data.columns: {path: 1, label: 3}`")):
        opened(path)
    assert_samples(opened(path, columns={"path": 1, "label": 3}), has_splits=False)
    with pytest.raises(InputError, match="did you mean `label`"):
        opened(table(tmp_path, "path,label", "{n}.png,{label}"), columns={"label": "lable"})


def test_a_table_of_masks_is_told_from_one_of_classes(tmp_path):
    path = table(
        write(tmp_path, "images/{n}.png", "masks/{n}.png"), "mask_file,image_file", "masks/{n}.png,images/{n}.png"
    )
    assert find_data(path) == (path, "segmentation")
    assert_samples(opened(path, task="segmentation", image_size=24), has_splits=False)
    with pytest.raises(InputError, match=r"set `data\.task: segmentation`"):
        opened(path)


def test_labels_that_are_spelt_in_two_ways_are_one_class_unless_both_are_listed(tmp_path):
    path = table(write(tmp_path, "{n}.png"), "path,label", "{n}.png,{label}")
    path.write_text(path.read_text().replace("3.png,bee", "3.png,Bee"))
    assert_samples(data := opened(path), has_splits=False)
    assert "`bee` and `Bee` look like one class" in data.notes[0]
    assert np.bincount(opened(path, classes=["bee", "Bee", "ant"]).train.labels).tolist() == [5, 1, 6]


def test_a_row_for_each_of_several_labels_is_refused(tmp_path):
    with pytest.raises(InputError, match="12 files are listed twice or more, with different labels"):
        opened(table(write(tmp_path, "{n}.png"), "path,label", "{n}.png,ant\n{n}.png,bee"))


def test_a_spreadsheet_is_read_past_its_cover_and_its_title(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Insects", "collected by Ann"])
    sheet = book.create_sheet("labels")
    for row in [["Summer"], [], ["Image", "Class"], *([n, CLASSES[n % 2]] for n in NUMBERS["train"])]:
        sheet.append(row)
    book.save(path := write(tmp_path, "photos/{n:04}.jpg") / "Labels.XLSX")
    assert_samples(opened(path), has_splits=False)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x", "y")
    with pytest.raises(InputError, match="is damaged or is not a spreadsheet"):
        opened(path)


PIXELS, LABELS = noise(0, (16, 8, 9, 3)), np.arange(16) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": PIXELS[:12], "y_train": LABELS[:12], "x_test": PIXELS[12:], "y_test": LABELS[12:]},
        {"trainX": PIXELS[:12], "trainY": LABELS[:12] / 1, "X_val": PIXELS[12:], "Y_val": LABELS[12:] > 0},
        {"train_images": PIXELS[:12], "train_labels": LABELS[:12, None], "val_images": PIXELS[12:]}
        | {"val_labels": LABELS[12:, None], "test_images": PIXELS[:2], "test_labels": LABELS[:2, None]},
        {"train/images": PIXELS[:12].transpose(0, 3, 1, 2), "train/labels": np.eye(2)[LABELS[:12]]}
        | {"val/images": PIXELS[12:].transpose(0, 3, 1, 2), "val/labels": np.eye(2)[LABELS[12:]]},
        {
            "x": PIXELS[:12],
            "y": np.array(CLASSES)[LABELS[:12]],
            "x_val": PIXELS[12:],
            "y_val": np.array(CLASSES)[LABELS[12:]],
        },
    ],
    ids=["keras", "floats", "medmnist", "planar-one-hot", "names"],
)
def test_arrays_are_found_by_their_names_and_shapes(tmp_path, arrays):
    np.savez(tmp_path / "d.npz", **arrays)
    data = opened(tmp_path / "d.npz", image_size=None)
    np.testing.assert_array_equal(np.concatenate([data.train.images.array, data.val.images.array]), PIXELS)
    assert [*data.train.labels, *data.val.labels] == LABELS.tolist() and len(data.classes) == 2
    assert find_data(tmp_path) == (tmp_path / "d.npz", "classification")


@pytest.mark.parametrize(
    ("shape", "channels"), [((4, 32, 32), 4), ((13, 64, 64), 13), ((32, 32, 13), 13), ((7, 7, 200), 200)]
)
def test_the_axis_of_channels_is_found(tmp_path, shape, channels):
    np.savez(tmp_path / "d.npz", images=noise(0, (2, *shape)), labels=[0, 1])
    assert opened(tmp_path / "d.npz", image_size=None).input_shape[0] == channels


def test_arrays_with_no_telling_names_are_refused_with_a_key_that_works(tmp_path):
    np.savez(tmp_path / "d.npz", PIXELS, LABELS, LABELS)
    with pytest.raises(InputError, match=re.escape("`data.layout: {train: {images: arr_0, labels: arr_1}}`")):
        opened(tmp_path / "d.npz")
    data = opened(tmp_path / "d.npz", layout={"train": {"images": "arr_0", "labels": "arr_1"}})
    assert len(data.train) == 16 and "not read: arr_2" in data.notes[0]


def test_one_flipped_bit_in_an_uncompressed_npz_is_noticed(tmp_path):
    np.savez(path := tmp_path / "d.npz", images=noise(0, (16, 64, 64)), labels=LABELS)
    content = bytearray(path.read_bytes())
    content[30_000] ^= 1
    path.write_bytes(content)
    for quick in (True, False):
        with pytest.raises(InputError, match=r"is damaged .* Bad CRC"):
            opened(path, quick=quick)
