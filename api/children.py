"""The coordinator's child processes: their command, their environment, and how they end with it."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from fusefleet.configs.data_roots import ROOTS_VARIABLE, real_path
from fusefleet.system.topology import MEMORY_VARIABLE

# -P: a folder named like one of our imports in the working directory must not be taken for it.
FUSEFLEET = (sys.executable, "-P", "-m", "fusefleet.cli")
TOKEN_VARIABLE = "FUSEFLEET_TOKEN"
_PR_SET_PDEATHSIG = 1


def child_environment(data_roots: Sequence[Path], private: bool, rank_memory: int | None = None) -> dict[str, str]:
    """Our environment without the token, plus the data roots. Workers read no file of a user's data outside those."""
    environment = {name: value for name, value in os.environ.items() if name not in (TOKEN_VARIABLE, ROOTS_VARIABLE)}
    environment[MEMORY_VARIABLE] = str(rank_memory or 0)
    return environment | ({} if private else {ROOTS_VARIABLE: os.pathsep.join(map(str, map(real_path, data_roots)))})


def dying_with_this_thread() -> Callable[[], None]:
    """A `preexec_fn`, after which the kernel kills the child when the thread that started it ends, however it does."""
    prctl, parent = ctypes.CDLL(None).prctl if sys.platform == "linux" else None, os.getpid()

    def ask() -> None:  # runs between fork and exec, so it makes system calls and takes no lock
        if prctl:
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:  # it has ended already
            os._exit(1)

    return ask
