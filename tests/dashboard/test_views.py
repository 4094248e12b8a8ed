"""What the dashboard shows of two finished jobs."""

import base64
import hashlib
import io
import json
import re

import h5py
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.harness import problem, service, stopped, tiny_spec, write_data

NAME = "<script>alert(1)</script>"
DARK, BRIGHT = "<img src=x onerror=alert(2)>", "<script>alert(3)"
TABS = {
    "curves": ".uplot canvas",
    "evaluation": ".gallery img",
    "predict": ".drop",
    "layers": "td code",
    "ranks": ".split",
    "logs": ".log div",
    "checkpoints": "td button",
    "spec": ".line",
}


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with service(tmp_path_factory.mktemp("views")) as running:
        yield running


@pytest.fixture(scope="module")
def photos(server):
    """Dark and bright files. One bright one lies among the dark ones of `val`."""
    random = np.random.default_rng(0)
    for split, count in (("train", 32), ("val", 8)):
        for label, level in ((DARK, 40), (BRIGHT, 200)):
            (folder := server.data / "photos" / split / label).mkdir(parents=True)
            for n in range(count):
                Image.fromarray(random.integers(level - 30, level + 30, (8, 8), np.uint8)).save(folder / f"{n}.png")
    Image.new("L", (8, 8), 222).save(server.data / "photos" / "val" / DARK / "stray.png")
    spec = tiny_spec(name=NAME, data={"path": "photos"})
    spec["train"] |= {"stats_every": 10, "log_every": 1}
    return finished(server, spec)


@pytest.fixture(scope="module")
def poisoned(server):
    """Arrays on two ranks, with a NaN in steps 2, 18 and 34, and a wrong label at sample 5 of `val`."""
    arrays = dict(np.load(write_data(server.data / "poisoned.npz", poison=True)))
    arrays["val/labels"][5] ^= 1
    np.savez(server.data / "poisoned.npz", **arrays)
    return finished(server, tiny_spec(name="poisoned", path="poisoned.npz", ranks=2))


def finished(server, spec):
    job = stopped(server.client, server.client.submit(spec))
    assert job.state == "succeeded", job.error
    return job


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2]))))


def test_a_name_is_text_and_the_list_filters(page, visit, photos, poisoned):
    visit("jobs")
    row = page.get_by_role("row").filter(has_text=NAME)
    expect(row).to_contain_text(re.compile(r"succeeded.*40 of 40 steps.*94\.1%"))
    page.get_by_role("searchbox").fill("POISON")
    expect(page.locator("tbody tr")).to_have_text([re.compile("poisoned")])
    page.get_by_role("button", name="Failed").click()
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.get_by_role("button", name="All").click()
    page.get_by_role("searchbox").clear()
    row.get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(NAME)
    expect(page).to_have_title(f"{NAME} · fusefleet")


def test_the_curves_are_drawn_and_zoom_together(page, visit, photos, server):
    visit(f"jobs/{photos.id}")
    loss, rate = (page.get_by_role("region", name=name, exact=True) for name in ("Loss", "Learning rate"))
    expect(rate.locator(".legend b")).to_have_text("0.1")
    expect(page.get_by_role("region", name="Accuracy").locator(".legend b")).to_have_text("94.1%")
    expect(page.get_by_role("region", name="Images a second").locator(".legend b")).to_have_text(re.compile(r"\d"))
    picture = np.asarray(Image.open(io.BytesIO(loss.locator("canvas").screenshot())).convert("RGB"), int)
    assert (picture[..., 2] - picture[..., 0] > 100).any(axis=0).mean() > 0.8  # the blue line runs across it

    box = loss.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    tenth = next(
        event for event in server.client.events(photos.id) if (event["type"], event.get("step")) == ("step", 10)
    )
    expect(rate.locator(".legend")).to_contain_text("step 10")
    assert float(loss.locator(".legend b").first.inner_text()) == pytest.approx(tenth["loss"], rel=1e-2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    page.mouse.up()
    expect(page.get_by_text("Steps 10 to 20")).to_be_visible()
    page.get_by_label("Log loss").check()
    page.get_by_label("Smooth").fill("0.8")
    loss.locator(".u-over").dblclick()
    expect(page.get_by_text("Drag across a chart")).to_be_visible()
    with page.expect_download() as saved:
        page.get_by_role("button", name="CSV").click()
    assert saved.value.path().read_bytes() == server.http.get(f"/v1/jobs/{photos.id}/metrics").content


def test_jobs_are_overlaid_with_the_differences_of_their_specs(page, visit, photos, poisoned):
    visit("jobs")
    for job in (photos, poisoned):
        page.get_by_label(f"Compare {job.name}").check()
    page.get_by_role("button", name="Compare 2").click()
    expect(page.get_by_role("region", name="Loss").locator(".legend .label")).to_have_text([NAME, "poisoned"])
    rows = page.get_by_role("table", name="Differences").locator("tbody tr")
    keys = {"data.path", "data.shuffle", "train.last_batch", "train.log_every", "train.stats_every", "fleet.ranks"}
    found = tuple(f"data.{key}" for job in (photos, poisoned) for key in job.spec["data"]["found"])
    assert {key for key in rows.locator("code").all_inner_texts() if not key.startswith(found)} == keys
    expect(rows.filter(has_text="fleet.ranks").locator("td")).to_have_text(["fleet.ranks", "1", "2"])


def test_a_mark_on_the_loss_opens_to_rank_layer_and_samples(page, visit, poisoned):
    visit(f"jobs/{poisoned.id}")
    loss = page.get_by_role("region", name="Loss")
    expect(marks := loss.get_by_role("button")).to_have_count(3)
    plot, mark = loss.locator(".u-over").bounding_box(), marks.nth(1).bounding_box()
    assert (mark["x"] + mark["width"] / 2 - plot["x"]) / plot["width"] == pytest.approx(18 / 40, abs=0.01)
    marks.nth(1).click()
    dialog = page.get_by_role("dialog")
    expect(dialog.locator("dd")).to_have_text(["18", "1", "input", "forward", "1 × NaN in images", "skipped the step"])
    expect(dialog.get_by_role("listitem")).to_have_text([str(sample) for sample in range(24, 32)])
    dialog.get_by_role("button", name="Next").click()
    expect(dialog.locator("dd").first).to_have_text("34")


def test_the_confusion_matrix_and_the_worst_mistake_of_a_folder(page, visit, photos, server):
    visit(f"jobs/{photos.id}/evaluation")
    matrix = page.get_by_role("table", name="Confusion matrix")
    expect(matrix.locator("tbody :is(th, td)")).to_have_text([DARK, "8", "1", BRIGHT, "0", "8"])
    expect(page.get_by_role("figure")).to_contain_text(f"{DARK}taken for {BRIGHT}")
    assert (pixels(page.get_by_role("img", name="stray.png")) == 222).all()
    (server.data / "photos").rename(server.data / "moved")  # the pictures are kept
    assert len(server.http.get(f"/v1/dashboard/jobs/{photos.id}/pictures/best").json()) == 1
    (server.data / "moved").rename(server.data / "photos")


def test_the_worst_mistake_of_arrays(page, visit, poisoned, server):
    visit(f"jobs/{poisoned.id}/evaluation")
    page.get_by_label("Checkpoint").select_option("step-40")
    sample = np.load(server.data / "poisoned.npz")["val/images"][5, ..., 0]
    assert np.corrcoef(pixels(page.get_by_role("img", name="Sample 5")).ravel(), sample.ravel())[0, 1] > 0.999
    assert "choose from step-16" in problem(server.http.get(f"/v1/jobs/{poisoned.id}/checkpoints/x/evaluation"), 404)


def test_many_classes_get_a_picture_for_a_matrix_or_else_a_list(page, visit, poisoned, server):
    classes = [{"name": f"c{n}", "index": n, "count": 9, "precision": None, "recall": 1} for n in range(40)]
    details = {"classes": classes, "confusions": [{"label": "c1", "predicted": "c2", "count": 7}], "worst": []}
    path = server.home / "jobs" / poisoned.id / "run" / "evaluations" / "step-32.json"

    def show(matrix):
        path.write_text(json.dumps(details | {"confusion_matrix": matrix}))
        visit("hosts")
        visit(f"jobs/{poisoned.id}/evaluation")
        page.get_by_label("Checkpoint").select_option("step-32")

    show((9 * np.eye(40, dtype=int)).tolist())
    page.get_by_role("img", name="Confusion matrix").hover(position={"x": 15, "y": 15})
    expect(page.get_by_text("c1 taken for c1: 9 (100.0%)")).to_be_visible()
    show(None)
    expect(page.get_by_role("table", name="Commonest confusions").locator("td")).to_have_text(["c1", "c2", "7"])


def test_a_dropped_image_gets_a_prediction(page, visit, photos, server):
    page.refusals.append(422)
    visit(f"jobs/{photos.id}/predict")
    expect(zone := page.locator(".drop")).to_be_visible()
    zone.locator("input").set_input_files({"name": "notes.png", "mimeType": "image/png", "buffer": b"no image"})
    expect(page.get_by_role("alert")).to_contain_text("should be a JPEG")
    script = """bytes => {
        const held = new DataTransfer();
        held.items.add(new File([new Uint8Array(bytes)], "bright.png"));
        return held;
    }"""
    held = page.evaluate_handle(script, list((server.data / "photos" / "val" / BRIGHT / "0.png").read_bytes()))
    zone.dispatch_event("drop", {"dataTransfer": held})
    expect(page.locator(".verdict")).to_have_text(BRIGHT)
    expect(page.get_by_role("img", name="bright.png")).to_have_js_property("naturalWidth", 8)


def test_layer_statistics_by_step_and_tensor(page, visit, photos, poisoned, server):
    visit(f"jobs/{photos.id}/layers")
    page.get_by_label("Tensor").select_option("weight.grad")
    page.get_by_role("slider").press("Home")
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuetext", re.compile("^10?$"))
    first = next(event for event in server.client.events(photos.id) if event.get("layer") == "fc")
    norm = page.get_by_role("row").filter(has_text="fc").locator("td").nth(4).inner_text()
    assert float(norm) == pytest.approx(first["tensors"]["weight.grad"]["norm"], rel=1e-2)
    visit(f"jobs/{poisoned.id}/layers")
    expect(page.get_by_text("train.stats_every")).to_be_visible()


def test_compute_and_waiting_and_logs_by_rank(page, visit, poisoned):
    visit(f"jobs/{poisoned.id}/ranks")
    rows = [re.compile(f"pid {rank.pid}.* ms.* ms.*%") for rank in poisoned.ranks]
    assert len(rows) == 2
    expect(page.get_by_role("table", name="Compute against waiting").locator("tbody tr")).to_have_text(rows)
    page.get_by_role("link", name="logs").click()
    expect(log := page.get_by_role("log")).to_contain_text("rank 0 of 2")
    page.get_by_label("Rank", exact=True).select_option("1")
    expect(log).to_contain_text("rank 1 of 2")
    expect(log).not_to_contain_text("rank 0 of 2")
    page.get_by_role("searchbox").fill("blowup:")
    expect(log.locator("div:visible")).to_have_count(3)
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download").click()
    assert "rank 1 of 2" in saved.value.path().read_text()


def test_a_checkpoint_downloads_in_each_format(page, visit, poisoned, server):
    visit(f"jobs/{poisoned.id}/checkpoints")
    for label, name in {"ONNX": "onnx", "safetensors": "safetensors", "Text": "txt", "HDF5": "h5"}.items():
        with page.expect_download() as saved:
            page.get_by_role("button", name=f"Download step-40 as {label}").click()
        assert saved.value.suggested_filename == f"step-40.{name}"
        etag = server.http.head(f"/v1/jobs/{poisoned.id}/checkpoints/latest?format={label.lower()}").headers["ETag"]
        assert hashlib.sha256(saved.value.path().read_bytes()).hexdigest() in etag
    with h5py.File(saved.value.path()) as file:
        assert file.attrs["step"] == 40


def test_the_keyboard_alone_reaches_a_blowup_and_zooms(page, visit, poisoned):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                assert target.evaluate("element => getComputedStyle(element).outlineStyle") != "none"
                return
        raise AssertionError(f"Tab never reaches {target}")

    visit("jobs")
    tab_to(link := page.get_by_role("link", name="poisoned"))
    for _ in range(2):
        page.wait_for_event("response")
    expect(link).to_be_focused()  # though the list has been drawn again
    page.keyboard.press("Enter")
    tab_to(page.get_by_role("group", name="Loss by step"))
    for key in ("+", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.get_by_text("Steps 0 to 20")).to_be_visible()
    tab_to(mark := page.get_by_role("button", name="Blow-up at step 2"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("8 samples on rank 1")
    page.keyboard.press("Escape")
    expect(mark).to_be_focused()


def test_the_theme_follows_the_system_until_one_is_chosen(page, visit):
    dark, light = "rgb(15, 18, 24)", "rgb(245, 246, 249)"
    visit("hosts")
    expect(body := page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    page.get_by_role("button", name="Light").click()
    page.reload()
    expect(body).to_have_css("background-color", light)
    page.get_by_role("button", name="Dark").click()
    expect(body).to_have_css("background-color", dark)


def test_every_view_fits_a_narrow_screen_and_holds_no_markup_of_a_user(page, visit, photos, poisoned):
    page.set_viewport_size({"width": 360, "height": 700})
    views = {"jobs": "tbody tr", "hosts": ".bar", "datasets": ".empty", "new": ".line"}
    views |= {f"compare/{photos.id},{poisoned.id}": ".uplot"} | {f"jobs/{photos.id}/{tab}": TABS[tab] for tab in TABS}
    for path, sign in views.items():
        visit(path)
        expect(page.locator(sign).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        expect(page.locator("body script, img[src=x]")).to_have_count(0)
