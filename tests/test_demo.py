"""The README's walk-through, as it is written. Its job is `make demo`'s: two ranks, tuned kernels and real images."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import h5py
import pytest

from tests.api.harness import end_processes_under, environment

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_walk_through_learns_and_leaves_a_checkpoint_that_h5py_reads(tmp_path):
    try:
        socket.create_server(("127.0.0.1", 8470)).close()
    except OSError:
        pytest.skip("the walk-through's port, 8470, is in use")
    (script,) = re.findall(r"```sh\n(.*?)```", README.partition("## As a service")[2].partition("\n## ")[0], re.DOTALL)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    with (tmp_path / "output").open("w") as output:  # not a pipe, which the coordinator would hold open
        options = {"cwd": tmp_path, "env": environment(no_proxy="localhost"), "stdout": output, "stderr": output}
        with subprocess.Popen(["bash", "-eo", "pipefail", "-c", script], start_new_session=True, **options) as shell:
            try:
                shell.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
                end_processes_under(tmp_path)
    said = (tmp_path / "output").read_text()
    assert shell.returncode == 0, said
    assert ("accuracy" in said, "(10, 64) Ankle boot" in said) == (True, True), said

    (log,) = tmp_path.glob("runs/home/jobs/*/run/events.jsonl")
    events = list(map(json.loads, log.read_text().splitlines()))
    last = {event["type"]: event for event in events}
    assert (last["started"]["ranks"], last["eval"]["samples"], last["finished"]["message"]) == (2, 1000, "")
    assert last["eval"]["accuracy"] >= 0.8
    best = max((event for event in events if event["type"] == "eval"), key=lambda event: event["accuracy"])
    with h5py.File(tmp_path / "best.h5") as file:
        assert file.attrs["step"] == best["step"]
        assert file["model/conv1.weight"].shape == (16, 1, 3, 3)


def test_the_readme_lists_every_page_and_its_links_lead_somewhere():
    links = {link.partition("#")[0] for link in re.findall(r"\]\(([^)]+)\)", README) if "://" not in link}
    assert [link for link in links if not (ROOT / link).exists()] == []
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= links
