"""Saves the manual's screenshots, of the demo and of a sweep. Run it on an idle machine: the pages show speed."""

import io
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from fusefleet.client import Client
from fusefleet.configs.document import parse_document
from fusefleet.configs.recipes import read_recipe
from tests.api.harness import TOKEN, service
from tests.dashboard.chromium import launch

DOCS = Path(__file__).parents[2] / "docs"
SEARCH = {
    "train.optimizer.lr": {"log_uniform": [0.003, 0.5]},
    "train.optimizer.weight_decay": {"log_uniform": [1e-5, 1e-2]},
}


def shoot(url, token, route, path):
    with sync_playwright() as playwright:
        page = launch(playwright).new_page(viewport={"width": 1200, "height": 838}, reduced_motion="reduce")
        page.goto(f"{url}/#/{route}")
        page.get_by_label("paste the token").fill(token)
        page.keyboard.press("Enter")
        page.locator(".legend b").first.wait_for()
        page.wait_for_timeout(2000)  # for the other charts
        picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3, dither=Image.Dither.NONE).save(path, optimize=True)


def demo(server):
    spec = parse_document(read_recipe("demo").text)
    spec["train"]["log_every"] = 2
    job = server.client.wait(server.client.submit(spec).id)
    assert job.state == "succeeded", job.error
    shoot(server.url, TOKEN, f"jobs/{job.id}", DOCS / "dashboard.png")


def sweep(server):
    spec = {"name": "rate and decay", "model": {"arch": "airnet_s"}, "data": {"builtin": "fashion-mnist-sample"}}
    spec |= {"train": {"steps": 90, "batch_size": 32, "reproducible": True}}
    with Client(server.url, token := server.client.create_user("ada").token) as client:
        started = client.submit_sweep(spec | {"sweep": {"parameters": SEARCH, "trials": 6, "parallel": 2}})
        assert client.wait_for_sweep(started.id).state == "succeeded"
    shoot(server.url, token, f"sweeps/{started.id}", DOCS / "guides" / "shared-server.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, service(Path(folder)) as running:
        for name in sys.argv[1:] or ("demo", "sweep"):
            {"demo": demo, "sweep": sweep}[name](running)
