import hashlib
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.configs.errors import InputError
from fusefleet.configs.events import Eval, Failed, Finished
from fusefleet.run_folder.folder import Failure, RankStatus, RunFolder
from tests.checkpoints.examples import checkpoint


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


def steps(run):
    return [info.step for info in run.list_checkpoints()]


def test_a_run_needs_a_new_or_empty_folder(tmp_path):
    assert RunFolder.create(tmp_path).log_path(3) == tmp_path / "logs/rank-3.log"
    with pytest.raises(InputError, match="is not empty"):
        RunFolder.create(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot make the run folder"):
        RunFolder.create(tmp_path / "file")


def test_a_missing_folder_reads_as_empty(tmp_path):
    run = RunFolder(tmp_path / "none")
    assert run.read_events() == run.list_checkpoints() == run.read_statuses() == []
    assert run.read_failure() is run.find_checkpoint("best") is None


def test_events_are_strict_json(run):
    run.append_event(Eval(step=np.int64(3), epoch=1, samples=5, loss=np.float32("nan"), accuracy=float("inf")))
    event = json.loads((run.path / "events.jsonl").read_text(), parse_constant=pytest.fail)
    assert event.pop("time") > 0
    assert event == {"seq": 1, "type": "eval", "step": 3, "epoch": 1, "samples": 5, "loss": None, "accuracy": None}


def test_events_can_be_read_from_any_seq(run):
    for step in range(30):
        assert run.append_event(Failed(step=step, message="é\n" * step**2)) == step + 1
    for after in range(33):
        assert [event["seq"] for event in run.read_events(after)] == list(range(after + 1, 31))
    assert [event["seq"] for event in run.read_events(4, limit=2)] == [5, 6]


def test_a_half_written_event_is_hidden_and_then_replaced(run):
    run.append_event(Finished(step=1, outcome="completed"))
    with (run.path / "events.jsonl").open("a") as file:
        file.write('{"seq": 2, "message": "' + "x" * 5000)
    assert (len(run.read_events()), run.read_events(1)) == (1, [])
    run.append_event(Finished(step=2, outcome="completed"))
    assert [json.loads(line)["seq"] for line in (run.path / "events.jsonl").read_text().splitlines()] == [1, 2]


def test_writers_at_once_never_share_a_seq(run):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run.append_event, [Finished(step=1, outcome="completed")] * 200))
    assert [event["seq"] for event in run.read_events()] == list(range(1, 201))


def test_a_long_log_is_not_read_whole(run):
    (run.path / "events.jsonl").write_text("".join(f'{{"seq": {seq}}}\n' for seq in range(1, 500_001)))
    before = psutil.Process().io_counters().read_chars
    run.append_event(Finished(step=1, outcome="completed"))
    assert [event["seq"] for event in run.read_events(499_999)] == [500_000, 500_001]
    assert psutil.Process().io_counters().read_chars - before < (run.path / "events.jsonl").stat().st_size / 4


@pytest.mark.parametrize(("tie_break", "best"), [("earlier", 9), ("loss", 10)])
def test_the_last_few_and_the_best_are_kept(run, tie_break, best):
    history = {0: {}, 9: {"accuracy": 0.9, "loss": 0.5}, 10: {"accuracy": 0.9, "loss": 0.2}, 11: {}, 12: {}}
    history[100] = {"accuracy": 0.1, "loss": float("nan")}
    for step, metrics in history.items():
        run.save_checkpoint(checkpoint(step, metrics=metrics, policy={"keep_last": 2, "tie_break": tie_break}))
    assert steps(run) == [best, 12, 100]
    assert sorted((run.path / "checkpoints").iterdir()) == sorted(info.path for info in run.list_checkpoints())
    assert [run.find_checkpoint(name).step for name in ("best", "latest", "step-0012")] == [best, 100, 12]
    assert {run.find_checkpoint(name) for name in ("step-11", "step-", "../events.jsonl")} == {None}


def test_without_evaluation_the_latest_is_best(run):
    for step in (1, 2, 2):
        saved = run.save_checkpoint(checkpoint(step))
    assert (steps(run), run.find_checkpoint("best")) == ([1, 2], saved)
    content = saved.path.read_bytes()
    assert (saved.name, saved.size, saved.sha256) == ("step-2", len(content), hashlib.sha256(content).hexdigest())


def test_a_download_outlives_pruning(run):
    first = run.save_checkpoint(checkpoint(1))
    with first.path.open("rb") as download:
        run.save_checkpoint(checkpoint(2, policy={"keep_last": 1}))
        assert steps(run) == [2]
        assert hashlib.file_digest(download, "sha256").hexdigest() == first.sha256


def test_a_killed_writer_leaves_only_whole_checkpoints(run):
    run.save_checkpoint(checkpoint(1))
    code = """
import os, pathlib, signal, sys
from fusefleet.checkpoints.format import CheckpointData, read_checkpoint
from fusefleet.run_folder.folder import RunFolder

class Fatal:
    def __array__(self, dtype=None, copy=None):
        os.kill(os.getpid(), signal.SIGKILL)

run = RunFolder(pathlib.Path(sys.argv[1]))
last = read_checkpoint(run.find_checkpoint("latest").path)
run.save_checkpoint(CheckpointData(**vars(last) | {"step": 2, "solver": {"w": Fatal()}}))
"""
    assert subprocess.run([sys.executable, "-c", code, run.path]).returncode == -signal.SIGKILL
    assert steps(run) == [read_checkpoint(path).step for path in run.path.glob("checkpoints/*.h5")] == [1]
    run.save_checkpoint(checkpoint(2))
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["step-1.h5", "step-2.h5"]


def test_cancel_status_and_failure_pass_through_the_folder(run):
    other = RunFolder(run.path)
    assert run.stop_request() is None
    for how in ("cancel", "pause"):
        other.request_stop(how)
        assert run.stop_request() == "cancel"

    for rank, done in [(10, 1), (2, 1), (10, 5)]:
        run.write_status(RankStatus(rank=rank, host="a", pid=1, phase="compiling", done=done, total=9))
    assert [(status.rank, status.done) for status in other.read_statuses()] == [(2, 1), (10, 5)]

    cause = Failure(rank=1, code="blowup", message="NaN", time=1.0)
    run.write_failure(Failure(rank=0, code="error", message="lost rank 1", time=2.0))
    run.write_failure(cause)
    assert other.read_failure() == cause

    other.clear_for_launch()
    assert (run.stop_request(), run.read_failure(), run.read_statuses()) == (None, None, [])


def test_an_event_that_names_a_file_in_no_encoding_is_read(run):
    run.append_event(Finished(step=1, outcome="completed", message="caf\udce9.png"))
    assert [event["message"] for event in run.read_events()] == ["caf\udce9.png"]
