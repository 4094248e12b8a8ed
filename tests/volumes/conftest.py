import pytest

from tests.cli.conftest import fusefleet  # noqa: F401


@pytest.fixture(autouse=True)
def own_image_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE", str(tmp_path / ".cache"))
