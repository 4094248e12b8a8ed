"""Locks on files, for code that must also work on a file system that has none, as some clusters' do."""

import fcntl
import time
from typing import BinaryIO


def try_lock(file: BinaryIO) -> bool | None:
    """Whether it is ours now, until the file is closed or the process ends. None if there are no locks here."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def wait_for_lock(file: BinaryIO, seconds: float) -> bool:
    """False if another process has held it for all that time. Without locks, nobody waits."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while try_lock(file) is False:
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(1.5 * pause, 0.05))
    return True
