"""The dialog that resumes a job, on a job that rolls back twice and then stops early."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from fusefleet.cli.jobs import training
from tests.api.harness import problem, service, stopped, tiny_spec, until


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with service(tmp_path_factory.mktemp("resuming")) as running:
        yield running


@pytest.fixture(scope="module")
def job(server):
    """Its rate of 1e12 makes weights that overflow, until two rollbacks have brought it down to 1e-14."""
    arrays = {"images": np.full((4, 1, 1), 1e25, np.float32), "labels": np.array([0, 1, 0, 1])}
    np.savez(
        server.data / "large.npz", **{f"{split}/{key}": arrays[key] for split in ("train", "val") for key in arrays}
    )
    spec = tiny_spec(path="large.npz", guard={"lr_factor": 1e-13})
    spec["model"] = {"layers": [{"name": "fc", "op": "linear", "features": "classes"}]}
    spec["train"] |= {"steps": 100, "batch_size": 4, "log_every": 1, "early_stopping": {"patience": 2}}
    spec["train"] |= {"optimizer": {"lr": 1e12}, "schedule": {"name": "constant", "warmup_steps": 0}}
    job = stopped(server.client, server.client.submit(spec))
    assert (job.state, job.step < 100) == ("succeeded", True), job.error
    return job


def open_dialog(page, visit, job):
    visit(f"jobs/{job.id}")
    page.get_by_role("button", name=re.compile("Train longer|Resume")).click()
    return page.get_by_role("dialog")


def test_a_resume_that_could_take_no_step_is_refused(server, job):
    assert "stopped early" in problem(server.http.post(f"/v1/jobs/{job.id}/resume"), 409)
    said = []  # `train --resume` may be run any number of times, so there it is no error
    assert training._resume(server.client, job, job.spec, SimpleNamespace(say=said.append))[0] == job
    assert "stopped early" in said[0]


def test_back_stops_a_resume_that_is_being_checked(page, visit, server, job, checks):
    dialog = open_dialog(page, visit, job)
    dialog.get_by_role("button", name="Resume").click()
    until(lambda: checks.begun)
    with page.expect_event("requestfailed"):
        dialog.get_by_role("button", name="Back").click()
    until(lambda: checks.ended)  # although it was never let go
    assert server.client.job(job.id) == job


def test_train_longer_goes_on_at_half_the_rate_in_use_and_history_says_so(page, visit, server, job):
    dialog = open_dialog(page, visit, job)
    expect(dialog).to_contain_text("2 rollbacks lowered it from the spec's 1e12")
    rate = dialog.get_by_label("Learning rate")
    assert float(rate.input_value()) == pytest.approx(job.metrics["lr"], rel=1e-9, abs=0)
    rate.fill(str(half := float(rate.input_value()) / 2))
    expect(dialog.get_by_label("Patience")).to_have_value("4")
    page.keyboard.press("Enter")
    expect(dialog).to_be_hidden()
    longer = stopped(server.client, job)
    page.poll_now()
    expect(page.get_by_role("table", name="History")).to_contain_text("early_stopping.patience was 2 and is now 4")
    assert (longer.state, longer.step > job.step, longer.metrics["lr"]) == ("succeeded", True, half)
    assert server.http.get(f"/v1/dashboard/jobs/{job.id}/course").json()["lr_factor"] == 1
