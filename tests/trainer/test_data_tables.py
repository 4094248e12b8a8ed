"""The tables that people have give the samples that they mean, or are refused with the key to set."""

import re
import zipfile

import numpy as np
import pytest

from fusefleet.cli.jobs.uploading import MANIFEST, table_files, uploaded_keys
from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.starting import find_data
from tests.trainer.layouts import CLASSES, NUMBERS, assert_samples, numbers_in, table, write
from tests.trainer.photos import loaded, noise, opened, save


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


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,photo,label", "{half}{n},{n}.png,{label}"),
        ("0,1", "{n}.png,{label}"),
        (",0,1", "{n},{n}.png,{label}"),
        ("file,zoom_level,class", "{n}.png,{half},{label}"),
        ("file,label_source,species", "{n}.png,s{half},{label}"),
        ("file,dx,dx_type", "{n}.png,{label},t{half}"),
        ("file,label,valid", "{n}.png,{label},{half}"),
        ("file,patient,kind", "{n}.png,p{half},{label}"),
        ("file,ant,bee", "{n}.png,{is_even},{is_odd}"),
        ("filename, ant, bee", "{n}.png, {even}, {odd}"),
    ],
)
def test_only_a_plain_header_makes_a_column_the_label_or_the_split(tmp_path, header, row):
    data = opened(table(write(tmp_path, "{n}.png"), header, row))
    assert_samples(data, has_splits=False)
    assert data.val is None


@pytest.mark.parametrize("names", [("class_0", "class_1"), ("label_a", "label_b")])
def test_columns_that_mark_one_class_each_are_read_together(tmp_path, names):
    data = opened(table(write(tmp_path, "{n}.png"), f"file,{','.join(names)}", "{n}.png,{even},{odd}"))
    assert data.classes == names and data.train.labels.tolist() == [n % 2 for n in numbers_in(data.train)]


@pytest.mark.parametrize(
    ("header", "row", "guess"),
    [
        ("file,zoom_level,kind", "{n}.png,{third}.5,{label}", "kind"),
        ("file,x,y,kind", "{n}.png,{n}0,{third},{label}", "kind"),
        ("file,label_source,finding", "{n}.png,s{third},{label}", "finding"),
        ("file,group,sex", "{n}.png,{label},{half}", "group"),
        ("file,boneage,male", "{n}.png,{third}0,{is_odd}", "male"),
    ],
)
def test_no_column_is_chosen_from_several_that_may_be_the_label(tmp_path, header, row, guess):
    with pytest.raises(InputError, match=re.escape(f'`data.columns: {{path: "file", label: "{guess}"}}`')):
        opened(table(write(tmp_path, "{n}.png"), header, row))


@pytest.mark.parametrize(
    ("images", "header", "row"),
    [
        ("HAM10000_images_part_{half}/{n}.png", "lesion_id,image_id,dx,dx_type", "L{n},{n},{label},t{third}"),
        ("batch{half}/{n}.png", "file,kind", "{n}.png,{label}"),
        ("p{half}{half}/{n}.png", "path,label", "p{half}{half}/{n}.png,{label}"),
        ("scans/10{third}/{n}.png", "patient_id,image_id,cancer", "10{third},{n},{label}"),
    ],
)
def test_folders_are_no_classes_where_a_table_labels_their_images(tmp_path, images, header, row):
    path = table(write(tmp_path, images), header, row)
    assert find_data(tmp_path) == (path, "classification")
    assert_samples(opened(path), has_splits=False)
    with pytest.raises(InputError, match=re.escape(f"set `data.path: {path}`")):
        opened(tmp_path)


@pytest.mark.parametrize(("header", "row"), [("file,class", "{n}.png,{odd}"), ("file,width", "{n}.png,2{third}")])
def test_class_folders_stay_beside_a_table_that_says_nothing_against_them(tmp_path, header, row):
    table(write(tmp_path, "{label}/{n}.png"), header, row)
    assert find_data(tmp_path) == (tmp_path, "classification")
    assert_samples(opened(tmp_path), has_splits=False)


@pytest.mark.parametrize(
    ("header", "row", "names"),
    [
        ("path,label", "{split}/{n}.png,{label}", {}),
        ("path,label,part", "{folder}/{n}.png,{label},{split}", {"val": "eval"}),
        ("path,label,set", "{folder}/{n}.png,{label},{split}", {"train": "trainval"}),
    ],
)
def test_a_tables_test_rows_are_never_trained_on(tmp_path, header, row, names):
    path = table(write(tmp_path, "{split}/{n}.png"), header, row, splits=tuple(NUMBERS), **names)
    assert_samples(data := opened(path), has_splits=True)
    assert_samples(opened(**data.spec.model_dump(exclude_none=True)), has_splits=True)


@pytest.mark.parametrize(
    ("masks", "keys", "header", "row"),
    [
        ("truth/{n}.png", {"masks": "truth"}, "id,site", "{n},{half}"),
        ("truth/{n}_m.png", {"masks": "truth/*_m.png"}, "id,site", "{n},{half}"),
        ("truth/{n}_m.png", {"masks": "truth/*_m.png"}, "file,site", "{n}.jpg,{half}"),
        ("truth/{n}.png", {"masks": "truth", "columns": {"path": "id", "label": "id"}}, "id,site", "{n},{half}"),
        ("truth/{n}.png", {"masks": "truth"}, "id", "{n}"),
        ("truth/{n}.png", {"masks": "truth"}, "", "{n}"),
        ("truth/{n}.png", {}, "image,mask", "{n}.jpg,truth/{n}.png"),
    ],
)
def test_one_id_names_an_image_and_its_mask_before_and_after_an_upload(tmp_path, masks, keys, header, row):
    path = table(write(tmp_path / "here", "scans/{n}.jpg", masks), header, row)
    keys = {"task": "segmentation", "image_size": 24, "images": "scans"} | keys
    assert_samples(data := opened(path, **keys), has_splits=False)
    assert_samples(opened(**data.spec.model_dump(exclude_none=True)), has_splits=False)
    assert_samples(sent := opened(**uploaded(tmp_path / "there", path, keys)), has_splits=False)
    np.testing.assert_array_equal(loaded(sent)[0], loaded(data)[0])


def test_files_outside_a_tables_folder_keep_their_groups_in_an_upload(tmp_path):
    (write(tmp_path, "p{third}/{n}.png") / "lists").mkdir()
    path = table(tmp_path / "lists", "path,label", "../p{third}/{n}.png,{label}")
    data = opened(**uploaded(tmp_path / "there", path, {"val_fraction": 0.3, "split": {"group_by": "folder"}}))
    train, val = ({n % 3 for n in numbers_in(split)} for split in (data.train, data.val))
    assert val and not train & val


def uploaded(folder, path, keys):
    """The keys of the copy in `folder`, which has the files that a server would be sent."""
    keys = keys | {"path": str(path)}
    for name, file in table_files(path, keys).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(file if isinstance(file, bytes) else file.read_bytes())
    return uploaded_keys(keys) | {"path": folder / MANIFEST}


def test_a_short_word_is_one_class_in_any_case(tmp_path):
    path = table(write(tmp_path, "{n}.png"), "path,label", "{n}.png,{label}")
    path.write_text(
        path.read_text().replace("2.png,ant", "2.png,NO").replace("4.png,ant", "4.png,No").replace("ant", "no")
    )
    assert opened(path).classes == ("bee", "no")
