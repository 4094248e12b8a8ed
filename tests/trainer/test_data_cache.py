"""Files are decoded once, and what the cache holds never changes a result."""

import gc
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.files import decoding, opening, survey
from tests.configs.capped import run_capped
from tests.trainer.photos import class_folders, loaded, noise, opened, pixels_of, save

AUGMENT = ["random_crop", "flip", "mixup"]
IMAGE_BYTES = 24 * 20 * 3


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_SHARD_FILES", 6)
    return class_folders(tmp_path / "photos", {"a": 30, "b": 30}, shape=(24, 20, 3), suffix=".bmp")


@pytest.fixture
def decoded(monkeypatch):
    """The files that have been decoded, but for those whose sizes are probed."""
    paths, read = [], decoding._read
    monkeypatch.setattr(
        decoding,
        "_read",
        lambda path, form, *rest: (form.resize == "shrink" or paths.append(path), read(path, form, *rest))[1],
    )
    return paths


def stored_bytes(cache):
    return sum(path.stat().st_size for path in cache.glob("*.pixels"))


def test_a_quick_look_at_a_large_set_decodes_a_few_and_records_nothing_of_them(photos, decoded, monkeypatch):
    monkeypatch.setattr(opening, "_QUICK_FILES", 59)
    data = opened(photos, quick=True, val_fraction=0.1)
    assert (len(decoded), len(data.train), len(data.val), data.spec.pixel_range) == (48, 54, 6, None)
    monkeypatch.setattr(opening, "_QUICK_FILES", 60)
    assert opened(photos, quick=True).spec.pixel_range == (0, 255)


def test_later_jobs_decode_nothing_again(photos, decoded):
    reports = []
    loaded(opened(photos, progress=lambda *report: reports.append(report)))
    assert len(decoded) == 60 and reports[-1] == ("decoding", 60, 60) and len(reports) >= 60
    loaded(opened(photos, seed=1, val_fraction=0.3), augment=["flip"])
    assert len(decoded) == 60


def test_a_changed_or_new_file_costs_only_its_shard(photos, decoded):
    opened(photos)
    changed = photos / "a" / "010.bmp"
    before = changed.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    save(changed, np.full((24, 20, 3), 7, np.uint8))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time, as `cp -p` may leave
    save(photos / "b" / "000a.bmp", noise(0))
    decoded.clear()
    assert (pixels_of(opened(photos))[10].round() == 7).all()
    assert changed in decoded and len(decoded) < 30


def test_jobs_that_start_together_share_the_work(photos, decoded):
    with ThreadPoolExecutor(3) as jobs:
        first, *others = jobs.map(lambda _: opened(photos), range(3))
    assert len(decoded) == 60
    assert all(
        other.preprocessing == first.preprocessing and other.fingerprint == first.fingerprint for other in others
    )


@pytest.mark.parametrize("state", ["half", "off", "unwritable", "damaged", "cleared"])
def test_the_cache_never_changes_a_result(photos, image_cache, tmp_path, monkeypatch, state):
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE", str(tmp_path / "whole"))
    whole = opened(photos, augment=AUGMENT)
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE", str(photos / "a" / "000.bmp" if state == "unwritable" else image_cache))
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE_GB", {"half": str(30 * IMAGE_BYTES / 1e9), "off": "0"}.get(state, "1"))
    data = opened(photos, augment=AUGMENT)
    if state == "half":
        assert 0 < stored_bytes(image_cache) <= 30 * IMAGE_BYTES
    if state == "off":
        assert stored_bytes(image_cache) == 0
    if state == "cleared":
        for path in image_cache.iterdir():
            path.unlink()
    if state == "damaged":
        for path in [*sorted(image_cache.glob("*.index"))[::2], *sorted(image_cache.glob("*.pixels"))[1::2]]:
            path.write_bytes(path.read_bytes()[:-1])
        data = opened(photos, augment=AUGMENT)
        assert stored_bytes(image_cache) == 60 * IMAGE_BYTES
    assert (data.preprocessing, data.fingerprint) == (whole.preprocessing, whole.fingerprint)
    np.testing.assert_equal(loaded(data, augment=AUGMENT), loaded(whole, augment=AUGMENT))


def test_room_is_made_from_idle_data_only(photos, decoded, image_cache, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE_GB", str(80 * IMAGE_BYTES / 1e9))
    (image_cache / "mine.txt").write_text("a user's file")
    running, newcomer = opened(photos, image_size=[24, 20]), opened(photos, image_size=[20, 24])
    decoded.clear()
    loaded(running)
    assert decoded == []
    loaded(newcomer)
    assert decoded
    del running, newcomer
    gc.collect()
    newcomer = opened(photos, image_size=[20, 24])
    decoded.clear()
    loaded(newcomer)
    assert decoded == [] and stored_bytes(image_cache) <= 80 * IMAGE_BYTES and (image_cache / "mine.txt").exists()


def test_an_uncached_file_that_changes_under_a_job_is_named(photos, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE_GB", "0")
    data = opened(photos)
    save(photos / "b" / "003.bmp", noise(0))
    with pytest.raises(InputError, match=r"b/003\.bmp has changed since the job began"):
        loaded(data)


def test_an_interrupted_pass_leaves_only_whole_shards(photos, decoded, image_cache):
    def progress(phase, done, total):
        if (phase, done) == ("decoding", 40):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        opened(photos, progress=progress)
    assert not list(image_cache.glob(".*"))
    decoded.clear()
    assert len(opened(photos).train) == 60 and 20 <= len(decoded) < 45


def test_a_wrong_limit_is_named(photos, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE_GB", "10G")
    with pytest.raises(InputError, match="FUSEFLEET_IMAGE_CACHE_GB is `10G`"):
        opened(photos)


def test_data_larger_than_memory_streams(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE_GB", "0.01")
    save(tmp_path / "x.bmp", np.zeros((2000, 2000), np.uint8))
    (tmp_path / "y.bmp").symlink_to("x.bmp")
    (tmp_path / "m.csv").write_text("path,label\n" + "x.bmp,a\ny.bmp,b\n" * 40)
    code = """
        import sys
        import numpy as np
        from fusefleet.configs.spec import validate_spec
        from fusefleet.trainer.data.opening import open_dataset
        data = {"path": sys.argv[1], "augment": "random_crop", "val_fraction": 0}
        spec = validate_spec({"model": {"arch": "resnet20"}, "data": data})
        train = open_dataset(spec, None, lambda *_: None).train
        values, _ = train.images.read(train.rows, np.tile([100, 132], (80, 1)))
        print(len(values), open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    values, peak_kib = map(int, run_capped(code, tmp_path / "m.csv").split())
    assert values == 80 * 32 * 2000 and peak_kib * 1024 < 80 * 2000 * 2000


def test_only_its_user_can_read_the_cache_and_a_deleted_uploads_pixels_are_swept_away(photos, image_cache, tmp_path):
    (image_cache / f"{'0' * 32}.pixels").write_bytes(b"as 0.1.0 left them, with no word of where they came from")
    upload = shutil.copytree(photos, tmp_path / f"photos@{'a' * 16}" / "inner")
    opened(upload, image_size=[24, 20])
    assert stored_bytes(image_cache) == 60 * IMAGE_BYTES
    assert {path.name for path in image_cache.iterdir() if path.stat().st_mode & 0o077} <= {"cache.lock"}
    shutil.rmtree(upload.parent)
    opened(photos, image_size=[24, 20])
    assert stored_bytes(image_cache) == 60 * IMAGE_BYTES
