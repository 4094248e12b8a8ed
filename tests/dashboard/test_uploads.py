"""Uploading, replacing and deleting data sets from the dashboard."""

import asyncio
import io
import re
import threading
import zipfile

import pytest
from playwright.sync_api import expect

from fusefleet.api.admission.subprocesses import Subprocesses
from tests.api.harness import PATIENCE_S, hold_the_queue, service, tiny_spec, until, write_data


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with service(tmp_path_factory.mktemp("uploads")) as running:
        yield running


@pytest.fixture(autouse=True)
def view(page, visit, server):
    page.refusals += [409, 412, 422]
    visit("datasets")
    yield
    for job in server.client.jobs():
        server.client.delete(job.id)
    for dataset in server.client.datasets():
        server.client.delete_dataset(dataset.name)


def zipped(**files):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        for name, text in files.items():
            file.writestr(name, text)
    return archive.getvalue()


def choose(page, name, content):
    page.locator(".drop input").set_input_files({"name": name, "mimeType": "application/zip", "buffer": content})
    press(page, "Upload")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def stored(server, name):
    return files_in(server.home / "datasets" / name)


def files_in(top):
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


def hold_the_next_unpacking(monkeypatch):
    begun, go, run = threading.Event(), threading.Event(), Subprocesses.run

    async def held(*arguments):
        if not begun.is_set():
            begun.set()
            await asyncio.to_thread(go.wait, PATIENCE_S)
        return await run(*arguments)

    monkeypatch.setattr(Subprocesses, "run", held)
    return begun, go


def test_a_dropped_or_chosen_folder_arrives_whole(page, server, tmp_path):
    top = tmp_path / "Données été"
    names = [f"São João/{'é' * length}.png" for length in (1, *range(35, 41), 120)] + [f"b/{n}" for n in range(130)]
    for size, name in enumerate([*names, ".git/config"], 505):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(bytes([size % 256]) * size)
    box, session = page.locator(".drop").bounding_box(), page.context.new_cdp_session(page)
    drag = {"x": box["x"] + 50, "y": box["y"] + 50, "data": {"items": [], "files": [str(top)], "dragOperationsMask": 1}}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", drag | {"type": kind})
    expect(page.get_by_role("dialog")).to_contain_text("Données été, 138 files")
    press(page, "Upload")
    expect(page.get_by_text("Uploaded Donnees-ete.")).to_be_visible()
    assert stored(server, "Donnees-ete") == {name: (top / name).read_bytes() for name in names}

    page.locator("input[webkitdirectory]").set_input_files(top)
    page.get_by_label("Name").fill("chosen")
    press(page, "Upload")
    expect(page.get_by_text("Uploaded chosen.")).to_be_visible()
    assert len({dataset.sha256 for dataset in server.client.datasets()}) == 1


def test_a_refusal_names_the_file_and_a_windows_zip_can_be_given_its_code_page(page, server):
    choose(page, "notes été.zip", b"no archive")
    expect(alert := page.get_by_role("alert")).to_contain_text(re.compile("notes été.zip: .*zip or tar", re.IGNORECASE))
    expect(alert).not_to_contain_text("body")
    press(page, "Dismiss")
    choose(page, "Straße.zip", zipped(SXo="x", other="y").replace(b"SXo", "São".encode("cp850")))
    page.get_by_label("Language of the Windows").select_option("cp850")
    expect(page.get_by_text("Uploaded Strasse.")).to_be_visible()
    assert stored(server, "Strasse") == {"São": b"x", "other": b"y"}


def test_a_replacement_is_asked_for_and_stop_while_unpacking_keeps_the_old_files(page, server, monkeypatch):
    server.http.put("/v1/datasets/pets", content=zipped(a="old", b="old"))
    begun, go = hold_the_next_unpacking(monkeypatch)
    choose(page, "pets.zip", new := zipped(a="new", b="new"))
    expect(page.get_by_role("dialog", name="Replace this data set?")).to_contain_text("2 files")
    press(page, "Replace")
    expect(page.get_by_text("Unpacking")).to_be_visible()
    until(begun.is_set)
    press(page, "Stop")
    expect(page.get_by_text("Nothing was changed")).to_be_visible()
    until(lambda: not list(server.home.rglob("body")))
    go.set()
    assert stored(server, "pets")["a"] == b"old"
    choose(page, "pets.zip", new)
    press(page, "Replace")
    expect(page.get_by_text("Uploaded pets.")).to_be_visible()
    assert stored(server, "pets")["a"] == b"new"


def test_an_upload_that_another_client_overtakes_replaces_nothing(page, server, monkeypatch):
    begun, go = hold_the_next_unpacking(monkeypatch)
    choose(page, "race.zip", zipped(a="mine", b=""))
    expect(page.get_by_text("Unpacking")).to_be_visible()
    until(begun.is_set)
    server.http.put("/v1/datasets/race", content=zipped(a="theirs", b=""))
    go.set()
    press(page, "Upload it all the same")
    press(page, "Keep the old one")
    press(page, "Dismiss")
    assert stored(server, "race")["a"] == b"theirs"


def test_a_delete_names_the_jobs_that_need_the_upload(page, server, checks, monkeypatch, tmp_path):
    hold_the_queue(monkeypatch)
    checks.go.set()
    server.client.upload("arrays", write_data(tmp_path / "arrays.npz"))
    job = server.client.submit(tiny_spec(path="arrays", name="its user"))
    page.poll_now()
    press(page, "Delete")
    expect(dialog := page.get_by_role("dialog")).to_contain_text(re.compile("cannot be deleted.*its user.*queued"))
    press(page, "Back")
    server.client.cancel(job.id)
    press(page, "Delete")
    expect(dialog).to_contain_text(re.compile("no longer resume.*its user.*cancelled"))
    press(page, "Delete")
    expect(page.get_by_text("No uploads yet")).to_be_visible()
