"""Sweeps and sharing, in the browser."""

import pytest
from playwright.sync_api import expect

from tests.api.harness import service, stopped, tiny_spec

SECTION = "sweep:\n  parameters:\n    train.optimizer.{}: {{grid: [1e-9, 0.1, 1e-4]}}\n  metric: loss"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("sweeps")) as running:
        yield running


def test_a_sweep_starts_from_a_job_and_shows_its_trials_curves_and_scores(server, page, visit):
    job = stopped(server.client, server.client.submit(tiny_spec(steps=32, name="<b>base</b>")))
    visit(f"jobs/{job.id}")
    page.get_by_role("button", name="Sweep", exact=True).click()
    expect(page.get_by_role("button", name="Share")).to_have_count(0)  # nobody else is there
    page.refusals.append(422)
    page.get_by_label("The search").fill(SECTION.format("rate"))
    page.get_by_role("button", name="Start the sweep").click()
    expect(page.get_by_role("alert")).to_contain_text("sweep.parameters.train.optimizer.rate")
    page.get_by_label("The search").fill(SECTION.format("lr"))
    page.get_by_role("button", name="Start the sweep").click()
    expect(page.get_by_text("3 of 3 trials have ended")).to_be_visible()
    expect(page.get_by_role("heading", level=1)).to_have_text("<b>base</b> (2)")

    first_cells = page.get_by_role("table", name="Trials").locator("tbody td:first-child")
    expect(first_cells).to_have_text(["#1 best", "#2", "#0"])
    for order in (["#0", "#2", "#1 best"], ["#1 best", "#2", "#0"]):
        page.get_by_role("button", name="train.optimizer.lr").click()
        expect(first_cells).to_have_text(order)
    dots = page.get_by_role("region", name="against train.optimizer.lr").get_by_role("link")
    expect(dots).to_have_count(3)
    boxes = [dot.bounding_box() for dot in dots.all()]
    assert boxes[0]["x"] < boxes[1]["x"] < boxes[2]["x"] and boxes[1]["y"] > boxes[0]["y"]
    expect(page.get_by_role("region", name="Loss", exact=True).locator(".label")).to_have_text(["#1", "#2", "#0"])
    dots.nth(1).click()
    page.get_by_role("link", name="a trial of a sweep").click()
    page.get_by_role("button", name="Delete").click()
    page.get_by_role("button", name="Delete the sweep").click()
    expect(page.get_by_role("heading", name="No sweeps yet")).to_be_visible()


def test_a_shared_job_is_shown_to_a_viewer_without_its_controls(server, page, visit):
    viewer = server.client.create_user("grace", "viewer")
    job, hidden = (
        server.client.submit(tiny_spec(name=name, fleet={"launcher": "external"})) for name in ("ours", "mine")
    )
    visit(f"jobs/{job.id}")
    page.reload()
    page.get_by_role("button", name="Share").click()
    page.get_by_label("Users").fill("grace")
    page.get_by_role("dialog").get_by_role("button", name="Share").click()
    expect(page.get_by_text("ours is shared with grace.")).to_be_visible()

    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Or paste the token").fill(viewer.token)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_text("admin's")).to_be_visible()
    expect(page.locator("#who")).to_have_text("grace")
    expect(page.locator(".heading").locator("button:visible, a:visible")).to_have_count(0)
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.locator("a.name")).to_have_text(["ours"])
    page.refusals.append(404)
    page.goto(f"{server.url}/#/jobs/{hidden.id}")
    expect(page.get_by_role("heading", name="No such job")).to_be_visible()
