"""Finds and kills a fleet's processes on this host.

A fleet is known by its run folder, which ends the command line of `mpiexec` and of every rank. Process ids would not
do: they are reused, MPICH gives each rank a session of its own, and a coordinator can die between starting a fleet and
writing its id down.
"""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from fusefleet.api.children import FUSEFLEET

_PROXY = "hydra_pmi_proxy"  # stands between MPICH's launcher and its ranks


def find_mpiexec_process(out: Path) -> psutil.Process | None:
    return next((process for process, command in _members(out).items() if "-n" in command), None)


def kill_processes(out: Path) -> bool:
    """True once none is left, so call it until then."""
    processes = set(_members(out))
    for process in list(processes):
        with suppress(psutil.Error):
            processes.update(process.children(recursive=True))
            if (parent := process.parent()) and parent.name() == _PROXY:  # it may have lost its launcher
                processes.add(parent)
    alive = list(filter(is_alive, processes))
    for process in alive:
        with suppress(psutil.NoSuchProcess):
            process.suspend()  # so that it maps no more shared memory
            _unlink_shared_memory(process.pid)
            process.kill()
    return not alive


def _members(out: Path) -> dict[psutil.Process, list[str]]:
    members = {}
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            command = process.cmdline()
            if command[-2:] == ["--out", str(out)] and (FUSEFLEET[-1], "worker") in itertools.pairwise(command):
                members[process] = command
    return members


def _unlink_shared_memory(pid: int) -> None:
    """Ranks remove MPICH's files themselves, but only once they have all met."""
    with suppress(OSError):
        for name in re.findall(rb" (/dev/shm/mpich_\w+)$", Path(f"/proc/{pid}/maps").read_bytes(), re.MULTILINE):
            Path(os.fsdecode(name)).unlink(missing_ok=True)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
