"""An upload never changes, its name is switched in one step, and a job keeps the files that it was checked against."""

import asyncio
import itertools
import os
import pty
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest

from fusefleet.api.admission.subprocesses import Subprocesses
from fusefleet.api.storage.datasets import Datasets
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.store import Store
from fusefleet.client import ApiError
from fusefleet.configs.replies import Dataset
from tests.api.harness import (
    TOKEN,
    environment,
    hold_the_queue,
    problem,
    run_command,
    serve_command,
    service,
    stopped,
    tiny_spec,
    until,
)
from tests.api.test_datasets import FILES, contents, tarred, zipped
from tests.trainer.photos import class_folders, noise, save

OTHER = {"c/3.png": b"three"}
URL = "/v1/datasets/photos"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE", str(tmp_path / "cache"))
    with service(tmp_path) as server:
        yield server


def versions(home):
    return sorted(path.name.partition("@")[2] for path in (home / "datasets").glob("[!.]*@*"))


@contextmanager
def held_up(monkeypatch, method):
    """The first such errand waits for the block to end. Yields an event that tells when it has begun."""
    begun, released, real = threading.Event(), threading.Event(), getattr(Subprocesses, method)

    async def waiting(*arguments):
        if not begun.is_set():
            begun.set()
            await asyncio.to_thread(released.wait)
        return await real(*arguments)

    monkeypatch.setattr(Subprocesses, method, waiting)
    try:
        yield begun
    finally:
        released.set()


def test_a_replacement_can_be_refused_or_tied_to_a_version(server, tmp_path):
    http, client = server.http, server.client
    problem(http.put(URL, content=zipped(FILES), headers={"If-Match": "*"}), 412)
    first = client.upload("photos", FILES, replace=False)
    assert http.get(URL).headers["ETag"] == f'"{first.version}"'
    with pytest.raises(ApiError, match="called photos already"):
        client.upload("photos", OTHER, replace=False)
    second = client.upload("photos", OTHER, replace=first)
    with pytest.raises(ApiError, match=second.version):
        client.upload("photos", FILES, replace=first)
    problem(http.delete(URL, headers={"If-Match": f'"{first.version}"'}), 412)
    assert (contents(server.home / "datasets" / "photos"), versions(server.home)) == (OTHER, [second.version])


def test_on_a_terminal_the_command_asks_before_it_replaces(server, tmp_path):
    first, (ours, theirs) = server.client.upload("photos", FILES), pty.openpty()
    (tmp_path / "photos.zip").write_bytes(zipped(OTHER))
    options = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "capture_output": False}
    with open(ours, "r+b", buffering=0) as terminal, open(theirs):
        for answer, status in ((b"n\n", 2), (b"y\n", 0)):
            assert server.client.dataset("photos") == first
            terminal.write(answer)
            command = "upload", tmp_path / "photos.zip", "--server", server.url
            assert run_command(*command, env=environment(FUSEFLEET_TOKEN=TOKEN), **options).returncode == status
            assert b"Replace it?" in terminal.read(4096)
    assert contents(server.home / "datasets" / "photos") == OTHER


@pytest.mark.parametrize(("headers", "status"), [({}, 409), ({"If-None-Match": "*"}, 412)])
def test_of_two_uploads_at_once_the_slower_does_not_replace_the_other(server, monkeypatch, headers, status):
    with ThreadPoolExecutor() as threads:
        with held_up(monkeypatch, "run") as unpacking:
            slower = threads.submit(server.http.put, URL, content=zipped(OTHER), headers=headers)
            unpacking.wait()
            server.client.upload("photos", FILES)
        problem(slower.result(), status)
    assert contents(server.home / "datasets" / "photos") == FILES


def slow_upload(url):
    """The connection of an upload that has been sent whole, and whose unpacker has been stopped in its tracks."""
    body, port = tarred({f"{number}.png": b"" for number in range(3000)}), int(url.rpartition(":")[2])
    connection = socket.create_connection(("127.0.0.1", port))
    head = f"PUT {URL} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + body)

    def unpacker():
        children = psutil.Process().children(recursive=True)
        return next((child for child in children if "fusefleet.api.admission.unpack" in child.cmdline()), None)

    (process := until(unpacker)).suspend()
    return connection, process


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_client_that_leaves_during_the_unpacking_changes_nothing(server):
    first = server.client.upload("photos", FILES)
    connection, unpacker = slow_upload(server.url)
    connection.close()
    until(lambda: has_ended(unpacker) and not list(server.home.glob(".scratch/*")))
    assert (server.client.datasets(), contents(server.home / "datasets" / "photos")) == ([first], FILES)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tie a process's life to its parent's")
def test_an_unpacker_dies_with_its_coordinator(tmp_path):
    with serve_command(tmp_path, env=environment(FUSEFLEET_TOKEN=TOKEN)) as (coordinator, url):
        connection, unpacker = slow_upload(url)
        with connection:
            coordinator.kill()
            until(lambda: has_ended(unpacker))


def cut_short(monkeypatch, steps, action):
    """Runs it in a process that is gone, with no tidying up, after so many changes to files. True if it finished."""
    if (child := os.fork()) == 0:
        left = itertools.count(steps, -1)

        def dying(real):
            return lambda *arguments, **options: real(*arguments, **options) if next(left) > 0 else os._exit(9)

        for name in ("rename", "replace", "unlink", "symlink", "rmdir"):
            monkeypatch.setattr(os, name, dying(getattr(os, name)))
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 0


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_a_crash_at_any_step_leaves_one_whole_version_and_nothing_hidden(tmp_path, monkeypatch, change):
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE", str(tmp_path / "cache"))
    old, new, seen = "a" * 16, "b" * 16, set()

    @contextmanager
    def opened(home):
        with closing(Store(home.database)) as store:
            yield Datasets(home, store, 1 << 20)

    def put(home, version):
        (content := home.scratch / version / "new").mkdir(parents=True)
        (content / "1.png").write_text(version)
        facts = {"size": 16, "files": 1, "sha256": version, "created_at": datetime.now(UTC)}
        with opened(home) as datasets:
            datasets.put(Dataset(name="photos", version=version, **facts), content, lambda _: None)

    def delete(home, _):
        with opened(home) as datasets:
            datasets.delete("photos", lambda _: None)

    for steps in itertools.count():
        put(home := Home(tmp_path / str(steps)), old)
        is_done = cut_short(monkeypatch, steps, lambda: (put if change == "replace" else delete)(home, new))
        with opened(home) as datasets:
            listed = [dataset.version for dataset in datasets.all()]
        seen.add(tuple(listed))
        expected = {name for version in listed for name in ("photos", f"photos@{version}", f".photos@{version}.json")}
        assert set(os.listdir(home.datasets)) == expected
        assert all((home.datasets / "photos" / "1.png").read_text() == version for version in listed)
        if is_done:
            break
    assert seen == {(old,), (new,) if change == "replace" else ()}


def test_a_check_holds_its_upload(server, tmp_path, monkeypatch):
    first = server.client.upload("photos", server.data / "tiny.npz")
    hold_the_queue(monkeypatch)
    with ThreadPoolExecutor() as threads:
        with held_up(monkeypatch, "check") as checking:
            submitted = threads.submit(server.client.submit, tiny_spec(path="photos"))
            checking.wait()
            assert "being checked" in problem(server.http.delete(URL), 409)
            second = server.client.upload("photos", OTHER)
        job = submitted.result()
    assert (job.uploads, versions(server.home)) == ({"photos": first.version}, sorted([first.version, second.version]))
    server.client.delete(job.id)
    assert versions(server.home) == [second.version]


def test_a_job_keeps_its_version_until_the_upload_is_deleted_and_then_nothing_is_left(server, tmp_path, monkeypatch):
    client, http, cache = server.client, server.http, tmp_path / "cache"
    photos, others = (class_folders(tmp_path / name, {"a": 16, "b": 16}, shape=(8, 8, 3)) for name in ("one", "two"))
    for number, path in enumerate(sorted([*photos.glob("*/*"), *others.glob("*/*")])):  # so that there are mistakes
        save(path, noise(1000 + number, (8, 8, 3)))
    first, spec = client.upload("photos", photos), tiny_spec(path="photos", steps=2)
    spec["data"] |= {"val_fraction": 0.5}
    with monkeypatch.context() as patch:
        hold_the_queue(patch)
        job = client.submit(spec)
        client.upload("photos", others, replace=first)
    assert stopped(client, job).state == "succeeded"
    assert f"photos@{first.version}" in (server.home / "jobs" / job.id / "spec.yaml").read_text()
    assert [(each.id, each.version) for each in client.dataset("photos").jobs] == [(job.id, first.version)]
    client.upload("photos", OTHER)  # the pictures cannot come from here
    pictures = f"/v1/dashboard/jobs/{job.id}/pictures/best"
    shown = http.get(pictures).json()

    assert list(cache.glob("*.pixels")) and not any(path.stat().st_mode & 0o77 for path in cache.glob("*.pixels"))
    assert client.delete_dataset("photos") == [job.id]
    left = [*cache.glob("*.pixels"), *cache.glob("*.index"), *server.home.glob("datasets/*")]
    assert [*left, *server.home.glob("jobs/*/pictures")] == []
    for refused in (http.get(pictures), http.post(f"/v1/jobs/{job.id}/resume")):
        assert "the upload photos that this job used does not exist any more" in problem(refused, 422)

    client.upload("photos", others)
    assert stopped(client, client.resume(job.id, {"train": {"steps": 3}})).state == "failed"
    problem(http.get(pictures), 422)  # and not the other pictures under the old verdicts
    client.upload("photos", {str(Path(*path.parts[-2:])): path for path in sorted(photos.glob("*/*"), reverse=True)})
    assert stopped(client, client.resume(job.id, {"train": {"steps": 2}})).state == "succeeded"
    assert http.get(pictures).json() == shown != []
