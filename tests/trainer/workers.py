"""Run real workers. Starting a fleet takes longest, so one fleet can do many launches in turn."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import psutil

from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.run_folder.folder import RunFolder
from tests.comms.ranks import MPIEXEC, ROOT, launch, on_ranks
from tests.trainer.fleets import SMALL

TOKEN = "a-secret-that-no-file-may-hold"
LINEAR = {"layers": [{"name": "fc", "op": "linear", "features": "classes", "bias": False}]}
SPEC = {  # 17 samples to train on: each epoch ends with a batch of one
    "model": SMALL,
    "data": {"builtin": "synthetic", "samples": 34, "val_fraction": 0.5, "image_size": 8, "classes": 5},
    "train": {"steps": 7, "batch_size": 8, "last_batch": "short", "log_every": 3, "reproducible": True}
    | {"optimizer": {"name": "sgd", "lr": 0.1}, "schedule": "constant"},
    "fleet": {"threads": 1},
    "guard": {},
    "comms": {},
    "checkpoint": {"keep_last": 100},
}


def write_spec(folder, **changes):
    """Keys are merged into their section, but a model or data replaces the whole one."""
    whole = ("model", "data", "seed")
    merged = {name: new if name in whole else SPEC[name] | new for name, new in changes.items()}
    folder.mkdir(exist_ok=True)
    (folder / "spec.json").write_text(json.dumps(SPEC | merged))
    return folder / "spec.json"


def work(ranks, folder, *flags, **changes):
    """The command itself."""
    spec = write_spec(folder, **changes)
    process = launch(ranks, "-m", "fusefleet.cli", "worker", spec, *flags, "--out", folder / "run")
    return process, RunFolder(folder / "run")


def scalar_data(path, train, val=(1,)):
    """Images of one pixel, all labelled 0."""
    arrays = {}
    for split, values in {"train": train, "val": val}.items():
        arrays[f"{split}/images"] = np.array(values, np.float32).reshape(-1, 1, 1)
        arrays[f"{split}/labels"] = np.zeros(len(values), np.int64)
    np.savez(path, **arrays)
    return {"path": str(path), "classes": 2, "shuffle": False}


def events(run, kind):
    return [event for event in run.read_events() if event["type"] == kind]


def story(run):
    """Without the notes, or the checkpoints, whose place depends on the disk's speed."""
    told = (event for event in run.read_events() if event["type"] not in ("checkpoint", "note"))
    return ", ".join(f"{event.get('action', event['type'])} {event.get('step', '')}".strip() for event in told)


def saved(run):
    return [event["step"] for event in events(run, "checkpoint")]


def kept(run):
    return [info.step for info in run.list_checkpoints()]


def checkpoint(run, name="latest"):
    return read_checkpoint(run.find_checkpoint(name).path)


def bits(run, name="latest"):
    found = checkpoint(run, name)
    return {name: tensor.tobytes() for name, tensor in (found.model | found.solver).items()}


@dataclass(frozen=True)
class Turn:
    """One launch, in the folder `name`. `at` says what the last rank does just before which step."""

    name: str
    changes: dict = field(default_factory=dict)
    at: dict = field(default_factory=dict)  # a function of the run folder, or `pause`, `cancel` or a signal
    before: object = None  # what rank 0 does to the run folder first
    reason: str | None = None


@dataclass(frozen=True)
class CopyOf:
    """For `before`: start from another turn's run folder."""

    name: str

    def __call__(self, run):
        shutil.copytree(run.path.parents[1] / self.name / "run", run.path)


def take_turns(ranks, folder, turns):
    """Each turn's exit status, on which the ranks must agree. Every turn has `--resume`."""
    first, *others = on_ranks(ranks, in_turn, folder, turns)
    assert others == [first] * len(others)
    return first


def in_turn(fleet, folder, turns):
    from fusefleet.trainer import loop, worker

    learning_rate, statuses = loop.learning_rate, []
    for turn in turns:
        run = RunFolder(folder / turn.name / "run")

        def intrude(train, step, total_steps, at=dict(turn.at), run=run):  # noqa: B006
            if (what := at.pop(step, None)) is not None:
                if fleet.rank == fleet.size - 1:
                    _do(what, run)
                fleet.all_gather(None)  # rank 0 must not look for a request before it is there
            return learning_rate(train, step, total_steps)

        if fleet.rank == 0:
            write_spec(folder / turn.name, **turn.changes)
            if turn.before:
                _do(turn.before, run)
        fleet.all_gather(None)
        loop.learning_rate = intrude
        statuses.append(worker.run_worker(folder / turn.name / "spec.json", run.path, resume=True, reason=turn.reason))
        fleet.all_gather(None)
    return statuses


def _do(what, run):
    if isinstance(what, signal.Signals):
        os.kill(os.getpid(), what)
    elif isinstance(what, str):
        run.request_stop(what)
    else:
        what(run)


@contextmanager
def running(ranks, folder, **changes):
    """The command, once it has trained a little: its launcher, its ranks' processes and its run folder."""
    spec, run = write_spec(folder, **changes), RunFolder(folder / "run")
    command = [MPIEXEC, "-n", str(ranks), sys.executable, "-m", "fusefleet.cli", "worker", spec, "--out", run.path]
    with (folder / "output").open("w") as output:
        launcher = psutil.Popen(
            command,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | {"FUSEFLEET_TOKEN": TOKEN},
        )
    family = [launcher]
    try:

        def is_training():
            assert launcher.poll() is None, (folder / "output").read_text()
            return sum(status.step > 0 for status in run.read_statuses()) == ranks

        wait_until(is_training)
        family += launcher.children(recursive=True)
        yield launcher, [psutil.Process(status.pid) for status in run.read_statuses()], run
    finally:
        with suppress(psutil.Error):
            family += launcher.children(recursive=True)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        launcher.wait()


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def log(run, rank=0):
    return run.log_path(rank).read_text()
