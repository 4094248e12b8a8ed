import gc
import os
from pathlib import Path

import pytest

# One cache for the whole run and its child processes, apart from the user's own.
os.environ.setdefault("FUSEFLEET_CACHE", str(Path(__file__).parents[1] / ".tools" / "test-cache"))
gc.set_threshold(50_000)  # as the command does


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped, as CI does")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report
