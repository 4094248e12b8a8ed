"""Child processes that cannot outlive the coordinator."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def dying_with_this_thread() -> Callable[[], None]:
    """A `preexec_fn`, after which the kernel kills the child when the thread that started it ends, however it does."""
    prctl, parent = ctypes.CDLL(None).prctl if sys.platform == "linux" else None, os.getpid()

    def ask() -> None:  # runs between fork and exec, so it makes system calls and takes no lock
        if prctl:
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:  # it has ended already
            os._exit(1)

    return ask
