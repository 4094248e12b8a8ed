"""Real Chromium. Every page is watched for errors, for alerts and for requests to other origins."""

import asyncio
import re
import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from fusefleet.api.admission.subprocesses import Subprocesses
from fusefleet.configs.errors import InputError
from tests.api.harness import PATIENCE_S, TOKEN
from tests.dashboard.chromium import CHROMIUM, launch

FACTS = {"input_shape": [1, 8, 8], "classes": 2, "train_samples": 256, "val_samples": 32, "parameters": 106}
FACTS |= {"data": {}, "layers": [], "notes": [], "steps_per_epoch": 16, "ranks": 1, "threads": 1, "memory_bytes": 1}


@pytest.fixture(scope="module")  # no wider, since Playwright keeps an event loop running in this thread
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium: apt-get install chromium")
    expect.set_options(timeout=1000 * PATIENCE_S / 2)
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, since starting one costs more than most tests do."""
    page = browser.new_page(reduced_motion="reduce")
    page.set_default_timeout(1000 * PATIENCE_S / 2)
    page.faults, page.requested = [], []
    page.on("console", lambda message: message.type in ("error", "warning") and page.faults.append(message.text))
    page.on("pageerror", lambda error: page.faults.append(error.stack))
    page.on("dialog", lambda dialog: (page.faults.append(f"a dialog: {dialog.message}"), dialog.dismiss()))
    page.poll_now = lambda: page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    page.on("request", lambda request: page.requested.append(request.url))
    return page


@pytest.fixture
def page(tab):
    """A test adds to `page.refusals` the statuses that it provokes, which Chromium logs as errors."""
    tab.refusals, tab.faults[:], tab.requested[:] = [], [], []
    tab.set_viewport_size({"width": 1200, "height": 800})
    tab.emulate_media(color_scheme="light")
    yield tab
    origin = urlsplit(tab.url).netloc
    if origin:
        tab.evaluate("location.hash = '#/nowhere'")  # so that it polls no more
        expect(tab.get_by_role("heading", name=re.compile("No such page|Sign in"))).to_be_visible()
    expected = [f"Failed to load resource: .*{status}" for status in tab.refusals]
    assert [fault for fault in tab.faults if not any(re.match(one, fault) for one in expected)] == []
    assert {urlsplit(url.removeprefix("blob:")).netloc for url in tab.requested} <= {origin, ""}
    assert not any(TOKEN in url for url in tab.requested)


@pytest.fixture
def checks(monkeypatch):
    """The coordinator's checks of a spec's data, each held until `go` is set, and with no process to wait for."""
    held = SimpleNamespace(begun=0, ended=0, go=threading.Event(), refusal=None)

    async def check(_, spec, *limits):
        held.begun += 1
        try:
            await asyncio.to_thread(held.go.wait, 2 * PATIENCE_S)
            if held.refusal:
                raise InputError(held.refusal)
            return FACTS | {"total_steps": spec.train.steps}
        finally:
            held.ended += 1

    monkeypatch.setattr(Subprocesses, "check", check)
    yield held
    held.go.set()


@pytest.fixture
def visit(page, server):
    """Shows a view of the module's coordinator, signed in."""

    def show(path):
        if not page.url.startswith(server.url):
            page.goto(f"{server.url}/#code={server.http.post('/v1/dashboard/codes').json()['code']}")
            expect(page.get_by_role("heading", name="Jobs", exact=True)).to_be_visible()
        page.goto(f"{server.url}/#/{path}")

    return show
