import gc
import os
from pathlib import Path

import pytest

# One cache for the whole run and its child processes, apart from the user's own.
os.environ["XDG_CONFIG_HOME"] = str(Path(__file__).parents[1] / ".tools" / "test-config")  # no saved login
os.environ.setdefault("FUSEFLEET_CACHE", str(Path(__file__).parents[1] / ".tools" / "test-cache"))
gc.set_threshold(50_000)  # as the command does

# These start first, so that none of xdist's workers is left with a long file at the end.
LONGEST = (
    *("peer/test_models", "cli/test_train", "kernels/test_conv", "peer/test_training", "api/test_launchers"),
    *("api/test_fuzz", "trainer/test_exchange", "manual/test_examples", "dashboard/", "soak/", "test_install"),
    *("trainer/test_engine", "operators/test_properties", "trainer/test_faults", "checkpoints/test_export"),
    *("api/test_fleets", "peer/", "trainer/test_hosts", "api/", "operators/test_numbers", "comms/", "cli/"),
    *("trainer/test_worker", "trainer/test_resume", "trainer/test_random_graphs", "trainer/test_guard"),
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def place(item):
        return next((i for i, name in enumerate(LONGEST) if item.nodeid.startswith(f"tests/{name}")), len(LONGEST))

    items.sort(key=place)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped, as CI does")
    parser.addoption("--aarch64", metavar="ROOT", help="run the kernels under qemu, as `make test-aarch64` does")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # No package brings the public images, so they may be absent.
    if report.skipped and item.config.getoption("--no-skips") and "public test images" not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report
