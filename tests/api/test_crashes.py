"""Fleets that die, and what their jobs then say. The soak has stalls, killed launchers and full disks."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from fusefleet.api.fleets import exit_causes
from fusefleet.api.launchers.mpi import find_mpiexec
from fusefleet.api.launchers.mpirun import Mpirun
from tests.api.harness import ENDLESS, problem, processes_under, service, stopped, tiny_spec, training, until

# Python imports this as it starts, so it reaches ranks that the coordinator launches.
FAULTY_RANK = """
import os
if os.environ.get("PMI_RANK") == "1":
    import fusefleet.trainer.stepper
    def step(*_):
        raise RuntimeError("the wires are crossed")
    fusefleet.trainer.stepper.Stepper.step = lambda *arguments, **options: step()
"""


@pytest.fixture
def server(tmp_path):
    with service(tmp_path) as running:
        yield running


def restarted(client, job):
    until(lambda: (now := client.job(job.id)).restarts > job.restarts or now.stopped)
    return training(client, job)


def test_crashes_are_restarted_a_bounded_number_of_times_and_each_is_explained(server, tmp_path, monkeypatch):
    vmstat, client = tmp_path / "vmstat", server.client
    vmstat.write_text("oom_kill 7\n")
    monkeypatch.setattr(exit_causes, "VMSTAT", vmstat)
    job = training(client, client.submit(tiny_spec(steps=ENDLESS, ranks=2, restarts=1)))
    until(lambda: client.checkpoints(job.id)[-1].step)

    os.kill(job.ranks[1].pid, signal.SIGSEGV)
    job = restarted(client, job)
    (crash,) = job.crashes
    assert (job.restarts, crash.code, crash.rank, crash.signal, crash.restarted) == (1, "killed", 1, "SIGSEGV", True)
    (resumed,) = until(lambda: [event for event in client.events(job.id) if event["type"] == "resumed"])
    assert resumed["reason"] == crash.message == "rank 1 was ended by SIGSEGV (signal 11)"
    assert resumed["step"] > 0

    vmstat.write_text("oom_kill 8\n")  # what the kernel does: count, then kill
    os.kill(job.ranks[0].pid, signal.SIGKILL)
    job = stopped(client, job)
    assert (job.state, job.error.code, job.restarts) == ("failed", "out_of_memory", 1)
    assert "rank 0 was ended by SIGKILL (signal 9): the kernel ran out of memory" in job.error.message
    assert "fleet.max_restarts" in job.error.message
    events = client.events(job.id)
    assert (events[-1]["type"], events[-1]["message"]) == ("failed", job.error.message)
    assert [(event["ranks"], event["threads"]) for event in events if event["type"] == "started"] == [(2, 1)] * 2
    assert processes_under(server.home) == []

    # A resume brings new restarts, and here another fleet. SIGTERM costs one, and no step.
    job = training(client, client.resume(job.id, {"fleet": {"ranks": 1}}))
    assert (len(job.ranks), job.error) == (1, None)
    psutil.Process(job.ranks[0].pid).terminate()
    until(lambda: client.job(job.id).restarts == 2)
    client.cancel(job.id)
    job = stopped(client, job)
    assert [crash.code for crash in job.crashes] == ["killed", "out_of_memory", "terminated"]
    assert (job.state, job.crashes[-1].step) == ("cancelled", client.checkpoints(job.id)[-1].step)


@pytest.fixture
def small_cgroup():
    """Inside this process's own, so that every limit on that holds too."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    top, limit = (f"memory{own['memory']}", "limit_in_bytes") if "memory" in own else (f".{own.get('')}", "max")
    group = Path("/sys/fs/cgroup", top, f"fusefleet-test-{os.getpid()}")
    with ExitStack() as held:
        try:
            group.mkdir()
            held.callback(group.rmdir)
            with (group / f"memory.{limit}").open("r+") as file:
                file.write(str(40 << 20))  # less than a rank's imports take
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup here: {error}")
        if psutil.swap_memory().total:
            (group / ("memory.swappiness" if "memory" in own else "memory.swap.max")).write_text("0")
        yield group
        until(lambda: not (group / "cgroup.procs").read_text())


def test_a_rank_that_the_kernel_kills_for_memory_says_so(tmp_path, small_cgroup):
    mpiexec = tmp_path / "mpiexec"
    mpiexec.write_text(f'#!/bin/sh\necho $$ > {small_cgroup}/cgroup.procs && exec {find_mpiexec()} "$@"\n')
    mpiexec.chmod(0o755)
    with service(tmp_path, launchers={"mpirun": Mpirun(mpiexec=str(mpiexec))}) as server:
        job = stopped(server.client, server.client.submit(tiny_spec(restarts=0)))
    assert (job.state, job.error.code, job.crashes[0].signal) == ("failed", "out_of_memory", "SIGKILL")
    assert "the kernel ran out of memory" in job.error.message


def test_a_quota_is_named_and_costs_no_restart_even_if_no_rank_could_write_of_it(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with service(tmp_path, launchers={"mpirun": Mpirun(mpiexec="false")}) as server:
        monkeypatch.setattr("fusefleet.api.storage.disk_space.tempfile.TemporaryFile", refuse)
        silent = stopped(server.client, server.client.submit(tiny_spec()))
        monkeypatch.setattr("fusefleet.api.launchers.mpirun.MpirunFleet.start", refuse)
        unlaunched = stopped(server.client, server.client.resume(silent.id))
    for job in (silent, unlaunched):
        assert (job.state, job.error.code, job.restarts) == ("failed", "disk_full", 0)
        assert "quota" in job.error.message


def test_an_exception_on_one_rank_is_shown_and_not_retried(server, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_RANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    job = stopped(server.client, server.client.submit(tiny_spec(ranks=2)))
    assert (job.state, job.error.code, job.restarts, job.crashes[0].rank) == ("failed", "exception", 0, 1)
    assert "RuntimeError: the wires are crossed" in job.error.message
    assert processes_under(server.home) == []


def test_a_rank_that_dies_while_pausing_is_recorded(server):
    job = training(server.client, server.client.submit(tiny_spec(steps=ENDLESS)))
    os.kill(job.ranks[0].pid, signal.SIGSTOP)
    server.client.pause(job.id)
    os.kill(job.ranks[0].pid, signal.SIGKILL)
    job = stopped(server.client, job)
    assert (job.state, [(crash.rank, crash.restarted) for crash in job.crashes]) == ("paused", [(0, False)])


def test_a_check_that_is_killed_is_a_refusal_and_not_a_server_error(server, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "Killed" in problem(server.http.post("/v1/jobs", json=tiny_spec()), 422)


def test_the_coordinator_loads_neither_mpi_nor_a_compiler():
    code = "import sys, fusefleet.api.server; print({'mpi4py', 'llvmlite', 'numba'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_another_mpis_library_is_refused_and_not_retried(server, monkeypatch):
    monkeypatch.setenv("MPI4PY_MPIABI", "openmpi")
    job = stopped(server.client, server.client.submit(tiny_spec()))
    assert (job.state, job.error.code, job.restarts) == ("failed", "invalid_input", 0)
    assert "another MPI's library" in job.error.message


@pytest.mark.parametrize(
    ("statuses", "before", "code", "rank", "said"),
    [
        ("0,9,0", 3, "killed", 1, "not by the kernel"),
        ("0,9,0", None, "killed", 1, "when memory runs out"),
        ("9,9,9", 2, "out_of_memory", None, "a rank was ended by SIGKILL"),  # before MPI had started
        ("9,9,134", 2, "killed", 2, "SIGABRT"),  # with a core dump
        ("0,0\n[other] 0,11", None, "killed", 3, "SIGSEGV"),  # a line for each host
        ("9,256", 2, "fleet_lost", None, "gave no reason"),
    ],
)
def test_the_launchers_own_kills_are_not_blamed(tmp_path, monkeypatch, statuses, before, code, rank, said):
    (tmp_path / "vmstat").write_text("oom_kill 3\n")
    monkeypatch.setattr(exit_causes, "VMSTAT", tmp_path / "vmstat")
    (tmp_path / "log").write_text(f"[mpiexec@node] Exit codes: [localhost] {statuses}\n")
    cause = exit_causes.find_exit_cause(tmp_path / "log", 9, before)
    assert (cause.code, cause.rank, said in cause.message) == (code, rank, True)
