"""Uploads: what is taken, what is refused, and that a refusal leaves nothing."""

import io
import json
import os
import shutil
import socket
import stat
import struct
import subprocess
import tarfile
import zipfile
import zlib
from contextlib import suppress

import h5py
import numpy as np
import pytest
from safetensors.numpy import save

from fusefleet.api.admission.unpack import unpack
from fusefleet.client import ApiError
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.opening import open_dataset
from tests.api.harness import TOKEN, environment, hold_the_queue, problem, run_command, service, tiny_spec, until
from tests.trainer.photos import class_folders

FILES = {"a/1.png": b"one", "bé/2.png": b"two"}


def zipped(files, mode=0):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = mode << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def tarred(files, kind=tarfile.REGTYPE, mode="w:gz"):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.type, member.linkname, member.mode = len(data), kind, "../target", 0o4777
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unpacked(folder, body, limit=1 << 20):
    (folder / "in").mkdir(exist_ok=True)
    (folder / "in" / "body").write_bytes(body)
    return unpack(folder / "in" / "body", folder / "in" / "new", limit)


@pytest.mark.parametrize(
    "body",
    [
        zipped({"a/": b"", **FILES}),
        zipped({name.replace("/", "\\"): data for name, data in FILES.items()}),
        *(tarred({f"./{name}": data for name, data in FILES.items()}, mode=mode) for mode in ("w", "w:gz", "w:xz")),
    ],
    ids=["zip", "zip-from-windows", "tar", "tar-gz", "tar-xz"],
)
def test_every_archive_gives_the_same_plain_files(tmp_path, body):
    assert unpacked(tmp_path, body) == {"files": 2, "size": 6}
    assert contents(tmp_path / "in" / "new") == FILES
    assert not (tmp_path / "in" / "new" / "a" / "1.png").stat().st_mode & 0o7111


def test_arrays_and_weights_stay_as_they_are(tmp_path):
    np.savez(npz := io.BytesIO(), x=np.zeros(3))
    h5py.File(hdf5 := io.BytesIO(), "w").close()
    for body in (npz.getvalue(), hdf5.getvalue(), save({"x": np.zeros(3)})):
        unpacked(tmp_path, body)
        assert (tmp_path / "in" / "new").read_bytes() == body


@pytest.mark.parametrize("user_block", [512, 4096])
def test_an_hdf5_file_may_have_a_user_block_and_may_be_a_tars_first_file(tmp_path, user_block):
    h5py.File(tmp_path / "x.h5", "w", userblock_size=user_block).close()
    unpacked(tmp_path, body := (tmp_path / "x.h5").read_bytes())
    assert (tmp_path / "in" / "new").read_bytes() == body
    (tmp_path / "in" / "new").unlink()
    unpacked(tmp_path, tarred({"x.h5": body[user_block:]}, mode="w"))
    assert contents(tmp_path / "in" / "new") == {"x.h5": body[user_block:]}


def test_the_hard_links_of_tar_h_become_files_and_count_towards_the_limit(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "1.png").write_bytes(data := bytes(100_000))
    for name in ("2.png", "3.png"):
        (tmp_path / "set" / name).symlink_to("1.png")
    body = subprocess.run(["tar", "-chf", "-", "-C", tmp_path / "set", "."], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(body)) as archive:
        assert sum(member.islnk() for member in archive) == 2
    assert unpacked(tmp_path, body) == {"files": 3, "size": 300_000}
    assert contents(tmp_path / "in" / "new") == dict.fromkeys(["1.png", "2.png", "3.png"], data)
    shutil.rmtree(tmp_path / "in")
    with pytest.raises(InputError, match="unpacks to more than"):
        unpacked(tmp_path, body, limit=250_000)


def zipped_on_windows(name, code_page, unicode_too=False):
    """`zipfile` itself writes only ASCII or UTF-8, so the name is put in afterwards."""
    written = name.encode(code_page)
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        member = zipfile.ZipInfo("#" * len(written))
        field = struct.pack("<BI", 1, zlib.crc32(written)) + name.encode()
        member.extra = struct.pack("<HH", 0x7075, len(field)) + field if unicode_too else b""
        archive.writestr(member, b"x")
    return content.getvalue().replace(b"#" * len(written), written)


@pytest.mark.parametrize("options", [("utf-8",), ("cp850", True)], ids=["from-macos", "with-a-unicode-field"])
def test_a_zips_names_are_read_right_without_the_flag_for_utf_8(tmp_path, options):
    unpacked(tmp_path, zipped_on_windows("São João/1.png", *options))
    assert contents(tmp_path / "in" / "new") == {"São João/1.png": b"x"}


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_no_flipped_bit_in_a_header_loses_a_file(tmp_path, kind):
    files = {f"{number}.png": b"%d" % number for number in range(3)}
    whole = zipped(files) if kind == "zip" else tarred(files, mode="w")
    first = whole.index(b"PK\1\2") if kind == "zip" else 1024
    bits = range(8 * first, 8 * (first + 102)) if kind == "zip" else [*range(0, 4096, 64), *range(8192, 12288, 31)]
    for bit in bits:
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        with suppress(InputError):
            unpacked(tmp_path, damaged)
            assert contents(tmp_path / "in" / "new") == files, bit
        shutil.rmtree(tmp_path / "in")


REFUSED = {
    **{
        f"zip {name}": (zipped({name: b"x"}), "must be relative") for name in ("../x", "a/../../../x", "..\\x", "C:\\x")
    },
    "tar up": (tarred({"../../x": b"x"}), "must be relative"),
    "deep": (tarred({"a/" * 40 + "x": b"x"}), "at most 32 deep"),
    "zip link": (zipped({"x": b"../target"}, stat.S_IFLNK), "a link or a device"),
    "tar link": (tarred({"x": b""}, tarfile.SYMTYPE), "a link or a device"),
    "hard link": (tarred({"x": b""}, tarfile.LNKTYPE), "must be relative"),
    "pipe": (tarred({"x": b""}, tarfile.FIFOTYPE), "a link or a device"),
    "twice": (tarred({"x": b"1", "./x": b"2"}), "twice"),
    "file and folder": (tarred({"x": b"1", "x/y": b"2"}), "twice"),
    "large zip": (zipped({"x": bytes(2 << 20)}), "unpacks to more than 1,048,576"),
    "large tar": (tarred({"x": bytes(2 << 20)}), "unpacks to more than"),
    "many files": (tarred({str(number): b"" for number in range(300)}), "unpacks to more than"),
    "many folders": (tarred({f"{number}/" + "a/" * 30 + "x": b"" for number in range(9)}), "unpacks to more than"),
    "empty": (zipped({}), "holds no files"),
    "cut zip": (zipped(FILES)[:-9], "damaged"),
    "cut tar": (tarred({"x": bytes(9000)}, mode="w")[:5000], "damaged"),
    "tar cut between files": (tarred(FILES, mode="w")[:1024], "damaged"),
    "tar with a blank header": (tarred(FILES, mode="w")[:1024] + bytes(512) + tarred({"x": b"1"}, mode="w"), "damaged"),
    "cut gzip": (tarred(FILES)[:-4], "damaged"),
    "text": (b"path,label\n", "should be a zip or tar archive"),
}


@pytest.mark.parametrize(("body", "message"), REFUSED.values(), ids=REFUSED)
def test_a_bad_archive_is_refused_and_writes_nothing_outside(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        unpacked(tmp_path, body)
    assert os.listdir(tmp_path) == ["in"] and set(os.listdir(tmp_path / "in")) <= {"body", "new"}
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_absolute_name_is_refused(tmp_path, pack):
    with pytest.raises(InputError, match="must be relative"):
        unpacked(tmp_path, pack({str(tmp_path / "x"): b"x"}))
    assert not (tmp_path / "x").exists()


def test_a_small_archive_cannot_fill_a_large_limit(tmp_path):
    member = tarfile.TarInfo("x")
    member.size = 300 << 20
    with pytest.raises(InputError, match="more than 268,435,456 bytes"):
        unpacked(tmp_path, member.tobuf() + bytes(1024), limit=1 << 40)


@pytest.fixture
def server(tmp_path):
    with service(tmp_path, {"upload": "2MiB"}) as server:
        yield server
        until(lambda: not list(server.home.glob(".scratch/*")))


def test_an_uploads_life(server, tmp_path, monkeypatch):
    client, http, sent = server.client, server.http, []
    photos = class_folders(tmp_path / "photos", {"a": 2, "b": 2})
    (photos / "c").symlink_to(class_folders(tmp_path / "elsewhere", {"c": 1}) / "c")
    (photos / ".git").write_text("not data")
    dataset = client.upload("photos", photos, progress=lambda *counts: sent.append(counts))
    assert (dataset.files, client.datasets(), sent[-1][0]) == (5, [dataset], sent[-1][1])

    hold_the_queue(monkeypatch)
    job = client.submit(tiny_spec(path="photos"))
    assert job.spec["data"]["path"] == str(server.home / "datasets" / "photos")
    assert client.upload("photos", photos) == dataset
    assert job.id in problem(http.put("/v1/datasets/photos", content=zipped(FILES)), 409)
    assert job.id in problem(http.delete("/v1/datasets/photos"), 409)
    client.cancel(job.id)
    assert "`..`" in problem(http.put("/v1/datasets/photos", content=zipped({"../x": b""})), 422)
    assert len(contents(server.home / "datasets" / "photos")) == 5
    assert http.put("/v1/datasets/photos", content=zipped(FILES)).status_code == 200
    assert contents(server.home / "datasets" / "photos") == FILES
    client.delete_dataset("photos")
    assert client.datasets() == os.listdir(server.home / "datasets") == []
    problem(http.delete("/v1/datasets/photos"), 404)


def test_a_refused_or_broken_upload_leaves_nothing(server, tmp_path):
    http = server.http
    assert http.get("/v1/datasets").json() == {"items": [], "next": None, "max_bytes": 2 << 20}
    assert "2,097,152 bytes" in problem(http.put("/v1/datasets/x", content=bytes(3 << 20)), 413)
    problem(http.put("/v1/datasets/x", content=(bytes(1 << 20) for _ in range(3))), 413)  # with no stated length
    with pytest.raises(ApiError, match="takes at most 2,097,152"):
        server.client.upload("x", {"large": bytes(3 << 20)})
    for name in (".trash", "%2E%2E", "a b", "x%0A", "é", "x" * 101):
        problem(http.put(f"/v1/datasets/{name}", content=zipped(FILES)), 422)
    assert "not a form" in problem(http.put("/v1/datasets/x", files={"file": zipped(FILES)}), 422)
    assert "choose another name" in problem(http.put("/v1/datasets/tiny.npz", content=zipped(FILES)), 409)
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        head = f"PUT /v1/datasets/x HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 99"
        connection.sendall(head.encode() + b"\r\n\r\nPK")
        until(lambda: list(server.home.glob(".scratch/*/body")))
    assert server.client.datasets() == []


def test_the_command_uploads_a_manifest_with_its_files_wherever_they_lie(server, tmp_path):
    class_folders(tmp_path / "my set", {"p": 2, "unlisted": 1})
    far = class_folders(tmp_path / "far", {"q": 2})
    rows = f"path;label\np\\000.png;a\np/001.png;b\n../far/q/000.png;a\n{far}/q/001.png;c,d\n"
    (tmp_path / "my set" / "my labels.csv").write_text(rows)
    command = "upload", tmp_path / "my set" / "my labels.csv", "--server", server.url, "--json"
    result = run_command(*command, env=environment(FUSEFLEET_TOKEN=TOKEN))
    answer = json.loads(result.stdout)
    assert (answer["path"], answer["files"], "100% of" in result.stderr) == ("my-labels/labels.csv", 5, True)
    facts = server.client.validate(tiny_spec(path=answer["path"]))
    assert (facts["classes"], facts["train_samples"] + facts["val_samples"]) == (3, 4)


def test_an_hdf5_upload_with_a_user_block_gives_the_samples_that_it_holds(server, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (32, 8, 8, 1), np.uint8)
    fingerprints = set()
    for user_block in (0, 1024):
        with h5py.File(tmp_path / "x.h5", "w", userblock_size=user_block) as file:
            file["train/images"], file["train/labels"] = images, np.arange(32) % 2
        server.client.upload("x", tmp_path / "x.h5")
        spec = validate_spec(tiny_spec(path=str(server.home / "datasets" / "x")))
        fingerprints.add(open_dataset(spec, None, lambda *_: None).fingerprint)
    assert len(fingerprints) == 1


def test_a_zip_in_a_code_page_is_refused_until_that_is_named(server, tmp_path):
    (path := tmp_path / "Données été.zip").write_bytes(zipped_on_windows("São João/1.png", "cp850"))
    assert "cp850, in which one of them reads 'São João/1.png'" in problem(
        server.http.put("/v1/datasets/x", content=path.read_bytes()), 422
    )
    assert "no code page" in problem(server.http.put("/v1/datasets/x?encoding=hex", content=path.read_bytes()), 422)
    wrong = server.client.upload("Donnees-ete", path, encoding="cp437")
    command = "upload", path, "--server", server.url, "--json", "--encoding", "cp850"
    right = json.loads(run_command(*command, env=environment(FUSEFLEET_TOKEN=TOKEN)).stdout)
    assert contents(server.home / "datasets" / "Donnees-ete") == {"São João/1.png": b"x"}
    assert right["version"] != wrong.version


def test_a_tar_whose_first_name_starts_as_a_zip_does_is_a_tar(tmp_path):
    unpacked(tmp_path, tarred({"PKLot/1.png": b"one"}, mode="w"))
    assert contents(tmp_path / "in" / "new") == {"PKLot/1.png": b"one"}
