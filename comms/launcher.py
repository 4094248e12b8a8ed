"""Which launcher started this process, and so which MPI library it must load."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass


class LaunchError(Exception):
    """The launcher and the MPI library do not belong together."""


@dataclass(frozen=True)
class StartedBy:
    name: str
    size: int  # how many ranks it says that it started
    abi: str | None  # mpi4py's name for the libraries that it can start; None if that depends on the site


# Innermost first: an mpiexec inside a Slurm allocation leaves Slurm's variables set as well.
_LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "Open MPI's mpiexec", "openmpi"),
    ("MPI_LOCALNRANKS", "MPICH's mpiexec", "mpich"),
    ("PMI_SIZE", "a PMI launcher", None),
    ("SLURM_STEP_NUM_TASKS", "srun", None),
)


def recognise(environ: Mapping[str, str]) -> StartedBy | None:
    """The launcher that left this environment, or None for a process started by hand."""
    for variable, name, abi in _LAUNCHER_VARIABLES:
        if variable in environ:
            size = environ.get("PMI_SIZE", environ[variable]) if abi == "mpich" else environ[variable]
            return StartedBy(name, int(size), abi)
    return None


def choose_abi(launcher: StartedBy | None, asked: str | None) -> str | None:
    """The value for MPI4PY_MPIABI, given the one that the user set. None leaves the choice to mpi4py."""
    if launcher is None or launcher.abi is None:
        return asked
    if asked and ("open" in asked.lower()) != (launcher.abi == "openmpi"):
        raise LaunchError(
            f"{launcher.name} started this process, but MPI4PY_MPIABI={asked} asks for another MPI's library. "
            "Unset it, or use that MPI's launcher."
        )
    # Left alone, mpi4py finds the MPICH wheel; told "mpich", it looks only on the system's library path.
    return asked or ("openmpi" if launcher.abi == "openmpi" else None)


def check_size(launcher: StartedBy | None, size: int, library: str) -> None:
    """Under a foreign launcher every process believes that it is rank 0 of 1, and would train alone."""
    if launcher is not None and launcher.size != size:
        raise LaunchError(
            f"{launcher.name} started {launcher.size} ranks, but the MPI library ({library}) sees {size}: "
            "they do not belong together. Start the fleet with that library's own mpiexec."
        )


def end_launcher(environ: Mapping[str, str]) -> None:
    """Kill the mpiexec that started this rank, if it runs on this host.

    MPICH's mpiexec waits for ever for a host that it cannot reach, even after all the ranks have gone.
    """
    import psutil

    launcher = recognise(environ)
    if launcher and launcher.abi == "mpich":
        with suppress(psutil.Error, StopIteration):
            next(each for each in psutil.Process().parents() if each.name().startswith(("mpiexec", "mpirun"))).kill()
