"""From scans to masks that fit them, and to their scores."""

import base64
import csv
import io
import json
import tracemalloc
from itertools import product
from types import SimpleNamespace

import nibabel
import numpy as np
import onnxruntime
import pytest
import SimpleITK as sitk
import tifffile
from scipy import ndimage

from fusefleet.checkpoints.format import Preprocessing, read_checkpoint
from fusefleet.inference import Model
from fusefleet.trainer.scoring.slices import case_overlays
from fusefleet.trainer.scoring.surfaces import hd95
from fusefleet.trainer.scoring.windows import predict_mask, window_starts
from tests.api.harness import service, stopped
from tests.volumes.scans import HEAD, RAS, anatomy, job_on, pairs, save, save_series, threshold_model, turned

VALUES = (1, 2, 4)
SCAN, MASK = anatomy(9, values=VALUES)


@pytest.fixture
def model(tmp_path):
    """Its patch is smaller than the scans along two axes, and larger along one."""
    job = job_on(pairs(tmp_path / "d", values=VALUES), normalise="dataset", image_size=[4, 12, 8], augment=["flip"])
    return threshold_model(job, tmp_path / "model.h5")


def test_a_nifti_mask_has_its_scan_s_shape_affines_and_units(fusefleet, model, tmp_path):
    # In microns, turned a little, stored along other axes, and twice as fine as the model.
    scan, mask = (one.repeat(2, axis=0) for one in (SCAN, MASK))
    tilt = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1))
    affine = np.diag([1000, 1000, 1000, 1]) @ tilt @ RAS @ np.diag([0.5, 1, 1, 1])
    image = nibabel.Nifti1Image(*turned(scan * 2, affine, "ILA"))
    image.header.set_xyzt_units("micron")
    image.header.set_slope_inter(0.5, 0)
    image.header.set_qform(image.affine + np.eye(4, k=3), 1)
    (tmp_path / "scans/site").mkdir(parents=True)
    nibabel.save(image, tmp_path / "scans/site/a.b.nii.gz")
    for _ in range(2):  # its own masks may be written over
        fusefleet("predict", model, "scans", "--out", "masks", "--tta")
    written = nibabel.load("masks/site/a.b.nii.gz")
    assert (np.asarray(written.dataobj) == turned(mask, affine, "ILA")[0]).mean() > 0.995
    assert written.get_data_dtype() == np.uint8 and set(np.unique(written.dataobj)) == {0, *VALUES}
    for key in (
        "dim",
        "pixdim",
        "xyzt_units",
        "qform_code",
        "sform_code",
        "srow_x",
        "srow_z",
        "quatern_b",
        "qoffset_x",
    ):
        assert np.array_equal(written.header[key], image.header[key])


def test_each_format_gets_a_mask_of_its_own_kind(fusefleet, model, tmp_path):
    stored, expected = turned(SCAN, RAS, "LIP"), turned(MASK, RAS, "LIP")[0]
    for name in ("a.nrrd", "b.nhdr", "c.mha", "d.mhd"):
        save(tmp_path / "scans" / name, *stored)
    save_series(tmp_path / "scans/1.2.3", *stored)
    tags = {"axes": "ZYX", "spacing": 2000, "unit": "um"}
    tifffile.imwrite("scans/e.tif", SCAN.T, imagej=True, resolution=(1 / 1000, 1 / 1500), metadata=tags)
    for _ in range(2):
        fusefleet("predict", model, "scans", "--out", "masks")
    scan = sitk.ReadImage("scans/a.nrrd")
    for name in ("a.nrrd", "b.nhdr", "c.mha", "d.mhd", "1.2.3.nii.gz"):
        mask = sitk.ReadImage(f"masks/{name}")
        assert np.array_equal(sitk.GetArrayFromImage(mask).T, expected) and mask.IsSameImageGeometryAs(scan)
    with tifffile.TiffFile("masks/e.tif") as file:
        assert np.array_equal(file.asarray(), MASK.T) and file.imagej_metadata["spacing"] == 2000
        assert file.pages.first.resolution == pytest.approx((1 / 1000, 1 / 1500))


def test_nothing_of_the_user_s_is_written_over_and_a_bad_scan_stops_no_other(fusefleet, model, tmp_path):
    drawn = (tmp_path / "d/masks/case0.nii.gz").read_bytes()
    assert "fusefleet did not write it" in fusefleet("predict", model, "d/images", "--out", "d/masks", status=2).err
    assert "would take its place" in fusefleet("predict", model, "d/images", "--out", "d/images", status=2).err
    assert (tmp_path / "d/masks/case0.nii.gz").read_bytes() == drawn
    save(tmp_path / "scans/a.nii", np.where(SCAN > 0, SCAN, np.nan))
    (tmp_path / "scans/b.nii").write_text("no scan")
    save(tmp_path / "scans/c.nii", SCAN)
    said = fusefleet("predict", model, "scans", "--out", "masks", status=2).err
    assert "scans/a.nii: it holds NaN" in said and "scans/b.nii: it is not a NIfTI file" in said
    assert [path.name for path in (tmp_path / "masks").iterdir()] == ["c.nii"]


def test_channel_files_are_one_case_in_prediction_too(fusefleet, tmp_path):
    for number, channel in product(range(2), range(2)):
        scan, mask = anatomy(number)
        save(tmp_path / f"d/imagesTr/c{number}_{channel:04}.nii.gz", scan * (1 - channel))
        save(tmp_path / f"d/labelsTr/c{number}.nii.gz", mask)
    model = threshold_model(job_on(tmp_path / "d", normalise="dataset"), tmp_path / "model.h5")
    fusefleet("predict", model, "d/imagesTr/c1_0001.nii.gz", "d/imagesTr/c1_0000.nii.gz", "--out", "masks")
    assert np.array_equal(nibabel.load("masks/c1.nii.gz").dataobj, mask)
    (tmp_path / "d/imagesTr/c0_0001.nii.gz").unlink()
    assert "c0_0001.nii.gz is missing" in fusefleet("predict", model, "d/imagesTr", "--out", "masks", status=2).err


def test_evaluate_gives_dice_and_surface_distance_for_each_case_and_class(fusefleet, model, tmp_path):
    truth = np.where(MASK == 4, 0, MASK)
    truth[MASK == 1] = 0
    truth[np.roll(MASK == 1, 1, axis=2)] = 1  # one slice of its three, which is 2 mm
    save(tmp_path / "test/images/=a.nii", SCAN), save(tmp_path / "test/masks/=a.nii", truth)
    rows = list(csv.reader(io.StringIO(fusefleet("evaluate", model, "test", "--csv").out)))
    assert rows == [
        ["case", "class", "dice", "hd95"],
        ["images/=a.nii", "1", str(2 / 3), "2.0"],
        ["images/=a.nii", "2", "1.0", "0.0"],
        ["images/=a.nii", "4", "0.0", ""],
    ]
    scores = json.loads(fusefleet("evaluate", model, "test", "--json").out)
    assert scores["case_dice"] == pytest.approx(5 / 9) and scores["classes"][1]["hd95"] == 2
    assert "hd95" in fusefleet("evaluate", model, "test").out


def test_the_surface_distance_agrees_with_distance_maps():
    noise, spacing = np.random.default_rng(0).normal(size=(2, 14, 15, 16)), (3, 0.7, 1)
    masks = [ndimage.gaussian_filter(one, 2) > 0.03 for one in noise]
    a, b = (mask ^ ndimage.binary_erosion(mask) for mask in masks)
    directed = [np.percentile(ndimage.distance_transform_edt(~to, spacing)[of], 95) for of, to in ((a, b), (b, a))]
    assert hd95(*masks, spacing) == pytest.approx(max(directed))


def test_python_onnx_and_the_dashboard_s_slices_give_the_same_mask(fusefleet, model, tmp_path):
    path = save(tmp_path / "a.nii", *turned(SCAN, RAS, "LPS"))
    with Model(model) as loaded:
        from_file, from_array = (loaded.predict(one)[0]["mask"] for one in (path, SCAN.T))
    assert np.array_equal(from_file, MASK.T[:, ::-1, ::-1]) and np.array_equal(from_array, MASK.T)
    fusefleet("export", model, "--to", "a.onnx")
    patch = np.pad(SCAN.T[2:6, :, :8], ((0, 0), (0, 2), (0, 0)))
    (logits,) = onnxruntime.InferenceSession("a.onnx").run(None, {"image": np.float32(patch)[None, None]})
    assert np.array_equal(np.array([0, *VALUES])[logits[0].argmax(axis=0)][:, :10], MASK.T[2:6, :, :8])
    assert "one patch" in fusefleet("export", model, "--to", "b.onnx", "--any-size", status=2).err
    saved = read_checkpoint(model)
    drawing, absent = case_overlays(saved, saved.spec.data, ["images/case1.nii.gz", "gone.nii"])
    assert absent is None and [one["number"] for one in drawing["slices"]] == list(range(1, 9))
    assert all(one["masks"]["truth"] == one["masks"]["predicted"] for one in drawing["slices"])


def test_a_model_file_for_volumes_keeps_its_patch_and_its_spacing(model, tmp_path):
    job = job_on(pairs(tmp_path / "finer", values=VALUES, affine=RAS @ np.diag([1, 1, 0.5, 1])), {"file": str(model)})
    assert job.data.preprocessing == read_checkpoint(model).preprocessing
    assert job.data.train.images.sizes(np.arange(1)).tolist() == [[4, 10, 12]]


def scorer_of(size, logits_of, capacity=2):
    images = np.zeros((capacity, *size, 1), np.float32)
    return SimpleNamespace(
        images=images,
        labels=np.zeros(images.shape[:4], np.int32),
        evaluate=lambda count: SimpleNamespace(logits=logits_of(images[:count])),
    ), Preprocessing(input_shape=(1, *size), scale=1, mean=(0,), std=(1,))


@pytest.mark.parametrize("score_bytes", [1 << 30, 3000])
@pytest.mark.parametrize("own", [(19, 13, 11), (31, 6, 20), (4, 26, 11)])
def test_windows_are_blended_by_gaussian_weights_and_resampled_back(own, score_bytes):
    random, size = np.random.default_rng(0), (6, 8, 4)
    voxels, by_place = random.normal(size=(19, 13, 11, 1)).astype(np.float32), random.normal(size=(*size, 2))
    scorer, rule = scorer_of(size, lambda images: np.float32(images * [1, -1] + by_place))
    bells = [np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (side / 8)) ** 2) for side in size]
    weight, sums, weights = np.einsum("i,j,k", *bells)[..., None], np.zeros((19, 13, 11, 2)), np.zeros((19, 13, 11, 1))
    for corner in product(*map(window_starts, voxels.shape, size)):
        box = tuple(slice(start, start + side) for start, side in zip(corner, size, strict=True))
        sums[box] += weight * (voxels[box] * [1, -1] + by_place)
        weights[box] += weight
    lead = (sums / weights) @ [-1, 1]
    lead = ndimage.zoom(lead, np.divide(own, lead.shape), order=1, mode="nearest", grid_mode=True)
    assert np.array_equal(predict_mask(scorer, rule, voxels, own, 2, score_bytes=score_bytes), lead > 0)


def test_many_classes_are_predicted_within_the_stated_memory():
    """The scores of this whole volume would take 59 MiB."""
    truth = np.random.default_rng(0).integers(0, 100, (68, 48, 48)).astype(np.uint8)
    scorer, rule = scorer_of((8, 8, 8), lambda images: np.float32(images == np.arange(100)), capacity=1)
    voxels = np.float32(truth)[..., None]
    predict_mask(scorer, rule, voxels[:9, :9, :9], (9, 9, 9), 100, score_bytes=1 << 19)  # compiles
    tracemalloc.start()
    mask, peak = (
        predict_mask(scorer, rule, voxels, truth.shape, 100, score_bytes=2 << 20),
        tracemalloc.get_traced_memory()[1],
    )
    tracemalloc.stop()
    assert np.array_equal(mask, truth) and peak < 3 << 20


def test_an_upload_trains_and_the_route_answers_with_the_scan_s_own_format(tmp_path):
    with service(tmp_path) as server:
        server.client.upload("scans", pairs(tmp_path / "d", count=4))
        train = {"steps": 60, "batch_size": 2, "reproducible": True, "optimizer": {"name": "adam", "lr": 0.2}}
        spec = {
            "model": HEAD,
            "data": {"path": "scans", "task": "segmentation"},
            "train": train,
            "fleet": {"threads": 1},
        }
        job = stopped(server.client, server.client.submit(spec))
        assert job.state == "succeeded" and job.spec["data"]["spacing"] == [2, 1.5, 1], job.error
        scan, mask = anatomy(9)
        reply = server.http.post(f"/v1/jobs/{job.id}/predict", content=save(tmp_path / "a.mha", scan).read_bytes())
        (tmp_path / "b.mha").write_bytes(base64.b64decode(reply.json()["mask"]))
        assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "b.mha")).T, mask)
        reply = server.http.post(f"/v1/jobs/{job.id}/predict", content=b"\x89PNG")
        assert reply.status_code == 422 and "a whole scan" in reply.text


@pytest.mark.long
def test_from_a_folder_of_scans_to_masks(fusefleet, tmp_path):
    pairs(tmp_path / "d", count=8, shape=(16, 12, 8), names=("imagesTr", "labelsTr"), values=VALUES)
    flags = "--data", "d", "--arch", "unet3d", "--out", "run", "--set", "train.reproducible=true"
    flags += "--set", "fleet.threads=1"
    fusefleet("train", *flags, "--set", "train.steps=200")
    fusefleet("train", *flags, "--set", "train.steps=300", "--resume")
    saved = read_checkpoint(tmp_path / "run/best.h5")
    scores = json.loads(fusefleet("evaluate", "run/best.h5", "d", "--split", "val", "--json").out)
    assert scores["case_dice"] == pytest.approx(saved.metrics["case_dice"]) and scores["case_dice"] > 0.9
    scan, mask = anatomy(9, (16, 12, 8), VALUES)
    fusefleet("predict", "run/best.h5", save(tmp_path / "scans/a.nii.gz", scan).parent, "--out", "masks")
    assert (np.asarray(nibabel.load("masks/a.nii.gz").dataobj) == mask).mean() > 0.99
    more = "--weights", "run/best.h5", "--set", "train.steps=2", "--set", "fleet.ranks=2", "--set", "fleet.threads=1"
    fusefleet("train", "--data", "d", "--out", "tuned", "--set", "train.reproducible=true", *more)
    assert read_checkpoint(tmp_path / "tuned/best.h5").metrics["case_dice"] > 0.8


@pytest.mark.long
def test_amounts_are_learnt_from_whole_volumes(fusefleet, tmp_path):
    for number in range(24):
        save(tmp_path / "d" / f"{number}.nii", anatomy(number, values=[1])[0] + np.int16(10 * number))
    (tmp_path / "d/t.csv").write_text("scan,age\n" + "".join(f"{n}.nii,{20.5 + 2 * n}\n" for n in range(24)))
    keys = "train.reproducible=true", "fleet.threads=1", "data.val_fraction=0"
    fusefleet("train", "--data", "d/t.csv", "--out", "run", *(f"--set={key}" for key in keys))
    assert json.loads(fusefleet("evaluate", "run/model.h5", "d/t.csv", "--json").out)["r2"] > 0.8


@pytest.mark.long
def test_whole_volumes_are_classified(fusefleet, tmp_path):
    for number in range(16):
        save(
            tmp_path / "d" / ("ill" if number % 2 else "well") / f"{number}.nii",
            anatomy(number, values=[1] * (number % 2))[0],
        )
    fusefleet("train", "--data", "d", "--out", "run", "--set", "train.reproducible=true", "--set", "fleet.threads=1")
    answer = json.loads(
        fusefleet("predict", "run/model.h5", save(tmp_path / "a.nii", anatomy(99, values=[1])[0]), "--features").out
    )
    assert answer["label"] == "ill" and len(answer["features"]) == 32
    assert json.loads(fusefleet("evaluate", "run/model.h5", "d", "--json").out)["accuracy"] == 1
