"""MPICH's ranks talk through /dev/shm. Where that is too small, as in a container, they crash with no message."""

import math
import os
from collections.abc import Mapping

from fusefleet.comms.launcher import LaunchError

MIB_PER_RANK = 5.25  # MPICH 5.0 takes 5.15


def check_shared_memory(environ: Mapping[str, str]) -> None:
    """Checks the size of /dev/shm, not its free space, which the host's other ranks are taking at the same time."""
    ranks = int(environ.get("MPI_LOCALNRANKS", 1))
    try:
        disk = os.statvfs("/dev/shm")
    except OSError:
        return
    size, needed = disk.f_blocks * disk.f_frsize / 2**20, math.ceil(ranks * MIB_PER_RANK)
    if ranks > 1 and 0 < size < needed:  # a size of 0 means no limit
        raise LaunchError(
            f"{ranks} ranks on this host need {needed} MiB of /dev/shm, which has {size:.0f} MiB. Enlarge it "
            "(in Docker, `--shm-size=1g`), or use fewer ranks with more threads each."
        )
