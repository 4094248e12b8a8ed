"""Segmentation in the dashboard, from an upload to its overlays."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from safetensors.numpy import save_file

from fusefleet.configs.document import parse_document
from fusefleet.trainer.inspection.first_spec import first_spec
from fusefleet.trainer.scoring.thumbnails import overlays
from tests.api.harness import service, stopped, tiny_spec, write_data

LONG_NAME = "a_scene_with_a_very_long_name_that_would_never_fit_on_one_line_of_a_caption_0001.png"
ORANGE = [255, 140, 26, 255]
LAYERS = [{"name": "head", "op": "conv", "filters": "classes", "kernel": 1}]


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with service(tmp_path_factory.mktemp("masks")) as running:
        yield running


def scene(columns):
    """White in that many columns from the left."""
    return np.broadcast_to(255 * (np.arange(16) < columns), (16, 16)).astype(np.uint8)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Each mask is its image, but for one that has 12 white columns where its image has 4."""
    top = tmp_path_factory.mktemp("scenes")
    pairs = {f"train/{{}}/{n}.png": (n, n) for n in range(5, 13)} | {f"val/{{}}/{LONG_NAME}": (4, 12)}
    for path, widths in pairs.items():
        for kind, columns in zip(("images", "masks"), widths, strict=True):
            (file := top / path.format(kind)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(scene(columns)).save(file)
    return top


@pytest.fixture(scope="module")
def job(server, scenes):
    """Another upload has since taken its data's name."""
    server.client.upload("scenes", scenes)
    data = {"path": "scenes", "task": "segmentation", "image_size": 16}
    job = stopped(server.client, server.client.submit(tiny_spec(steps=20, model={"layers": LAYERS}, data=data)))
    assert job.state == "succeeded", job.error
    Image.fromarray(scene(1)).save(scenes / "val" / "images" / LONG_NAME)
    server.client.upload("scenes", scenes)
    return job


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2]))))


def painted(columns):
    return (scene(columns)[..., None] > 0) * np.array(ORANGE)


def saved_by(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return np.asarray(Image.open(download.value.path()))


def test_a_mistake_shows_both_masks_over_the_image_that_the_job_saw(page, visit, job):
    page.set_viewport_size({"width": 360, "height": 700})
    visit(f"jobs/{job.id}/evaluation")
    assert (pixels(page.get_by_role("img", name="True:")) == painted(12)).all()
    assert (pixels(page.get_by_role("img", name="Predicted:")) == painted(4)).all()
    assert (pixels(page.locator(".overlay img").first).reshape(16, 16, -1)[..., 0] == scene(4)).all()
    expect(page.get_by_role("list", name="Legend").get_by_role("listitem")).to_have_count(2)
    expect(page.get_by_role("region", name="Scores")).to_contain_text("Foreground Dice50.0%")
    expect(page.get_by_role("table", name="Images")).to_contain_text(f"{LONG_NAME}50.0%")
    expect(caption := page.locator("figcaption")).to_contain_text(LONG_NAME)
    assert caption.evaluate("it => [it, ...it.children].every(part => part.scrollWidth <= it.clientWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.get_by_role("button", name="Enlarge sample").click()
    assert pixels(page.get_by_role("img", name="Wrong pixels"))[0, :, 3].nonzero()[0].tolist() == list(range(4, 12))
    expect(page.get_by_role("table", name="Shares").locator("tbody tr").last).to_contain_text("75.0%25.0%")
    page.get_by_label("Opacity").fill("1")
    shares = (saved_by(page, "Save the picture")[280] == ORANGE).all(axis=1).sum() / 512
    assert shares == 0.75 + 0.25


@pytest.mark.long
def test_a_prediction_lies_over_its_image_and_its_mask_can_be_saved(page, visit, job, scenes):
    visit(f"jobs/{job.id}/predict")
    expect(zone := page.locator(".drop")).to_be_visible()
    zone.locator("input").set_input_files(scenes / "train" / "images" / "7.png")
    assert (pixels(page.get_by_role("img", name="Predicted:")) == painted(7)).all()
    assert (saved_by(page, "Save the mask") == scene(7)).all()


def test_samples_of_arrays_get_overlays_too(server, job, tmp_path):
    np.savez(tmp_path / "a.npz", **{"train/images": [scene(4), scene(8)], "train/labels": [scene(12), scene(8)]})
    spec = tiny_spec(data={"path": str(tmp_path / "a.npz"), "task": "segmentation"})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    (tmp_path / "samples.json").write_text('["0", "2"]')
    server.client.download(job.id, "best", tmp_path / "model.h5")
    first, absent = overlays(tmp_path)
    assert ([(entry["truth"], entry["predicted"]) for entry in first["legend"]], absent) == (
        [(0.25, 0.75), (0.75, 0.25)],
        None,
    )


@pytest.mark.long
def test_train_on_it_offers_segmentation_for_masks_and_check_says_what_it_found(page, visit, job):
    visit("datasets")
    page.get_by_role("link", name="Train on it").click()
    expect(page.get_by_label("Spec")).to_have_value(
        re.compile("arch: unet.*path: scenes.*task: segmentation", re.DOTALL)
    )
    page.get_by_role("button", name="Check").click()
    expect(page.get_by_role("table", name="Found in the data")).to_contain_text("mask_values")


def test_a_first_spec_suits_arrays_tables_and_weights(tmp_path):
    def spec_for(name):
        return parse_document(first_spec(tmp_path / name, name))

    write_data(tmp_path / "arrays.npz").rename(tmp_path / "arrays")
    assert spec_for("arrays")["data"]["path"] == "arrays"
    (tmp_path / "table").mkdir()
    for name in "ab":
        Image.fromarray(scene(3)).save(tmp_path / "table" / f"{name}.png")
    (tmp_path / "table" / "labels.csv").write_text("path,label\na.png,cat\nb.png,dog\n")
    assert spec_for("table")["data"]["path"] == "table/labels.csv"
    save_file({"fc.weight": np.ones((2, 2), np.float32)}, tmp_path / "weights")
    assert spec_for("weights")["model"]["weights"] == "weights"
