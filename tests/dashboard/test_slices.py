"""A scan's masks in the dashboard, slice by slice."""

import nibabel
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.api.harness import service, stopped, tiny_spec
from tests.dashboard.test_masks import pixels
from tests.volumes.scans import HEAD, anatomy, save

pytestmark = pytest.mark.long
SCAN, MASK = anatomy(values=(1,))
DRAWN = np.roll(MASK, 1, axis=2)  # the validation mask is off by a slice


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with service(tmp_path_factory.mktemp("slices")) as running:
        yield running


@pytest.fixture(scope="module")
def job(server):
    for split, mask in (("train", MASK), ("val", DRAWN)):
        save(server.data / f"scans/{split}/images/a.nii.gz", SCAN, np.eye(4))
        save(server.data / f"scans/{split}/masks/a.nii.gz", mask, np.eye(4))
    spec = tiny_spec(steps=30, model=HEAD, data={"path": "scans", "task": "segmentation"})
    spec["train"] |= {"optimizer": {"name": "adam", "lr": 0.3}, "eval_every": 30}
    job = stopped(server.client, server.client.submit(spec))
    assert job.state == "succeeded", job.error
    return job


def test_slices_of_a_prediction_lie_beside_those_of_its_mask(page, visit, job):
    visit(f"jobs/{job.id}/evaluation")
    page.get_by_role("button", name="Enlarge sample").click()
    viewer = page.get_by_role("dialog")
    for z in range(8):
        viewer.get_by_label("Slice").fill(str(z))
        expect(viewer).to_contain_text(f"{z + 1} of 8")
        for name, mask in (("True:", DRAWN), ("Predicted:", MASK)):
            assert np.array_equal(pixels(viewer.get_by_role("img", name=name))[..., 3] > 0, mask.T[z, ::-1])


def test_a_dropped_scan_gets_a_mask_that_can_be_saved(page, visit, job, server, tmp_path):
    visit(f"jobs/{job.id}/predict")
    expect(zone := page.locator(".drop")).to_contain_text("NIfTI")
    zone.locator("input").set_input_files(server.data / "scans/val/images/a.nii.gz")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save the mask").click()
    download.value.save_as(saved := tmp_path / download.value.suggested_filename)
    assert saved.name == "a-mask.nii.gz" and np.array_equal(nibabel.load(saved).dataobj, MASK)
