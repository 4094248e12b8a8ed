"""The figures of made-up jobs: many of them, of different lengths, and with a coordinator that hangs."""

import json
import re
import threading
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from fusefleet.api.scheduling.scheduler import Scheduler
from fusefleet.api.storage.record import Record
from fusefleet.configs.replies import Job, State
from fusefleet.configs.spec import validate_spec
from tests.api.harness import PATIENCE_S, service, tiny_spec

OLDEST = "Données ÉTÉ"


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with service(tmp_path_factory.mktemp("figures")) as running:
        yield running


@pytest.fixture(scope="module")
def store(server):
    """The running coordinator's own, with 130 jobs. The two oldest wait for fleets that nobody starts."""
    found, get = [], Scheduler.get
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scheduler, "get", lambda self, job_id: found.append(self._store) or get(self, job_id))
        server.http.get("/v1/jobs/none")
    for name, state in [(OLDEST, "queued"), ("next", "queued"), ("old", "failed"), *[("filler", "succeeded")] * 127]:
        add(found[0], name, state)
    return found[0]


def add(store, name, state, **fields):
    spec = validate_spec(tiny_spec(name=name, fleet={"launcher": "external"})).model_dump(
        mode="json", exclude_none=True
    )
    job_id = f"{sum(store.counts().values()):04}abcdef00"
    job = Job(
        id=job_id, name=name, state=State(state), spec=spec, total_steps=100, created_at=datetime.now(UTC), **fields
    )
    store.add(Record(job=job))
    return job


@pytest.fixture(scope="module")
def twins(server, store):
    """Of 30 and of 100 steps, and of one name. The short one's loss is the lower at each step that it has."""
    jobs = []
    for steps, start in ((30, 150), (100, 160)):
        jobs.append(job := add(store, "twin", "succeeded", step=steps, seconds_trained=125, metrics={"loss": steps}))
        events = [{"type": "step", "step": n, "loss": start - n + 8 * (n % 2)} for n in range(1, steps + 1)]
        events += [{"type": "eval", "step": n, "loss": n / 100} for n in range(25, steps + 1, 25)]
        (run := server.home / "jobs" / job.id / "run").mkdir(parents=True)
        (run / "events.jsonl").write_text("".join(json.dumps({"seq": 1} | event) + "\n" for event in events))
    return jobs


def point_at(page, share):
    plot = page.get_by_role("region", name="Loss").locator(".u-over")
    box = plot.bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + 50)


def test_search_counts_and_filters_reach_the_oldest_jobs(page, visit, store):
    visit("jobs")
    total = sum(store.counts().values())
    counts = [f"All {total}", "Active 2", f"Succeeded {total - 3}", "Failed 1", "Stopped 0"]
    expect(filters := page.get_by_role("group", name="State").get_by_role("button")).to_have_text(counts)
    expect(names := page.locator("tbody a.name")).to_have_count(100)
    assert names.all_inner_texts()[:2] == [OLDEST, "next"]
    page.get_by_role("button", name="Show more jobs").click()
    expect(names).to_have_count(total)
    for name, wanted in (("Failed", ["old"]), ("Active", [OLDEST, "next"])):
        page.get_by_role("button", name=name).click()
        expect(names).to_have_text(wanted)
    page.get_by_role("button", name="All").click()
    page.get_by_role("searchbox").fill("TINY.npz été")
    expect(names).to_have_text([OLDEST])
    expect(filters).to_have_text(["All 1", "Active 1", "Succeeded 0", "Failed 0", "Stopped 0"])
    page.get_by_role("searchbox").fill("%")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.get_by_role("searchbox").clear()


def test_the_focus_stays_on_a_row_that_moves(page, visit, store):
    visit("jobs")
    (link := page.get_by_role("link", name="next", exact=True)).focus()
    record = store.get(link.get_attribute("href").rpartition("/")[2])
    for priority, order in ((1, ["next", OLDEST]), (0, [OLDEST, "next"])):
        store.save(record.with_job(spec=record.job.spec | {"fleet": {"launcher": "external", "priority": priority}}))
        page.poll_now()
        expect(page.locator("tbody tr:nth-child(-n+2) a.name")).to_have_text(order)
        expect(link).to_be_focused()


def test_a_legend_never_passes_off_one_step_as_another(page, visit, twins):
    short, long = (f"twin{job.id[:4]}" for job in twins)
    visit(f"compare/{twins[0].id},{twins[1].id}")
    page.mouse.move(0, 0)
    entries = page.get_by_role("region", name="Loss").locator(".legend > span")
    expect(entries).to_have_text([f"{short}120at step 30", f"{long}60"])
    point_at(page, 0.8)
    expect(entries).to_have_text(["step 80", f"{short}–", f"{long}80"])
    point_at(page, 0.2)
    expect(entries).to_have_text(["step 20", f"{short}130", f"{long}140"])

    visit(f"jobs/{twins[1].id}")
    expect(page.get_by_role("region", name="Summary")).to_contain_text("trained for 2 min 5 s")
    point_at(page, 0.8)
    expect(entries).to_have_text(["step 80", "training80", "validation0.75at step 75"])


def test_smoothing_does_not_change_with_the_zoom(page, visit, twins):
    visit(f"jobs/{twins[1].id}")
    entries = page.get_by_role("region", name="Loss").locator(".legend > span")
    expect(entries.last).to_contain_text("validation")
    rough = page.get_by_role("region", name="Loss").locator(".u-over").element_handle()
    page.get_by_label("Smooth").fill("0.72")
    expect(page.get_by_text("over 10 steps")).to_be_visible()
    rough.wait_for_element_state("hidden")  # the smoothed chart takes its place
    point_at(page, 0.5)
    expect(entries).to_contain_text(wanted := ["step 50", "training118.5"])
    page.get_by_role("group", name="Loss by step").focus()
    with page.expect_response(re.compile("low=48&")):
        page.keyboard.type("+++++")
    point_at(page, 0.51)
    expect(entries).to_contain_text(wanted)


def test_on_a_phone_compare_shows_every_job(page, visit, twins, store):
    page.set_viewport_size({"width": 360, "height": 700})
    others = [add(store, f"a-job-with-a-rather-long-name-{n}", "succeeded") for n in range(3)]
    visit(f"compare/{','.join(job.id for job in (*twins, *others))}")
    table = page.get_by_role("table", name="Latest results")
    expect(table.get_by_role("row").filter(has_text="Training loss")).to_contain_text("30100")
    edges = table.locator("th, td").evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().right)")
    assert max(edges) <= 360


def test_a_coordinator_that_hangs_gets_the_banner_and_loses_its_forecasts(page, visit, store, monkeypatch):
    job = add(store, "busy", "running", seconds_left=60)
    visit(f"jobs/{job.id}/spec")
    expect(left := page.get_by_text("1 min left")).to_be_visible()
    awake, get = threading.Event(), Scheduler.get
    monkeypatch.setattr(Scheduler, "get", lambda *arguments: awake.wait(PATIENCE_S) and get(*arguments))
    try:
        page.poll_now()
        expect(banner := page.get_by_text("The coordinator does not answer")).to_be_visible()
        expect(left).to_be_hidden()
    finally:
        awake.set()
    expect(banner).to_be_hidden()
    expect(left).to_be_visible()
    visit("hosts")
    store.delete(job.id)
