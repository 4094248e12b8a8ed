"""The Slurm allocation that this process runs in, as a launcher."""

import re
import subprocess
from collections.abc import Mapping

from fusefleet.api.launchers.base import Launcher
from fusefleet.api.launchers.mpirun import SRUN, Mpirun
from fusefleet.configs.errors import InputError
from fusefleet.system.topology import read_topology


def allocation_launchers(environ: Mapping[str, str]) -> dict[str, Launcher]:
    """What replaces `mpirun` in an allocation of several nodes. On one, the affinity mask already says it all."""
    if environ.get("SLURM_JOB_NUM_NODES", "1") == "1":
        return {}
    try:
        command = ["scontrol", "show", "hostnames", environ["SLURM_JOB_NODELIST"]]
        hosts = subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout.split()
        cpus = min(map(int, re.sub(r"\(x\d+\)", "", environ["SLURM_JOB_CPUS_PER_NODE"]).split(",")))  # 64(x2),32
    except (KeyError, ValueError, OSError, subprocess.SubprocessError) as error:
        raise InputError(f"cannot tell what this Slurm allocation holds: {error}") from None
    siblings = max(map(len, read_topology().cores))  # Slurm counts hardware threads
    # One step task starts all of a node's ranks, so it must have all of the node's CPUs.
    environment = {"SLURM_CPU_BIND": "none", "SLURM_CPUS_PER_TASK": str(cpus), "SLURM_NTASKS_PER_NODE": "1"}
    environment["SLURM_TRES_PER_TASK"] = f"cpu={cpus}"
    return {"mpirun": Mpirun(hosts=tuple(hosts), cores=max(1, cpus // siblings), ssh=SRUN, environment=environment)}
