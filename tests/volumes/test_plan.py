"""The plan that follows from the data, and the patches that it gives."""

import json
from dataclasses import replace

import numpy as np
import pytest
import yaml
from PIL import Image

from fusefleet.configs.errors import InputError
from fusefleet.configs.planned_models import plan_levels
from fusefleet.trainer.data.volumes import planning
from fusefleet.trainer.data.volumes.listing import array_scan
from fusefleet.trainer.inspection.first_spec import first_spec
from fusefleet.trainer.scoring.ensemble import flips_for
from tests.trainer.photos import PUBLIC, needs_public_images
from tests.volumes.scans import anatomy, batch, job_on, pairs, save

CUBIC = np.eye(4)


def planned(fusefleet, folder, *flags):
    return yaml.safe_load(fusefleet("init", "--data", folder, "--to", "-", *flags).out)


def header(shape, spacing):
    return replace(array_scan(np.zeros((1, 1, 1, 1)), "a"), stored_shape=shape, stack_spacing=spacing)


def test_thick_slices_are_not_pooled_until_the_other_axes_have_caught_up():
    levels = plan_levels((20, 192, 192), (5, 0.7, 0.7), 16)
    assert [level.stride for level in levels] == [(1, 1, 1), (1, 2, 2), (1, 2, 2), (2, 2, 2), (2, 2, 2), (1, 2, 2)]
    assert [level.kernel[0] for level in levels] == [1, 1, 3, 3, 3, 3]
    assert [level.filters for level in levels] == [16, 32, 64, 128, 256, 256]


def test_the_spacing_is_the_median_but_finer_across_thick_slices():
    assert planning.plan_spacing([header((90, 99, 99), (z, 1, x)) for z, x in ((1, 1), (2, 0.8), (3, 0.5))]) == (
        2,
        1,
        0.8,
    )
    assert planning.plan_spacing([header((20, 256, 256), (z, 0.7, 0.7)) for z in (3, 3, 5, 5, 5)]) == (3, 0.7, 0.7)


def test_the_patch_is_about_a_cube_in_mm_and_shrinks_with_the_memory(monkeypatch):
    def patch(shape, spacing, gib):
        monkeypatch.setattr(planning, "read_memory", lambda: gib << 30)
        return planning.plan_patch([header(shape, spacing)], spacing, 3)

    assert patch((900, 512, 512), (1, 1, 1), 64) == (96, 96, 96)
    assert np.prod(patch((900, 512, 512), (1, 1, 1), 2)) <= 64**3
    depth, height, width = patch((40, 512, 512), (5, 0.7, 0.7), 64)
    assert 0.6 < 5 * depth / (0.7 * height) < 1.6 and 0.5 < depth * height * width / 96**3 <= 1


def test_resampling_and_turning_make_no_ghost_labels(tmp_path):
    for number, thickness in enumerate((5, 3, 7)):
        mask = np.zeros((12, 12, 6), np.uint8)
        mask[2:9, 2:9, 1:3], mask[2:9, 2:9, 3:5] = (1, 4) if number else (2, 2)
        for name, voxels in (("images", 50 * np.int16(mask)), ("masks", mask)):
            save(tmp_path / "d" / name / f"{number}.nii", voxels, np.diag([0.7, 0.7, thickness, 1]))
    job = job_on(tmp_path / "d", augment=[{"name": "affine", "degrees": 40}, {"name": "elastic", "p": 1}])
    assert (job.data.classes, job.spec.data.spacing) == (("0", "1", "2", "4"), (5, 0.7, 0.7))
    assert job.data.train.images.sizes(np.arange(3))[:, 0].tolist() == [6, 4, 8]
    labels = batch(job, np.arange(30))[1].reshape(10, 3, *job.data.input_shape[1:])
    assert set(np.unique(labels[:, 1:])) == {-1, 0, 1, 3}
    # Thick slices are only moved within their planes.
    assert not ((labels == 1).any(axis=(3, 4)) & (labels == 3).any(axis=(3, 4))).any()


def test_a_volume_smaller_than_the_patch_is_padded_with_what_counts_for_nothing(tmp_path):
    images, labels = batch(job_on(pairs(tmp_path / "d"), image_size=16))
    scan, mask = anatomy()
    assert np.array_equal(labels[0][labels[0] >= 0], mask.T.ravel()) and not images[labels < 0].any()
    assert images[0][labels[0] >= 0, 0] == pytest.approx(((scan - scan.mean()) / scan.std()).T.ravel(), abs=1e-5)


def test_a_share_of_the_patches_is_centred_on_a_label(tmp_path):
    mask = np.zeros((40, 40, 40), np.uint8)
    mask[30, 9, 20] = 1
    save(tmp_path / "d/images/a.nii", mask, CUBIC), save(tmp_path / "d/masks/a.nii", mask, CUBIC)
    for share, expected in ((None, 0.33), (0, 0), (1, 1)):
        job = job_on(tmp_path / "d", image_size=4, foreground_share=share)
        assert batch(job, np.arange(300))[1][:, 2, 2, 2].mean() == pytest.approx(expected, abs=0.06)
    assert len(job.samples) == 1000


def test_a_mask_moves_with_its_scan_and_a_sample_does_not_depend_on_its_batch(tmp_path):
    moves = ["flip", "vflip", "dflip", "rot90", "affine", {"name": "elastic", "strength": 0.1}]
    keys = {"normalise": "dataset", "mean": 4, "std": 100, "image_size": [8, 12, 12]}
    images, labels = batch(job_on(pairs(tmp_path / "d", values=(1,)), augment=moves, **keys), np.arange(12))
    assert (np.rint(images[..., 0]) == labels)[labels >= 0].mean() > 0.99 and len(np.unique(labels, axis=0)) == 12
    for shade in ("color_jitter", "gamma", "gaussian_blur", "gaussian_noise"):
        job = job_on(tmp_path / "d", augment=[*moves, shade], **keys)
        shaded, same = batch(job, np.arange(12))
        assert np.array_equal(same, labels) and 0 < np.abs(shaded - images).mean() < 0.1
        assert np.array_equal(batch(job, np.array([7]))[0][0], shaded[7])
    with pytest.raises(InputError, match="cutmix is for 2-D images"):
        job_on(tmp_path / "d", augment=["cutmix"])


@pytest.mark.parametrize(("names", "flips"), [(("liver", "spleen"), ["flip"]), (("kidney_left", "RightKidney"), [])])
def test_classes_named_left_and_right_are_not_mirrored(fusefleet, tmp_path, names, flips):
    folder = pairs(tmp_path / "d", labels=dict(enumerate(("background", *names))))
    augment = planned(fusefleet, folder)["data"]["augment"]
    assert [step for step in augment if "flip" in str(step)] == flips
    assert flips_for(job_on(folder, augment=augment).spec.data) == [(), *[(3,)] * len(flips)]
    assert not job_on(folder, {"arch": "unet3d"}).spec.data.augments("flip", "vflip", "dflip")


@pytest.mark.parametrize("ending", [".nii.gz", ".png", ".npz"])
@pytest.mark.parametrize("is_sided", [True, False])
def test_numbered_classes_that_keep_to_their_sides_are_not_mirrored(fusefleet, tmp_path, ending, is_sided):
    masks = np.zeros((12, 16, 16, 16), np.uint8)
    for number, mask in enumerate(masks):
        mask[2:6, 5:11, 5:11], mask[10:14, 6:11, 5:11] = (1, 2) if is_sided or number % 3 else (2, 1)
    scans = masks * 50 + np.arange(12, dtype=np.uint8)[:, None, None, None]
    if ending == ".npz":
        np.savez(tmp_path / "d.npz", images=scans[..., 8].swapaxes(1, 2), masks=masks[..., 8].swapaxes(1, 2))
    for name, volumes in (("images", scans), ("masks", masks)) if ending != ".npz" else ():
        for number, volume in enumerate(volumes):
            (path := tmp_path / "d" / name / f"{number}{ending}").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(volume[..., 8].T).save(path) if ending == ".png" else save(path, volume)
    spec = planned(fusefleet, tmp_path / ("d.npz" if ending == ".npz" else "d"))
    assert ("flip" in spec["data"]["augment"]) != is_sided


def test_init_writes_a_plan_that_can_be_changed_and_check_shows_it(fusefleet, tmp_path):
    folder = pairs(tmp_path / "d", shape=(32, 32, 30), affine=CUBIC)
    spec = planned(fusefleet, folder)
    assert (spec["model"]["arch"], spec["data"]["image_size"], spec["data"]["normalise"]) == (
        "unet3d",
        [32] * 3,
        "zscore",
    )
    assert len(planned(fusefleet, folder, "--set", "data.spacing=[2,2,2]")["model"]["levels"]) == 3
    assert yaml.safe_load(first_spec(folder, "scans"))["data"] == spec["data"] | {"path": "scans"}  # as an upload
    spec["model"]["levels"][1] |= {"kernel": [1, 3, 3], "filters": 24}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    said = fusefleet("check", "spec.yaml", "--sheet", "sheet.png").out
    assert "Plan: patch 32×32×32; batch 2; spacing 1×1×1 mm; normalise zscore" in said and "Expected time" in said
    assert ["1", "1×3×3", "2×2×2", "24"] in map(str.split, said.splitlines())
    red, _, blue = np.asarray(Image.open("sheet.png"), int)[:164, : 3 * 164].T
    assert (np.abs(red - blue) > 60).reshape(3, -1).any(axis=1).all()  # a class's colour, in each of three planes
    graph = job_on(folder, {"arch": "unet3d"}).graph
    assert [(graph[one.node].shape[1], one.loss_weight) for one in graph.outputs] == [(32, 2 / 3), (16, 1 / 3)]


def test_large_images_get_a_plan_of_patches_too(fusefleet, tmp_path):
    mask = np.zeros((600, 700), np.uint8)
    mask[300, 400] = 1
    for name in ("images/a.png", "masks/a.png"):
        (tmp_path / "d" / name).parent.mkdir(parents=True)
        Image.fromarray(mask).save(tmp_path / "d" / name)
    spec = planned(fusefleet, tmp_path / "d")
    assert (spec["model"]["arch"], len(spec["model"]["levels"]), spec["data"]["image_size"]) == (
        "unet2d",
        6,
        [256, 256],
    )
    assert (
        spec["data"]["augment"][0] == "random_crop"
        and len(job_on(model=spec["model"], **spec["data"]).graph.outputs) == 4
    )
    job = job_on(tmp_path / "d", image_size=8, augment=["random_crop"], foreground_share=0.33)
    assert batch(job, np.arange(300))[1][:, 4, 4].mean() == pytest.approx(0.33, abs=0.06)


def test_a_model_for_the_other_kind_of_data_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"holds volumes; for those, set `model.arch: unet3d`"):
        job_on(pairs(tmp_path / "d"), {"arch": "unet2d"})
    np.savez(tmp_path / "a.npz", images=np.zeros((4, 8, 8, 3)), masks=np.zeros((4, 8, 8)))
    with pytest.raises(InputError, match=r"`model.arch: unet3d` is for volumes"):
        job_on(tmp_path / "a.npz", {"arch": "unet3d"})


@needs_public_images
def test_evaluations_are_rarer_where_flips_double_their_work(fusefleet):
    def every(*flags):
        return planned(fusefleet, PUBLIC / "Task04_Hippocampus", "--arch", "unet3d", *flags)["train"]["eval_every"]

    assert every("--set=train.batch_size=4") == 2 * every("--set=train.batch_size=4", "--set=train.tta=false")


@needs_public_images
def test_the_hippocampus_gets_the_patch_that_nnunet_gives_it(fusefleet):
    spec = planned(fusefleet, PUBLIC / "Task04_Hippocampus", "--arch", "unet3d")
    assert (spec["data"]["image_size"], spec["data"]["spacing"], len(spec["model"]["levels"])) == (
        [40, 56, 40],
        [1] * 3,
        4,
    )


@pytest.mark.long
def test_images_with_masks_learn_by_their_plan(fusefleet, tmp_path):
    for number in range(8):
        for name, voxels in zip(("images", "masks"), anatomy(number, (16, 16, 8)), strict=True):
            (tmp_path / "d" / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(voxels[..., 3])).save(tmp_path / "d" / name / f"{number}.png")
    keys = "train.steps=150", "train.reproducible=true", "fleet.threads=1", "data.val_fraction=0"
    assert "unet2d" in fusefleet("train", "--data", "d", "--out", "run", *(f"--set={key}" for key in keys)).err
    assert json.loads(fusefleet("evaluate", "run/model.h5", "d", "--json").out)["case_dice"] > 0.9
