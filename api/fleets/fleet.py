"""The processes of one fleet: starting them with `mpiexec`, finding them again, and ending them."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fusefleet.api.admission.roots import real_path
from fusefleet.api.auth import TOKEN_VARIABLE
from fusefleet.api.children import dying_with_this_thread
from fusefleet.api.fleets.autopsy import Cause
from fusefleet.api.launchers.config import SRUN, Launcher, Mpirun
from fusefleet.api.settings import Settings
from fusefleet.api.storage.home import JobFolder
from fusefleet.api.storage.record import Record

# -P: a folder named like one of our imports in the working directory must not be taken for it.
FUSEFLEET = (sys.executable, "-P", "-m", "fusefleet.cli")

_ROOTS_VARIABLE = "FUSEFLEET_DATA_ROOTS"
_REASON_LENGTH = 300
_PROXY = "hydra_pmi_proxy"  # stands between MPICH's launcher and its ranks


@dataclass(frozen=True)
class Fleet:
    """A fleet is known by its run folder, which ends the command line of the launcher and of every rank.

    Process ids would not do: they are reused, MPICH gives each rank a session of its own, and a coordinator can
    die between starting a fleet and writing its id down.
    """

    out: Path
    launcher: psutil.Process | None
    child: subprocess.Popen[bytes] | None = None  # only a launcher that we started has an exit status for us

    def is_running(self) -> bool:
        if self.child:
            return self.child.poll() is None
        return self.launcher is not None and _is_alive(self.launcher)

    def exit_status(self) -> int | None:
        return self.child.poll() if self.child else None

    def is_waiting(self) -> bool:
        return False

    def hurry(self) -> None:
        """Its end is near. Here that costs nothing to look for anyway."""

    def cause(self) -> Cause | None:
        return None

    def kill(self) -> bool:
        """Kill whatever is left. True once nothing is, so call it until then."""
        processes = set(_members(self.out))
        for process in list(processes):
            with suppress(psutil.Error):
                processes.update(process.children(recursive=True))
                if (parent := process.parent()) and parent.name() == _PROXY:  # it may have lost its launcher
                    processes.add(parent)
        alive = [process for process in processes if _is_alive(process)]
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                process.suspend()  # so that it maps nothing more
                _unlink_shared_memory(process.pid)
                process.kill()
        return not alive and not self.is_running()


def child_environment(settings: Settings) -> dict[str, str]:
    """Without the token, and with the data roots, to which workers hold the files that a user's data names."""
    environment = {name: value for name, value in os.environ.items() if name not in (TOKEN_VARIABLE, _ROOTS_VARIABLE)}
    if not settings.private:
        environment[_ROOTS_VARIABLE] = os.pathsep.join(str(real_path(root)) for root in settings.data_roots)
    return environment


def find_mpiexec() -> str:
    """The launcher of the `mpich` wheel. It comes before PATH, whose launcher may belong to another MPI."""
    folders = [
        sysconfig.get_path("scripts"),
        str(Path(sys.executable).parent),
        sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")),
        *os.get_exec_path(),
    ]
    if found := shutil.which("mpiexec", path=os.pathsep.join(folders)):
        return found
    raise FileNotFoundError(f"no mpiexec in {folders[0]} or on PATH; `pip install mpich` brings one")


def mpi_command(folder: JobFolder, record: Record, launcher: Launcher) -> list[str]:
    """In a Slurm allocation, `mpiexec` finds its hosts by itself."""
    hosts = record.hosts or ("localhost",)
    each, extra = divmod(record.ranks, len(hosts))
    slots = ",".join(f"{host}:{each + (index < extra)}" for index, host in enumerate(hosts))
    ssh = launcher.ssh if isinstance(launcher, Mpirun) and record.hosts else None
    if launcher.mpi == "mpich":
        command = [launcher.mpiexec or find_mpiexec(), "-print-all-exitcodes"]
        # `fork`: inside an allocation, MPICH would otherwise send a local fleet's ranks to the other hosts.
        reach = ["-launcher", "ssh", "-launcher-exec", shutil.which(ssh) or ssh] if ssh else ["-launcher", "fork"]
        reach = ["-launcher", "slurm"] if ssh == SRUN else reach
        command += [] if record.in_slurm else [*reach, "-hosts", slots]
    else:
        # The ranks divide their host's CPUs among themselves, and the coordinator has counted the slots.
        command = [launcher.mpiexec or _find_open_mpiexec(), "--bind-to", "none", "--oversubscribe"]
        command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        command += ["--mca", "plm_rsh_agent", ssh] if ssh and ssh != SRUN else []
        command += [] if record.in_slurm else ["--host", slots]
        ours = [name for name in os.environ if name.startswith(("FUSEFLEET_", "HF_HOME")) and name != TOKEN_VARIABLE]
        for name in sorted({*ours, *launcher.environment, _ROOTS_VARIABLE} if record.hosts else ()):
            command += ["-x", name]  # unlike MPICH, it sends no others to other hosts
    reason = " ".join(record.reason.replace("\0", " ").split())[:_REASON_LENGTH]
    worker = [*FUSEFLEET, "worker", str(folder.spec), "--resume", f"--reason={reason}", "--out", str(folder.out)]
    return [*command, "-n", str(record.ranks), *worker]


def _find_open_mpiexec() -> str:
    if found := shutil.which("mpiexec.openmpi") or shutil.which("prterun") or shutil.which("orterun"):
        return found
    raise FileNotFoundError("Open MPI's launcher is not on PATH; give its path as the launcher's `mpiexec`")


def launch(folder: JobFolder, record: Record, launcher: Launcher, settings: Settings) -> Fleet:
    """Start the record's ranks, on its CPUs or hosts. A private coordinator's fleet dies with the calling thread."""
    die_with_us = dying_with_this_thread()

    def confine() -> None:  # runs between fork and exec, so it makes system calls and takes no lock
        if record.cpus and sys.platform == "linux":
            os.sched_setaffinity(0, record.cpus)
        if settings.private:
            die_with_us()

    command = mpi_command(folder, record, launcher)
    with folder.launcher_log(record.launch).open("ab") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=folder.path if record.hosts else None,  # other hosts must have it too
            env=child_environment(settings) | launcher.environment,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C and hang-up
            preexec_fn=confine,
        )
    return Fleet(folder.out, psutil.Process(child.pid), child)


def find(folder: JobFolder) -> Fleet:
    """The fleet that an earlier coordinator started. It may have ended, or be ranks that lost their launcher."""
    launchers = (process for process, command in _members(folder.out).items() if "-n" in command)
    return Fleet(folder.out, next(launchers, None))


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


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
