"""The `mpiexec` command that starts a job's ranks, for MPICH and for Open MPI."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from fusefleet.api.children import FUSEFLEET
from fusefleet.api.launchers.base import Launcher
from fusefleet.api.storage.home import JobFolder
from fusefleet.api.storage.record import Record
from fusefleet.configs.fields import Text

_REASON_LENGTH = 300


class MpiLauncher(Launcher):
    mpi: Literal["mpich", "openmpi"] = "mpich"
    mpiexec: Text | None = None  # None: the wheel's for MPICH, and the site's for Open MPI

    def mpi_command(self, folder: JobFolder, record: Record, options: Sequence[str] = ()) -> list[str]:
        """With no `options` that name hosts, `mpiexec` takes those of the batch job that it runs in."""
        if self.mpi == "mpich":
            command = [self.mpiexec or find_mpiexec(), "-print-all-exitcodes"]
        else:
            # The ranks divide their host's CPUs among themselves, and the coordinator has counted the slots.
            command = [self.mpiexec or _find_open_mpiexec(), "--bind-to", "none", "--oversubscribe"]
            command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        reason = " ".join(record.reason.replace("\0", " ").split())[:_REASON_LENGTH]
        worker = [*FUSEFLEET, "worker", str(folder.spec), "--resume", f"--reason={reason}", "--out", str(folder.out)]
        return [*command, *options, "-n", str(record.ranks), *worker]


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


def _find_open_mpiexec() -> str:
    if found := shutil.which("mpiexec.openmpi") or shutil.which("prterun") or shutil.which("orterun"):
        return found
    raise FileNotFoundError("Open MPI's launcher is not on PATH; give its path as the launcher's `mpiexec`")
