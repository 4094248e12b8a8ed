"""The layouts that people have give the samples that they mean, and nothing is left out in silence."""

import itertools
import re

import numpy as np
import pytest
import yaml

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import load_spec, validate_spec
from fusefleet.configs.upgrade import upgrade_spec
from fusefleet.trainer.data.opening import open_dataset
from fusefleet.trainer.data.source import quietly
from fusefleet.trainer.data.starting import find_data
from tests.trainer.layouts import CLASSES, assert_samples, mask_of, table, write
from tests.trainer.photos import class_folders, loaded, noise, opened, save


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
        ("cells/{n}.png", "outlines/{n}.png", {}),
        ("img/{n}.png", "msk/{n}.png", {}),
        ("imgs/{n}.png", "annos/{n}.png", {}),
        ("x/{n}.png", "y/{n}.png", {}),
        ("x_{split}/{n}.png", "y_{split}/{n}.png", {}),
        ("{n}.png", "{n}-mask.png", {}),
        ("train_{n}.bmp", "train_{n}_anno.bmp", {}),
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
        ("{split}/{label}/{n}.png", {"train": "trainval"}),
        ("{split}/{label}/{n}.png", {"val": "eval"}),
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
    [
        ("mask", "no_mask"),
        ("face", "mask"),
        ("train_station", "test_tube"),
        ("train", "car"),
        ("tr", "ts"),
        ("A", "a"),
        ("picture_frame", "ski_mask"),
        ("Ford GT", "Mini Original"),
        ("Ann", "Im"),
        ("train_station", "test_station"),
    ],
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


@pytest.mark.parametrize(
    "name",
    ["images/2019/{split}/{n}.png", "{split}/images/{n}.png", "site{half}/{split}/images/{n}.png"],
)
def test_suggested_keys_keep_the_splits(tmp_path, name):
    write(tmp_path, name, name.replace("images", "masks"))
    assert_samples(opened(tmp_path, task="segmentation", image_size=24), has_splits=True)
    save(tmp_path / name.format(split="train", n=99, half=0), noise(99, (24, 24, 3)))
    with pytest.raises(InputError, match="has no mask for") as error:
        opened(tmp_path, task="segmentation")
    keys = dict(re.findall(r'`data\.(\w+): "(.*?)"`', str(error.value)))
    assert_samples(opened(tmp_path, task="segmentation", image_size=24, **keys), has_splits=True)


@pytest.mark.parametrize("images", ["{label}/images/{n}.png", "{split}/{label}/images/{n}.png"])
def test_the_suggested_pattern_classifies_images_that_have_masks(tmp_path, images):
    with pytest.raises(InputError, match="To classify") as error:
        opened(write(tmp_path, images, images.replace("images", "masks")))
    keys = yaml.safe_load(re.search(r"To classify.*?`data\.(.*?)`", str(error.value))[1])
    assert_samples(opened(tmp_path, **keys), "{split}" in images)


def test_given_folders_that_hold_no_training_split_are_refused(tmp_path):
    write(tmp_path, "images/{split}/{n}.png", "masks/{split}/{n}.png", train="test")
    with pytest.raises(InputError, match="has no training split"):
        opened(tmp_path, task="segmentation", images="images", masks="masks")


def test_the_splits_inside_some_classes_are_kept(tmp_path):
    data = opened(class_folders(write(tmp_path, "{label}/{split}/{n}.png"), {"owl": 2}))
    assert (data.classes, len(data.train), len(data.val)) == (("ant", "bee", "owl"), 14, 4)


def test_the_masks_of_each_sample_in_a_folder_of_its_own_are_found(tmp_path):
    assert find_data(write(tmp_path, "case{n}/image.png", "case{n}/mask.png"))[1] == "segmentation"
    data = opened(tmp_path, task="segmentation", image_size=24)
    numbers = [int(name[4:].partition("/")[0]) for name in data.train.names(np.arange(12))]
    np.testing.assert_array_equal(loaded(data)[1], [mask_of(n) for n in numbers])


def test_left_and_right_masks_are_neither_classes_nor_chosen_in_silence(tmp_path):
    for side in ("left", "right"):
        write(tmp_path, "CXR_png/{n}.png", f"ManualMask/{side}Mask/{{n}}.png")
    assert find_data(tmp_path)[1] == "segmentation"
    with pytest.raises(InputError, match="several sets of images and masks"):
        opened(tmp_path, task="segmentation")


@pytest.mark.parametrize("masks", ["{label}/{n}.png", "{label}/{n}-mask.png"])
def test_masks_in_class_folders_are_not_classified(tmp_path, masks):
    data = opened(write(tmp_path, "{label}/{n}.bmp", masks))
    assert_samples(data, has_splits=False)
    assert "since they are masks" in data.notes[0]


@pytest.mark.parametrize("classes", [("picture_frame", "ski_mask"), ("cat", "dog")])
def test_things_that_are_photographed_on_white_are_no_masks(tmp_path, classes):
    for n in range(4):
        save(tmp_path / classes[0] / f"{n}.png", noise(n, (40, 40, 3)))
        save(tmp_path / classes[1] / f"{n}.png", np.pad(noise(n, (12, 12)), 14, constant_values=255))
    assert find_data(tmp_path)[1] == "classification" and opened(tmp_path).classes == classes


@pytest.mark.parametrize("inner", ["{label}/{n}.png", "{split}/{label}/{n}.png"])
@pytest.mark.parametrize("outer", [("fold1", "fold2", "fold3"), ("Augmented", "Original")])
def test_folders_that_each_hold_all_classes_are_refused_with_keys_that_work(tmp_path, outer, inner):
    for name in outer:
        write(tmp_path / name, inner)
    with pytest.raises(InputError, match=re.escape(f'`data.images: "{outer[0]}"`')):
        opened(tmp_path)
    assert_samples(opened(tmp_path, images=outer[0]), "{split}" in inner)
    assert opened(tmp_path, classes=outer).classes == outer


@pytest.mark.parametrize(
    ("images", "others"),
    [
        ("set/{label}/{n}.png", ["docs/preview.png"]),
        ("{label}/{third}0X/{n}.png", []),
        ("asl_train/asl_train/{label}/{n}.png", ["asl_test/asl_test/ant_test.png"]),
        ("{label}/{n}.png", ["test/20.png", "test/21.png"]),
        ("{label}/{n}.png", ["test/ant/20.png", "test/bee/21.png"]),
        ("train/{label}/{n}.png", ["val/20.png"]),
    ],
)
def test_classes_are_found_among_other_folders(tmp_path, images, others):
    for number, name in enumerate(others):
        save(tmp_path / name, noise(100 + number))
    assert_samples(opened(write(tmp_path, images)), has_splits=False)


def test_a_copy_in_another_class_is_named(tmp_path):
    save(write(tmp_path, "{label}/{n}.png") / "bee" / "2.png", noise(2, (24, 24, 3)))
    assert opened(tmp_path).notes == ("the same image is in two classes, as each of these is: bee/2.png",)


PIXELS, LABELS = noise(0, (16, 8, 9, 3)), np.arange(16) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": PIXELS[:12], "y_train": LABELS[:12], "x_test": PIXELS[12:], "y_test": LABELS[12:]},
        {"Xtrain": PIXELS[:12], "ytrain": LABELS[:12], "Xtest": PIXELS[12:], "ytest": LABELS[12:]},
        {"x": PIXELS[:12], "y": LABELS[:12], "x_val": PIXELS[12:], "y_val": LABELS[12:], "class_names": CLASSES},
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
    ids=["keras", "joined", "class-names", "floats", "medmnist", "planar-one-hot", "names"],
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


def test_cubes_are_not_taken_for_channels(tmp_path):
    np.savez(tmp_path / "d.npz", images=noise(0, (2, 28, 28, 28)), labels=[0, 1])
    with pytest.raises(InputError, match="looks like volumes"):
        opened(tmp_path / "d.npz", image_size=None)
    assert opened(tmp_path / "d.npz", channels_first=False).input_shape[0] == 28


@pytest.mark.parametrize(
    ("images", "masks"), [("{split}_{n}.bmp", "{split}_{n}_anno.bmp"), ("{label}/{n}_{split}.png", None)]
)
def test_splits_that_only_the_files_name_are_kept(tmp_path, images, masks):
    write(tmp_path, images, masks, test="testA")
    data = opened(tmp_path, image_size=24, **({"task": "segmentation"} if masks else {}))
    assert_samples(data, has_splits=True)
    assert "3 images in the test split" in data.notes[0]


def test_a_class_called_train_is_no_split(tmp_path):
    for label, n in itertools.product(("train", "test"), range(6)):
        save(tmp_path / "all" / f"{label}_tube" / f"{label}_{n}.png", noise(n + len(label) * 9, (8, 8, 3)))
    assert len(opened(tmp_path / "all", val_fraction=0, classes=["test_tube", "train_tube"]).train) == 12


@pytest.mark.parametrize(("header", "row"), [("id,age,cancer", "{n},4{n},{odd}"), ("id,tissue", "{n},t{third}")])
def test_folders_are_not_taken_for_classes_beside_a_table_that_may_label_the_images(tmp_path, header, row):
    for n in range(1, 13):
        save(tmp_path / ("oslo", "rome")[n // 7] / f"{n}.png", noise(n, (8, 8, 3)))
    table(tmp_path, header, row, "study.csv")
    assert find_data(tmp_path) == (tmp_path, "classification")
    with pytest.raises(InputError, match=r"set `data\.path: .*study\.csv`, or if the folders are the classes"):
        opened(tmp_path)
    assert opened(tmp_path, layout="literal").classes == ("oslo", "rome")


def test_a_resumed_run_keeps_the_classes_that_it_counted_in_resized_masks(tmp_path):
    write(tmp_path, "images/{n}.png", "masks/{n}.png")
    save(
        tmp_path / "masks" / "1.png", np.where(np.arange(24 * 24).reshape(24, 24) == 0, 7, mask_of(1)).astype(np.uint8)
    )
    data = {"path": str(tmp_path), "task": "segmentation", "image_size": 8}
    spec = validate_spec(upgrade_spec({"model": {"arch": "unet"}, "data": data}))
    fresh = open_dataset(spec, None, quietly)
    assert len(fresh.classes) == 8
    for _ in range(2):  # the second time, from the spec that the first resume stored
        resumed = open_dataset(spec, fresh.preprocessing, quietly, resumed_classes=2)
        assert resumed.classes == ("0", "1")
        np.testing.assert_array_equal(loaded(resumed)[1], loaded(fresh)[1])
        spec = spec.model_copy(update={"data": resumed.spec})
