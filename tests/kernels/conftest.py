import pytest

from tests.kernels import harness
from tests.kernels.aarch64 import Emulator


@pytest.fixture(scope="package", autouse=True)
def emulator(request):
    """With `--aarch64`, every rig runs its kernels there."""
    if not (root := request.config.getoption("--aarch64")):
        yield None
        return
    harness.emulator = Emulator(root)
    yield harness.emulator
    harness.emulator.close()
    harness.emulator = None


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_aarch64.py" and not config.getoption("--aarch64")) or None
