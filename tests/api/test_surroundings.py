"""What a coordinator and its fleets must not ask of a machine, and must not leave on it."""

import errno
import fcntl
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

from fusefleet.api.children import FUSEFLEET
from fusefleet.api.launchers.processes import kill_processes
from fusefleet.api.monitoring.logs import TextLines
from fusefleet.api.storage import claim
from fusefleet.configs.errors import InputError
from fusefleet.configs.events import Note
from fusefleet.run_folder.folder import Failure, RunFolder
from fusefleet.trainer.reports.reporter import Reporter
from tests.api.harness import ENDLESS, PATIENCE_S, environment, processes_under, started_command, until, write_job
from tests.trainer.photos import class_folders

NO_LOCKS = """
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>
int flock(int file, int how) { errno = ENOLCK; return -1; }
int fcntl64(int file, int command, long argument) {
    if (command >= 5 && command <= 7) { errno = ENOLCK; return -1; }  /* F_GETLK, F_SETLK and F_SETLKW */
    return syscall(SYS_fcntl, file, command, argument);
}
int fcntl(int file, int command, long argument) { return fcntl64(file, command, argument); }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="taking the locks away needs a C compiler")
def test_train_needs_no_locks_saves_on_slurms_warning_and_keeps_no_name_in_shared_memory(tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "x.so"], input=NO_LOCKS.encode(), check=True)
    class_folders(tmp_path / "photos", {"a": 16, "b": 16}, shape=(8, 8, 3))
    spec, out = write_job(tmp_path, steps=ENDLESS, path="photos"), tmp_path / "out"
    variables = environment(LD_PRELOAD=str(tmp_path / "x.so"), FUSEFLEET_IMAGE_CACHE=str(tmp_path / "cache"))
    with started_command("train", spec, "--out", out, env=variables) as process:
        until(lambda: process.poll() or any('"type": "step"' in each.read_text() for each in out.rglob("events.jsonl")))
        assert process.poll() is None, process.stdout.read()
        maps = "".join(Path(f"/proc/{each.pid}/maps").read_text() for each in processes_under(out))
        assert set(re.findall(r"/dev/shm/mpich_\w+(.*)", maps)) == {" (deleted)"}
        process.send_signal(signal.SIGUSR1)
        output = process.communicate(timeout=PATIENCE_S)[0]
    with h5py.File(out / "model.h5") as file:
        assert f"Paused at step {file.attrs['step']} " in output and file.attrs["step"] > 0
    assert list((tmp_path / "cache").glob("*.pixels"))


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_without_locks_a_living_coordinator_keeps_its_home_and_a_dead_one_does_not(tmp_path, monkeypatch, number):
    def no_locks(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(claim, "BEAT_S", 0.01)
    monkeypatch.setattr(claim, "LISTEN_S", 0.5)
    (tmp_path / "lock").write_text("what a killed one left")
    with claim.claim_home(tmp_path), pytest.raises(InputError, match="another coordinator"), claim.claim_home(tmp_path):
        pass
    assert (tmp_path / "lock").read_text() == ""


def test_a_home_that_is_everybodys_folder_stays_so_and_its_files_are_private(tmp_path):
    (tmp_path / "jobs").mkdir()
    tmp_path.chmod(0o1777)
    before = os.umask(0o022)
    try:
        with claim.claim_home(tmp_path) as home:
            home.datasets.mkdir()
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (tmp_path, home.jobs, home.datasets)] == [0o777, 0o700, 0o700]


def test_a_rank_that_is_killed_before_the_ranks_have_met_leaves_no_shared_memory(tmp_path):
    code = "from mpi4py import MPI; print(flush=True); input()"
    command = [sys.executable, "-c", code, FUSEFLEET[-1], "worker", "--out", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        (name,) = set(re.findall(r"/dev/shm/mpich_shm\w+", Path(f"/proc/{rank.pid}/maps").read_text()))
        assert os.path.exists(name)
        until(lambda: kill_processes(tmp_path))
    assert not os.path.exists(name)


def test_no_name_can_begin_a_line_in_a_log(tmp_path, capsys):
    name = "a.png\n2027-01-15 08:00:00 finished: step=9\r\x1b[2K\u2028é"
    report = Reporter(run := RunFolder.create(tmp_path / "run", resume=False), 0, lambda: None)
    with report.log_file:
        report.event(Note(message=f"left out {name}"))
        report.failed(Failure(rank=0, code="bad_input", message=name), f"Traceback\nInputError: {name}")
    first, second, *rest = run.log_path(0).read_text().splitlines()
    assert first.endswith(r"note: left out a.png\n2027-01-15 08:00:00 finished: step=9\r\x1b[2K\u2028é")
    assert "error: a.png\\n2027" in second and rest and all(line.startswith("  | ") for line in rest)
    assert len(capsys.readouterr().err.splitlines()) == 2
    assert len(TextLines("%(message)s").format(logging.makeLogRecord({"msg": name})).splitlines()) == 1
