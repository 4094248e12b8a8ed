"""Multilabel and regression, from an upload to the client's predictions and the dashboard's plots."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.harness import service, stopped
from tests.tasks.spots import SPEC, spots, write_spots
from tests.trainer.photos import save


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with service(tmp_path_factory.mktemp("targets")) as running:
        running.client.upload("spots", write_spots(tmp_path_factory.mktemp("spots")).parent)
        yield running


def trained(server, task, columns):
    data = {"path": "spots/t.csv", "task": task, "columns": {"label": columns}, "val_fraction": 0.25}
    job = stopped(server.client, server.client.submit(SPEC | {"data": data}))
    assert job.state == "succeeded", job.error
    return job


def predict_in(page, visit, job, image):
    visit(f"jobs/{job.id}/predict")
    expect(zone := page.locator(".drop")).to_be_visible()
    zone.locator("input").set_input_files(image)
    expect(page.get_by_role("img", name="Where the model looks")).to_be_visible()


def test_each_label_has_a_curve_with_its_threshold(server, page, visit, tmp_path):
    job, image = trained(server, "multilabel", ["red", "green"]), save(tmp_path / "new.png", spots(0, red=1, green=0))
    answer = server.client.predict(job.id, image, features=True, explain=True)
    assert (answer["labels"], len(answer["features"]), job.metrics["map"] > 0.95) == (["red"], 8, True)
    assert Image.open(io.BytesIO(base64.b64decode(answer["explanation"]))).size == (256, 256)

    page.set_viewport_size({"width": 360, "height": 700})
    visit(f"jobs/{job.id}/evaluation")
    for name in ("red", "green"):
        expect(page.get_by_role("img", name=f"{name}: AP").locator("path.line, circle.mark")).to_have_count(2)
    expect(page.get_by_role("table", name="Outputs")).to_contain_text("Threshold")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    predict_in(page, visit, job, image)
    expect(page.locator(".verdict")).to_have_text("red")


def test_amounts_are_plotted_and_predicted_in_their_own_units(server, page, visit, tmp_path):
    job, image = trained(server, "regression", ["mass"]), save(tmp_path / "new.png", spots(0, red=1, green=1))
    assert server.client.predict(job.id, image)["values"] == {"mass": pytest.approx(1e6 + 2, abs=0.4)}

    visit(f"jobs/{job.id}/evaluation")
    expect(plot := page.get_by_role("img", name="mass: off by")).to_contain_text("true, 1,000,000")
    assert plot.locator("circle.sample").count() >= 8
    expect(page.get_by_role("region", name="Scores")).to_contain_text("R²")
    predict_in(page, visit, job, image)
    expect(page.locator(".prediction")).to_contain_text("mass1,000,00")
