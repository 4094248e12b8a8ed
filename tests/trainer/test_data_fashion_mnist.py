import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import parse_spec
from fusefleet.trainer.data import fashion_mnist
from fusefleet.trainer.data.arrays import read_arrays
from fusefleet.trainer.data.opening import open_dataset

CONTENTS = {name: name.encode() * 5000 for name in fashion_mnist.SHA256}


@pytest.fixture
def published(tmp_path):
    (tmp_path / "published").mkdir()
    for name, content in CONTENTS.items():
        (tmp_path / "published" / f"{name}.gz").write_bytes(gzip.compress(content))
    return tmp_path / "published"


@pytest.fixture
def locate(tmp_path, published, monkeypatch):
    """`locate` with an empty cache, no system folder, and a publisher on this machine."""
    monkeypatch.setenv("FUSEFLEET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in CONTENTS.items()}
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=published)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield partial(fashion_mnist.locate, system=tmp_path / "none", url=url, checksums=checksums)
        server.shutdown()


def test_it_is_downloaded_once(locate, published, tmp_path):
    folder = locate()
    assert folder.is_relative_to(tmp_path / "cache")
    assert {name: (folder / name).read_bytes() for name in CONTENTS} == CONTENTS
    published.rename(tmp_path / "gone")
    assert locate() == locate(system=tmp_path / "gone") == folder


def test_the_systems_copy_saves_a_download(locate, published, tmp_path):
    assert locate(system=published) == published
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("served", "message"),
    [(gzip.compress(b"other"), "wrong checksum"), (b"<html>", "cannot download"), (None, "404")],
    ids=["changed", "not-gzip", "missing"],
)
def test_a_bad_download_is_refused_and_not_kept(locate, published, tmp_path, served, message):
    file = published / "train-labels-idx1-ubyte.gz"
    file.write_bytes(served) if served else file.unlink()
    with pytest.raises(InputError, match=message):
        locate()
    assert not list((tmp_path / "cache").rglob("*train-labels*"))


def test_the_sample_is_balanced():
    dataset = open_dataset(parse_spec("{model: {arch: resnet20}, data: {builtin: fashion-mnist-sample}}"))
    assert (dataset.input_shape, dataset.classes[9]) == ((1, 28, 28), "Ankle boot")
    assert np.bincount(dataset.train.labels).tolist() == [600] * 10
    assert np.bincount(dataset.val.labels).tolist() == [100] * 10


@pytest.mark.skipif(not fashion_mnist.DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_sample_and_the_checksums_match_debians_copy():
    for name, sha256 in fashion_mnist.SHA256.items():
        with gzip.open(fashion_mnist.DEBIAN / f"{name}.gz") as file:
            assert hashlib.file_digest(file, "sha256").hexdigest() == sha256
    whole, sample = read_arrays(fashion_mnist.DEBIAN, list), read_arrays(fashion_mnist.SAMPLE, list)
    for split, each in {"train": 600, "val": 100}.items():
        kept = np.sort(np.concatenate([np.flatnonzero(whole[f"{split}/labels"] == c)[:each] for c in range(10)]))
        for key in (f"{split}/images", f"{split}/labels"):
            np.testing.assert_array_equal(sample[key], whole[key][kept], strict=True)
