"""Trains the demo recipe, and saves its page as docs/dashboard.png. Run it on an idle machine: the page shows speed."""

import io
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from fusefleet.configs.document import parse_document
from fusefleet.configs.recipes import read_recipe
from tests.api.harness import TOKEN, service
from tests.dashboard.chromium import launch

PICTURE = Path(__file__).parents[2] / "docs" / "dashboard.png"


def shoot(url, token, job_id):
    with sync_playwright() as playwright:
        page = launch(playwright).new_page(viewport={"width": 1200, "height": 838}, reduced_motion="reduce")
        page.goto(f"{url}/#/jobs/{job_id}")
        page.get_by_label("paste the token").fill(token)
        page.keyboard.press("Enter")
        page.get_by_role("region", name="Accuracy").locator(".legend b").wait_for()
        picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3, dither=Image.Dither.NONE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    spec = parse_document(read_recipe("demo").text)
    spec["train"]["log_every"] = 2
    with tempfile.TemporaryDirectory() as folder, service(Path(folder)) as server:
        job = server.client.wait(server.client.submit(spec).id)
        assert job.state == "succeeded", job.error
        shoot(server.url, TOKEN, job.id)
