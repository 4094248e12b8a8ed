import pytest


@pytest.fixture(autouse=True)
def image_cache(tmp_path_factory, monkeypatch):
    """Each test decodes into a cache of its own."""
    folder = tmp_path_factory.mktemp("image-cache")
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE", str(folder))
    return folder
