"""Locks on files, for code that must also work on a file system that has none, as some clusters' do."""

import fcntl
import time
from typing import BinaryIO


def try_lock(file: BinaryIO) -> bool | None:
    """Takes the lock without waiting, until the file closes. False if it is held; None if the file system has none."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def wait_for_lock(file: BinaryIO, seconds: float) -> bool:
    """False if another process holds the lock for all of `seconds`. True at once on a file system without locks."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while try_lock(file) is False:
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(1.5 * pause, 0.05))
    return True
