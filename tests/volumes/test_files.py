"""Scans as people save them give the same input as clean ones, or a message that names the cause."""

import base64
import gzip
import io
import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from fusefleet.cli.jobs.uploading import table_files
from fusefleet.configs.data_roots import ROOTS_VARIABLE
from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.starting import find_data
from fusefleet.trainer.data.volumes.formats import open_scan
from fusefleet.trainer.data.volumes.source import Volumes
from fusefleet.trainer.scoring.slices import middle_slices
from tests.volumes.scans import RAS, anatomy, batch, itk_image, job_on, pairs, save, save_series, turned

SCAN, MASK = anatomy()
CLASSIFIER = {
    "layers": [{"name": "pool", "op": "global_avg_pool"}, {"name": "fc", "op": "linear", "features": "classes"}]
}


def same_input(folder, clean, **data):
    for ours, theirs in zip(batch(job_on(folder, **data)), batch(job_on(clean)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.fixture
def clean(tmp_path):
    return pairs(tmp_path / "clean")


@pytest.mark.parametrize("name", ["a.nii", "a.NII.GZ", "a.nrrd", "a.nhdr", "a.mha", "a.mhd", "series"])
@pytest.mark.parametrize("codes", ["RAS", "LPS", "PIR"])
def test_the_same_anatomy_is_read_alike_in_every_format_and_orientation(tmp_path, name, codes):
    stored = turned(SCAN, RAS, codes)
    path = save_series(tmp_path / name, *stored) if name == "series" else save(tmp_path / name.lower(), *stored)
    scan = open_scan(path.rename(tmp_path / name))
    assert np.array_equal(scan.read()[..., 0], SCAN.T) and scan.spacing == pytest.approx((2, 1.5, 1))
    assert scan.upright_affine[:3, 3] == pytest.approx([3, 11, -7])


def test_orientations_slopes_and_two_affines_in_one_set_are_read_as_nibabel_does(clean, tmp_path):
    mixed = pairs(tmp_path / "mixed")
    save(mixed / "images/case0.nii.gz", *turned(SCAN, RAS, "LPS"))
    save(mixed / "masks/case0.nii.gz", *turned(np.float32(MASK) * np.float32(1.0000001), RAS, "SLA"))
    image = nibabel.Nifti1Image(anatomy(1)[0] * 2 + 40, RAS)
    image.header.set_slope_inter(0.5, -20)
    image.header.set_qform(np.diag([-3, 3, 3, 1]), 1)
    nibabel.save(image, mixed / "images/case1.nii.gz")
    assert np.array_equal(nibabel.load(mixed / "images/case1.nii.gz").get_fdata(), anatomy(1)[0])
    unpacked = mixed / "images/case2.nii.gz"
    unpacked.write_bytes(gzip.decompress(unpacked.read_bytes()))
    (mixed / "images/._case0.nii.gz").write_bytes(b"from macOS")
    same_input(mixed, clean)
    assert batch(job_on(mixed, normalise="dataset"))[0] == pytest.approx(batch(job_on(clean, normalise="dataset"))[0])


@pytest.mark.parametrize(
    ("affine", "cause"),
    [
        (RAS + np.eye(4, k=3) * 2, "its origin differs"),
        (RAS @ np.diag([1, 1, 1.2, 1]), "its spacing is 2.4×1.5×1 mm, not 2×1.5×1"),
        (RAS @ np.diag([-1, 1, 1, 1]), "its origin differs"),
        (np.eye(4), "its spacing"),
    ],
)
def test_a_mask_that_lies_elsewhere_is_refused_by_name(clean, affine, cause):
    save(clean / "masks/case1.nii.gz", anatomy(1)[1], affine)
    with pytest.raises(InputError, match=f"masks/case1.nii.gz does not lie where .*images/case1.nii.gz does: {cause}"):
        job_on(clean)


def test_a_mask_that_was_cut_down_to_its_labels_is_put_in_its_place(clean, tmp_path):
    (pairs(other := tmp_path / "other") / "masks/case0.nii.gz").unlink()
    save(other / "masks/case0.seg.nrrd", MASK[1:9, 1:, 1:], RAS @ (np.eye(4) + np.outer([1, 1, 1, 0], [0, 0, 0, 1])))
    same_input(other, clean)


def test_masks_hold_whole_numbers(clean):
    save(clean / "masks/case1.nii.gz", np.float32(MASK) / 2)
    with pytest.raises(InputError, match=r"masks/case1.nii.gz holds fractions"):
        job_on(clean)


def four_modalities(folder, as_files):
    for number in range(3):
        scan, mask = anatomy(number)
        channels = np.stack([scan, -scan, scan % 7, scan // 50], axis=3)
        save(folder / f"labelsTr/case_{number:03}.nii.gz", mask)
        for channel in range(4 if as_files else 0):
            stored = turned(channels[..., channel], RAS, "LPS" if channel == 2 else "RAS")
            save(folder / f"imagesTr/case_{number:03}_{channel:04}.nii.gz", *stored)
        if not as_files:
            save(folder / f"imagesTr/case_{number:03}.nii.gz", channels)
    save(folder / "imagesTs/new_0000.nii.gz", SCAN)
    names = {"0": "T1", "1": "T2", "2": "FLAIR", "3": "CT"}
    nnunet = {"channel_names": names, "labels": {"background": 0, "core": 1, "rim": 2}}
    decathlon = {"modality": names, "labels": {"0": "background", "1": "core", "2": "rim"}}
    (folder / "dataset.json").write_text(json.dumps(nnunet if as_files else decathlon), encoding="utf-8-sig")
    return folder


def test_modalities_are_channels_as_a_fourth_axis_or_as_files(tmp_path):
    files, axis = (four_modalities(tmp_path / str(as_files), as_files) for as_files in (True, False))
    assert find_data(files) == (files, "segmentation")
    job = job_on(files)
    assert (job.data.input_shape[0], job.data.classes) == (4, ("background", "core", "rim"))
    assert job.spec.data.normalise == ("zscore", "zscore", "zscore", "ct")
    same_input(files, axis)


@pytest.mark.parametrize("channel", [0, 1, 3])
def test_a_missing_modality_names_its_case(tmp_path, channel):
    (four_modalities(tmp_path / "raw", True) / f"imagesTr/case_001_{channel:04}.nii.gz").unlink()
    with pytest.raises(InputError, match=f"case_001_{channel:04}.nii.gz is missing"):
        job_on(tmp_path / "raw")


def test_numbered_cases_are_not_channels(clean, tmp_path):
    for number in range(3):
        for name, voxels in zip(("images", "masks"), anatomy(number), strict=True):
            save(tmp_path / "numbered" / name / f"scan_{number:04}.nii.gz", voxels)
    same_input(tmp_path / "numbered", clean)


def test_a_folder_for_each_case_is_no_class(clean, tmp_path):
    for number in range(3):
        scan, mask = anatomy(number)
        for name, voxels in {"imaging": scan, "segmentation": mask}.items():
            save(tmp_path / f"plain/case{number}/{name}.nii.gz", voxels)
        for name, voxels in {"t1": scan, "t2": -scan, "seg": mask}.items():
            save(tmp_path / f"named/case{number}/case{number}_{name}.nii.gz", voxels)
    assert find_data(tmp_path / "plain")[1] == "segmentation"
    same_input(tmp_path / "plain", clean)
    with pytest.raises(InputError, match="holds masks such as case0/case0_seg"):
        job_on(tmp_path / "named", CLASSIFIER, task="classification")
    same_input(tmp_path / "named", clean, images="*/*_t1.nii.gz", masks="*/*_seg.nii.gz")


def test_negative_hounsfield_units_are_kept(tmp_path):
    for number in range(3):
        scan, mask = anatomy(number)
        scan = np.where(mask > 0, scan - 400, -1000).astype(np.int16)
        scan[0, 0, 0] = 1500
        save(tmp_path / f"ct/images/{number}.mha", scan)
        save(tmp_path / f"ct/masks/{number}.mha", mask)
    job = job_on(tmp_path / "ct", image_size=[8, 10, 12])
    rule, (images, labels) = job.data.preprocessing, batch(job)
    assert rule.normalise == ("ct",) and rule.clip == ((-300, -192),)
    assert (images * rule.std + rule.mean)[2][labels[2] > 0, 0] == pytest.approx(scan.T[mask.T > 0], abs=1e-3)
    plain = job_on(tmp_path / "ct", image_size=[8, 10, 12], normalise="dataset", mean=0, std=1)
    assert np.array_equal(batch(plain)[0][2, ..., 0], scan.T)


def test_nan_names_its_scan_and_can_be_given_a_number(clean, tmp_path):
    brain = np.float32(anatomy(1)[0])
    save(pairs(tmp_path / "nan") / "images/case1.nii.gz", np.where(brain == 0, np.nan, brain))
    with pytest.raises(InputError, match=f"case1.nii.gz holds NaN or Inf in {(brain == 0).sum()} of its 960.*fill_nan"):
        job_on(tmp_path / "nan")
    same_input(tmp_path / "nan", clean, fill_nan=0)


def stacks(folder, write):
    for number in range(3):
        for name, voxels in zip(("images", "masks"), anatomy(number), strict=True):
            (folder / name).mkdir(parents=True, exist_ok=True)
            (write if name == "images" else tifffile.imwrite)(
                folder / name / f"case{number}.tif", voxels.T.astype("u2")
            )
    return folder


def imagej(axes):
    metadata = {"axes": axes, "spacing": 2, "unit": "mm"}
    return lambda path, voxels: tifffile.imwrite(path, voxels, imagej=True, resolution=(1, 1 / 1.5), metadata=metadata)


def ome(path, voxels):
    sizes = {"PhysicalSizeZ": 2000, "PhysicalSizeY": 1500, "PhysicalSizeX": 1000}
    tifffile.imwrite(path, voxels, ome=True, metadata={"axes": "ZYX"} | sizes)


@pytest.mark.parametrize("write", [imagej("ZYX"), ome])
def test_a_tiff_s_tags_say_that_its_pages_are_depth(clean, tmp_path, write):
    assert job_on(stacks(tmp_path / "tiff", write)).spec.data.spacing == (2, 1.5, 1)
    same_input(tmp_path / "tiff", clean)


def test_a_tiff_s_tags_tell_channels_from_depth(tmp_path):
    voxels = np.arange(5 * 2 * 6 * 7, dtype=np.uint16).reshape(5, 2, 6, 7)
    imagej("ZCYX")(tmp_path / "a.tif", voxels)
    assert np.array_equal(open_scan(tmp_path / "a.tif").read(), np.moveaxis(voxels, 1, 3))
    imagej("TZYX")(tmp_path / "a.tif", voxels)
    with pytest.raises(InputError, match=r"a.tif: it holds 5 stacks, as frames in time"):
        open_scan(tmp_path / "a.tif", True)


@pytest.mark.parametrize(
    ("write", "said"),
    [(tifffile.imwrite, "8 pages with no tags"), (imagej("TYX"), "time"), (imagej("CYX"), "channels")],
)
def test_other_pages_are_asked_about(tmp_path, write, said):
    folder = stacks(tmp_path / "tiff", write)
    with pytest.raises(InputError, match=f"case0.tif: .*{said}.*set `data.pages: depth`"):
        job_on(folder, {"arch": "unet3d"})
    job = job_on(folder, pages="depth", image_size=[8, 10, 12])
    assert np.array_equal(batch(job)[1][0], MASK.T)


def test_a_series_with_a_gap_or_a_stranger_is_refused(tmp_path):
    with pytest.raises(InputError, match="gap: its slices are from 2 to 4 mm apart"):
        open_scan(save_series(tmp_path / "gap", SCAN, skip=3))
    with pytest.raises(InputError, match="two: it holds 2 DICOM series"):
        open_scan(save_series(save_series(tmp_path / "two", SCAN), SCAN, series="1.2.4"))


def test_a_table_names_scans_of_any_kind_and_is_uploaded_with_all_their_files(clean, tmp_path):
    folder = tmp_path / "table"
    save_series(folder / "scans/a", SCAN)
    save(folder / "scans/b.mhd", anatomy(1)[0])
    save(folder / "scans/c.nii.gz", anatomy(2)[0])
    shutil.copytree(clean / "masks", folder / "truth")
    rows = [f"scans/{name},truth/case{n}.nii.gz" for n, name in enumerate(("a", "b.mhd", "c.nii.gz"))]
    (table := folder / "cases.csv").write_text("\n".join(["image,mask", *rows]))
    assert find_data(table)[1] == "segmentation"
    same_input(table, clean, normalise="zscore")
    for name, content in table_files(table, None).items():
        (copy := tmp_path / "upload" / name).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    same_input(tmp_path / "upload/labels.csv", clean, normalise="zscore")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3, 4), (0, 4, 1, 2, 3), None])
def test_arrays_of_volumes(clean, tmp_path, axes):
    images, masks = (np.array([one.T for one in own]) for own in zip(*map(anatomy, range(3)), strict=True))
    np.savez(tmp_path / "a.npz", images=images[..., None].transpose(axes) if axes else images, masks=masks)
    same_input(tmp_path / "a.npz", clean, image_size=job_on(clean).spec.data.image_size)


def test_whole_volumes_have_classes_or_amounts(tmp_path):
    for number in range(4):
        save(
            tmp_path / "d" / ("ill" if number % 2 else "well") / f"{number}.nrrd",
            anatomy(number, (12, 10, 8 + number))[0],
        )
    job = job_on(tmp_path / "d", CLASSIFIER, task="classification")
    assert (job.data.classes, job.data.input_shape, batch(job)[1].tolist()) == (
        ("ill", "well"),
        (1, 10, 10, 12),
        [0, 0, 1, 1],
    )
    drawn, gone = middle_slices(job.spec.data, ["ill/1.nrrd", "ill/9.nrrd"], 64)
    assert gone is None and Image.open(io.BytesIO(base64.b64decode(drawn.partition(",")[2]))).size == (10, 12)
    for number in range(4, 24):
        save(tmp_path / "more" / f"{number}.nii", anatomy(number)[0])
    (table := tmp_path / "ages.csv").write_text("id,age\n" + "".join(f"{n},{40.5 + n}\n" for n in range(24)))
    assert find_data(table)[1] == "regression"
    assert job_on(table, CLASSIFIER, task="regression").data.calibration.mean == (52,)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
def test_a_header_that_claims_a_huge_size_is_refused_and_so_is_half_a_file(tmp_path, name):
    content = (path := save(tmp_path / name, SCAN)).read_bytes()
    if ".nii" in name:
        (header := nibabel.load(path).header).set_data_shape((30_000,) * 3)
        path.write_bytes((gzip.compress if name.endswith("gz") else bytes)(header.binaryblock + bytes(999)))
    else:
        path.write_bytes(content.replace(b"12 10 8", b"30000 30000 30000"))
    with pytest.raises(InputError, match=f"{name}: its header claims 30000×30000×30000 voxels"):
        open_scan(path)
    path.write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(InputError, match=name):
        open_scan(path).read()


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_damage_to_compressed_voxels_is_noticed(tmp_path, name):
    sitk.WriteImage(itk_image(SCAN, RAS), path := tmp_path / name, useCompression=True)
    content = bytearray(path.read_bytes())
    content[-200] ^= 255
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: it cannot be read"):
        open_scan(path).read()


@pytest.mark.parametrize("ending", [".mhd", ".nhdr"])
def test_a_header_cannot_lead_out_of_the_data_roots(tmp_path, monkeypatch, ending):
    header = save(tmp_path / "root" / f"a{ending}", SCAN)
    text = header.read_text()
    (tmp_path / "root/a.raw").rename(tmp_path / "a.raw")
    header.write_text(text.replace("a.raw", "../a.raw"))
    assert np.array_equal(open_scan(header).read()[..., 0], SCAN.T)
    monkeypatch.setenv(ROOTS_VARIABLE, str(tmp_path / "root"))
    (tmp_path / "root/link.raw").symlink_to(tmp_path / "a.raw")
    for name in ("../a.raw", "../absent.raw", str(tmp_path / "a.raw"), "link.raw"):
        header.write_text(text.replace("a.raw", name))
        with pytest.raises(InputError, match="leads outside the coordinator's data roots"):
            open_scan(header)
    for name in ("LIST\n../a.raw", "../%c.raw 97 97 1"):
        header.write_text(text.replace("a.raw", name))
        with pytest.raises(InputError, match="not in one plainly named file"):
            open_scan(header)


def test_each_volume_is_prepared_once_until_its_file_changes(clean, monkeypatch):
    before = batch(job_on(clean))
    with monkeypatch.context() as patched:
        patched.setattr(Volumes, "_prepare", None)
        assert np.array_equal(batch(job_on(clean))[0], before[0])
    with monkeypatch.context() as patched:
        patched.setenv("FUSEFLEET_IMAGE_CACHE", str(clean / ".none"))
        patched.setenv("FUSEFLEET_IMAGE_CACHE_GB", "0")
        assert np.array_equal(batch(job_on(clean))[0], before[0])
    save(clean / "images/case0.nii.gz", -SCAN)
    assert batch(job_on(clean))[0][0] == pytest.approx(-before[0][0])
