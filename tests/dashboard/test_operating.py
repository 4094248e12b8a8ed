"""Running jobs from the dashboard, and a job of a million steps."""

import re

import pytest
from playwright.sync_api import expect

from fusefleet.configs.yaml12 import to_yaml
from tests.api.harness import ENDLESS, hold_the_queue, service, tiny_spec


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with service(tmp_path_factory.mktemp("operating"), limits={"cores": 1}) as running:
        yield running


def confirm(page, button, verb):
    page.get_by_role("button", name=button, exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name=verb).click()


def test_empty_and_missing_things_say_what_to_do(page, visit):
    page.refusals.append(404)
    visit("jobs")
    page.get_by_role("link", name="Train a first model").click()
    expect(page.get_by_label("Spec")).to_have_value(re.compile("fashion-mnist-sample"))
    visit("jobs/nobody")
    expect(page.get_by_text("Job nobody may have been deleted")).to_be_visible()


def test_a_mistake_is_shown_on_its_line(page, visit):
    page.refusals.append(422)
    visit("new")
    page.get_by_role("link", name="segmentation").click()
    expect(editor := page.get_by_label("Spec")).to_have_value(re.compile("arch: unet"))
    page.get_by_role("button", name="Submit").click()
    expect(page.locator(".line.wrong")).to_contain_text(re.compile("path: scenes.*scenes does not exist"))

    editor.fill(text := "model: {arch: resnet20}\ndata: {builtin: synthetic}\ntrain:\n  epoch: 3\nseed: 1\n")
    expect(page.locator(".line").nth(3)).to_contain_text("did you mean epochs")  # with no button pressed
    page.get_by_role("button", name="Line 4").click()
    page.keyboard.type("0")
    page.reload()
    expect(editor).to_have_value(text.replace("3", "30"))


def test_a_job_is_submitted_watched_cloned_paused_resumed_cancelled_and_deleted(page, visit, server):
    page.refusals.append(404)  # a poll may cross the deletion
    visit("new/recipe/demo")
    page.get_by_label("Spec").fill(to_yaml(tiny_spec(steps=ENDLESS, name="first")))
    page.keyboard.press("Control+Enter")
    state = page.locator(".heading .badge")
    expect(state).to_have_text("running")
    (first,) = server.client.jobs()
    expect(loss := page.get_by_role("region", name="Loss").locator(".legend b").first).to_be_visible()
    expect(loss).not_to_have_text(loss.inner_text())
    page.get_by_role("link", name="logs").click()
    expect(line := page.get_by_role("log").locator("div").last).to_be_in_viewport()
    expect(line).not_to_have_text(line.inner_text())
    expect(line).to_be_in_viewport()

    page.get_by_role("link", name="Clone").click()
    expect(editor := page.get_by_label("Spec")).to_have_value(re.compile("name: first"))
    editor.fill(editor.input_value().replace("name: first (2)", "name: second"))
    page.get_by_role("button", name="Submit").click()
    expect(state).to_have_text("queued")
    second = next(iter(server.client.jobs()))
    assert second.spec == first.spec | {"name": "second"}
    visit("hosts")
    expect(page.get_by_role("region").first).to_contain_text(re.compile("1 of 1 core.*first"))
    visit("jobs")
    rows = ["first.*running.* of 100,000,000 steps.* left", "second.*queued.*#1 in the queue, waiting for free cores"]
    expect(page.locator("tbody tr")).to_have_text([re.compile(row) for row in rows])
    page.get_by_role("link", name="second").click()
    confirm(page, "Delete", "Delete the job")
    expect(page.locator("tbody tr")).to_have_count(1)

    page.get_by_role("link", name="first").click()
    page.get_by_role("button", name="Pause").click()
    expect(state).to_have_text("paused")
    page.get_by_role("button", name="Resume").click()
    page.get_by_label("Learning rate", exact=True).and_(page.locator("input")).fill("0.05")
    page.keyboard.press("Enter")
    expect(page.get_by_role("region", name="Learning rate").locator(".legend b")).to_have_text("0.05")
    confirm(page, "Cancel", "Cancel the job")
    expect(state).to_have_text("cancelled")
    confirm(page, "Delete", "Delete the job")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert list((server.home / "jobs").iterdir()) == []


def test_a_million_steps_reach_the_browser_as_a_thousand_points(page, visit, server, monkeypatch):
    hold_the_queue(monkeypatch)
    job = server.client.cancel(server.client.submit(tiny_spec(steps=10**6)).id)
    (run := server.home / "jobs" / job.id / "run").mkdir(parents=True, exist_ok=True)
    line = '{"seq": %d, "time": 0, "type": "step", "step": %d, "loss": %d, "lr": 0.1, "images_per_s": 900}\n'
    with (run / "events.jsonl").open("w") as file:
        file.writelines(line % (n, n, 77 if n == 500_000 else 1 + n % 2) for n in range(1, 10**6 + 1))

    replies = []
    page.on("response", keep := lambda response: "/curves" in response.url and replies.append(response))
    visit(f"jobs/{job.id}")
    expect(page.get_by_text("Drag across a chart")).to_be_visible()
    whole = replies[-1].json()["step"]
    assert 480 < len(whole["step"]) <= 1000
    assert (whole["step"][-1] > 999_000, max(whole["loss"]["max"]), min(whole["loss"]["min"])) == (True, 77, 1)

    loss = page.get_by_role("region", name="Loss")
    loss.get_by_role("group").focus()
    page.keyboard.type("+" * 18)
    expect(page.get_by_text("Steps 499,998 to 500,002")).to_be_visible()
    for _ in range(300):  # the finer points may still be on their way
        loss.locator(".u-over").hover()
        if loss.locator(".legend").text_content() == "step 500,000training77":
            break
        page.wait_for_timeout(100)
    expect(loss.locator(".legend")).to_have_text("step 500,000training77")
    page.remove_listener("response", keep)
    assert max(int(reply.headers["content-length"]) for reply in replies) < 100_000

    # A loss near the top of float32, some of which a rollback then undoes.
    with (run / "events.jsonl").open("a") as file:
        file.writelines(line % (n, n, 3 * 10**38) for n in range(10**6 + 1, 10**6 + 9))
        file.write('{"seq": 1000009, "time": 0, "type": "resumed", "step": 1000004, "reason": "rollback"}\n')
    page.get_by_label("Log loss").check()
    page.get_by_role("button", name="Whole run").click()
    expect(loss.locator(".legend .label")).to_have_text(["training", "undone"])
    expect(page.get_by_role("table", name="History")).to_contain_text("Went on from step 1,000,004: rollback")
    (run / "events.jsonl").unlink()
