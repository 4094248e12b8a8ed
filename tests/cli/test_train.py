import os
import pty
import re
import signal
from contextlib import suppress
from pathlib import Path

import h5py
import psutil
import pytest

from fusefleet.cli.jobs.training import choose_spec
from fusefleet.configs.found import without_found
from fusefleet.configs.spec import load_spec
from tests.api.harness import (
    ENDLESS,
    PATIENCE_S,
    end_processes_under,
    environment,
    processes_under,
    read_until,
    run_command,
    started_command,
    until,
    write_data,
    write_job,
)

MARKUP = "[/bold] :smile: [red]"


@pytest.fixture(autouse=True)
def no_fleet_outlives_its_test(tmp_path):
    yield
    end_processes_under(tmp_path)


def step_of(path):
    with h5py.File(path) as file:
        return file.attrs["step"]


def test_two_ranks_on_one_core_with_nothing_on_the_path(tmp_path):
    write_job(tmp_path / "job", ranks=2, name=MARKUP)
    one_cpu = {min(os.sched_getaffinity(0))}
    result = run_command(
        *("train", "job/spec.yaml", "--out", "runs/a b"),
        cwd=tmp_path,
        env=environment(PATH=str(tmp_path)),
        preexec_fn=lambda: os.sched_setaffinity(0, one_cpu),
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert MARKUP in result.stdout
    assert "\x1b" not in result.stdout
    assert "2 rank(s)" in result.stdout
    assert re.findall(r"epoch (\d), step (\d+): accuracy", result.stdout) == [("1", "16"), ("2", "32"), ("3", "40")]
    assert float(re.search(r"Finished 40 steps with accuracy ([\d.]+)%", result.stdout)[1]) > 90
    out = tmp_path / "runs" / "a b"
    assert sorted(os.listdir(out)) == ["best.h5", "coordinator", "model.h5", "spec.yaml", "splits.csv"]
    assert step_of(out / "model.h5") == 40
    assert step_of(out / "best.h5") in (16, 32, 40)
    assert without_found(load_spec(out / "spec.yaml")) == load_spec(tmp_path / "job" / "spec.yaml")


def test_a_terminal_gets_a_bar_and_ctrl_c_pauses_until_resume(fusefleet, tmp_path):
    spec = write_job(tmp_path, steps=ENDLESS, name=MARKUP)
    ours, theirs = pty.openpty()
    options = {"stdout": theirs, "env": environment(TERM="xterm", COLUMNS="120"), "start_new_session": True}
    with started_command("train", spec, "--out", tmp_path / "out", **options) as process, open(ours, "rb", 0) as screen:
        os.close(theirs)
        shown = b""
        while not re.search(rb"training.*loss \d.* left", shown):
            shown += screen.read(4096)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        with suppress(OSError):  # how Linux reports that the other end has closed
            while True:
                shown += screen.read(4096)
        assert process.wait() == 1
    assert "━" in shown.decode()
    assert MARKUP in shown.decode()
    step = int(re.search(rb"Paused at step (\d+) .* Saved \S+model.h5", shown)[1])
    assert step_of(tmp_path / "out" / "model.h5") == step > 0
    assert processes_under(tmp_path) == []

    command = ("train", spec, "--out", tmp_path / "out")
    assert "with --resume" in fusefleet(*command, status=2).err
    assert "`seed` was 0 and is now 1" in fusefleet(*command, "--resume", "--set", "seed=1", status=2).err
    result = fusefleet(*command, "--resume", "--set", f"train.steps={step + 3}")
    assert (f"Going on from step {step}; " in result.out, result.err) == (True, "")
    assert step_of(tmp_path / "out" / "model.h5") == load_spec(tmp_path / "out" / "spec.yaml").train.steps == step + 3


def test_no_rank_outlives_a_command_that_is_killed_or_interrupted_twice(tmp_path):
    command = ("train", write_job(tmp_path, steps=ENDLESS, ranks=2), "--out", tmp_path / "out")
    with started_command(*command) as process:
        read_until(process, "accuracy")
        assert len(processes_under(tmp_path)) == 3
        process.kill()
    until(lambda: not processes_under(tmp_path))

    with started_command(*command, "--resume", "--set", "fleet.ranks=1") as process:  # the store still has it running
        read_until(process, "Going on from step")
        read_until(process, "accuracy")
        next(rank for rank in processes_under(tmp_path) if rank.name() != "mpiexec").suspend()
        process.terminate()
        read_until(process, "Pausing")
        process.terminate()
        read_until(process, "Stopped at once")
        assert process.wait() == 1
    until(lambda: not processes_under(tmp_path))


@pytest.mark.parametrize("lands_on_another_thread", [False, True])
def test_ctrl_c_during_the_check_leaves_nothing(tmp_path, lands_on_another_thread):
    spec = write_job(tmp_path)
    with started_command("train", spec, "--out", tmp_path / "out", start_new_session=True) as process:
        (check,) = until(lambda: [c for c in psutil.Process(process.pid).children() if "_check" in c.cmdline()])
        check.suspend()
        if lands_on_another_thread:  # Linux prefers the thread whose id is given
            os.kill(psutil.Process(process.pid).threads()[-1].id, signal.SIGINT)
        else:
            os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=PATIENCE_S)[0] == "Interrupted before the job began; nothing was kept.\n"
    assert not (tmp_path / "out").exists()
    assert not check.is_running()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"trian": {}}, "did you mean `train`?"),
        ({"path": "[red]absent.npz"}, "[red]absent.npz does not exist"),
        ({"model": {"layers": [{"name": "huge", "op": "conv", "filters": 2, "kernel": 9}]}}, "huge"),
        ({"ranks": 100_000}, "100000 ranks"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(fusefleet, tmp_path, options, named):
    result = fusefleet("train", write_job(tmp_path / "job", **options), "--out", "runs/new", status=2)
    assert (result.out, result.err.startswith("error: "), named in result.err) == ("", True, True)
    assert os.listdir(tmp_path) == ["job"]


def test_flags_can_take_the_place_of_a_spec(fusefleet, tmp_path):
    spec = write_job(tmp_path / "job")
    for arguments, named in (((), "give a SPEC, or --data"), ((spec, "--arch", "unet"), "not both")):
        assert named in fusefleet("train", *arguments, status=2).err
    chosen = choose_spec(None, Path("job/tiny.npz"), "resnet20", "start.h5", ["train.epochs=2"], remote=True)
    assert (chosen.data.path, chosen.model.arch, chosen.train.epochs) == (
        str(spec.with_name("tiny.npz")),
        "resnet20",
        2,
    )
    assert chosen.model.weights == "start.h5"  # it is not here, so the server is to find it


def test_a_folder_that_was_there_stays_as_it_was(fusefleet, tmp_path):
    spec = write_job(tmp_path / "job", path="absent.npz")
    (tmp_path / "empty").mkdir()
    for out, named in ((spec.parent, "is not empty"), (spec, "File exists"), (tmp_path / "empty", "absent.npz")):
        assert named in fusefleet("train", spec, "--out", out, status=2).err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "job", "spec.yaml", "tiny.npz"]


def test_a_failed_job_exits_with_1_and_says_why(fusefleet, tmp_path):
    spec = write_job(tmp_path, guard={"on_blowup": "fail"})
    write_data(tmp_path / "tiny.npz", poison=True)
    said = fusefleet("train", spec, "--out", "out", status=1).err
    assert "step 2" in said
    assert os.listdir(re.search(r"Logs: (.*)", said)[1]) == ["rank-0.log"]
    assert step_of(tmp_path / "out" / "model.h5") == 0
