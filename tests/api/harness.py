"""Real coordinators and tiny jobs, for the tests of api, client and cli."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import h5py
import httpx
import numpy as np
import psutil

from fusefleet.api.limits import Limits
from fusefleet.api.server import serving
from fusefleet.api.settings import Settings
from fusefleet.client import Client, Job

T = TypeVar("T")

TOKEN = "a-token-for-tests"
FUSEFLEET = [sys.executable, "-m", "fusefleet.cli"]
PATIENCE_S = 180  # only so that a fault ends in a failure, not a hang
ENDLESS = 100_000_000
LAYERS = [
    {"name": "c", "op": "conv_bn", "filters": 8, "kernel": 3, "padding": 1, "relu": True},
    {"name": "pool", "op": "global_avg_pool"},
    {"name": "fc", "op": "linear", "features": "classes"},
]


def write_data(path: Path, *, poison: bool = False) -> Path:
    """Dark images and bright ones: 256 to train on and 32 to evaluate."""
    labels = np.arange(288) % 2
    images = (np.random.default_rng(0).normal(0, 0.3, (288, 8, 8, 1)) + labels[:, None, None, None]).astype(np.float32)
    if poison:
        images[31, 7, 7, 0] = np.nan  # unshuffled, the last sample of step 2
    splits = {"train": slice(256), "val": slice(256, None)}
    arrays = {"images": images, "labels": labels}
    np.savez(path, **{f"{split}/{name}": array[cut] for split, cut in splits.items() for name, array in arrays.items()})
    return path


def tiny_spec(
    *, steps: int = 40, ranks: int = 1, path: str = "tiny.npz", restarts: int = 3, priority: int = 0, **sections: Any
) -> dict[str, Any]:
    return {
        "model": {"layers": LAYERS},
        "data": {"path": path, "shuffle": False},
        "train": {"steps": steps, "batch_size": 16, "reproducible": True, "optimizer": {"name": "sgd", "lr": 0.1}},
        "fleet": {"ranks": ranks, "threads": 1, "max_restarts": restarts, "priority": priority},
        **sections,
    }


def problem(response: httpx.Response, status: int) -> str:
    """The detail of what must be a problem document."""
    assert response.status_code == status, response.text
    assert response.headers["Content-Type"] == "application/problem+json"
    document = response.json()
    assert document["status"] == status
    assert document.keys() - {"errors"} == {"type", "title", "status", "detail", "code"}
    return document["detail"]


def bits(path: Path) -> dict[str, bytes]:
    """A checkpoint's weights, statistics and solver state."""
    with h5py.File(path) as file:
        names: list[str] = []
        file.visit(names.append)
        tensors = (name for name in names if name.startswith(("model/", "solver/")))
        return {name: file[name][()].tobytes() for name in tensors if isinstance(file[name], h5py.Dataset)}


def write_job(folder: Path, **options: Any) -> Path:
    """A spec file with its data beside it."""
    folder.mkdir(exist_ok=True)
    write_data(folder / "tiny.npz")
    (folder / "spec.yaml").write_text(json.dumps(tiny_spec(**options)))
    return folder / "spec.yaml"


def until(condition: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        with suppress(psutil.NoSuchProcess):  # a short-lived child, among those that it looks through
            if result := condition():
                return result
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def training(client: Client, job: Job) -> Job:
    """The job once it has taken a step."""
    until(lambda: ((now := client.job(job.id)).step and now.state == "running") or now.stopped)
    job = client.job(job.id)
    assert job.state == "running", job.error
    return job


def stopped(client: Client, job: Job) -> Job:
    return client.wait(job.id, timeout=PATIENCE_S)


def processes_under(folder: Path) -> list[psutil.Process]:
    """The launchers and ranks whose run folder is inside `folder`."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "worker" in (command := process.info["cmdline"] or []) and command[-1].startswith(f"{folder}/")
    ]


def end_processes_under(folder: Path) -> None:
    for process in processes_under(folder):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@dataclass(frozen=True)
class Service:
    url: str
    home: Path
    data: Path
    client: Client
    http: httpx.Client


@contextmanager
def service(folder: Path, limits: dict[str, Any] | None = None, **settings: Any) -> Iterator[Service]:
    """A coordinator in this process, on a real socket, with tiny.npz in its data root."""
    home, data = folder / "home", folder / "data"
    data.mkdir(exist_ok=True)
    write_data(data / "tiny.npz")
    settings["limits"] = Limits(**{"max_ranks": 2, **(limits or {})})
    try:
        with (
            serving(Settings(home=home, token=TOKEN, data_roots=(data,), **settings)) as url,
            Client(url, TOKEN) as client,
            httpx.Client(
                base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=PATIENCE_S, trust_env=False
            ) as http,
        ):
            yield Service(url, home, data, client, http)
    finally:
        end_processes_under(home)


def hold_the_queue(monkeypatch: Any) -> None:
    """As if other programs had taken the machine's memory."""
    full = psutil.virtual_memory()._replace(available=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full)


def environment(**variables: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "FUSEFLEET_TOKEN"} | variables


def run_command(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    options = {"env": environment(), "capture_output": True, "text": True, "timeout": PATIENCE_S, **options}
    return subprocess.run([*FUSEFLEET, *map(str, arguments)], **options)


@contextmanager
def started_command(*arguments: object, terminal: bool = False, **options: Any) -> Iterator[subprocess.Popen[str]]:
    options = {"env": environment(), "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options}
    limits = options.pop("limits", {})

    def prepare() -> None:
        # A shell that runs the tests in the background has them ignore Ctrl-C, and children would inherit that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for kind, limit in limits.items():
            resource.setrlimit(kind, (limit, limit))

    options["preexec_fn"] = prepare
    if terminal:
        ours, options["stdout"] = os.openpty()
    with subprocess.Popen([*FUSEFLEET, *map(str, arguments)], **options) as process:
        if terminal:
            os.close(options["stdout"])
            process.stdout = open(ours)  # noqa: SIM115 (the process closes it)
        try:
            yield process
        finally:
            process.kill()


def read_until(process: subprocess.Popen[str], pattern: str) -> re.Match[str]:
    lines = []
    for line in process.stdout:
        if found := re.search(pattern, line):
            return found
        lines.append(line)
    raise AssertionError(f"the command ended without printing {pattern!r}:\n{''.join(lines)}")


@contextmanager
def serve_command(folder: Path, *flags: object, **options: Any) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """`fusefleet serve` in a process of its own, and its URL."""
    with started_command(
        "serve", "--home", folder / "home", "--port", 0, "--data-root", folder, *flags, **options
    ) as process:
        yield process, read_until(process, r"Listening on (\S+)")[1]
