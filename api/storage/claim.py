"""Makes sure that only one coordinator uses a home at a time."""

import logging
import os
import secrets
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusefleet.api.storage.home import Home
from fusefleet.configs.errors import InputError
from fusefleet.system.file_locks import try_lock

BEAT_S, LISTEN_S = 0.5, 3.0

log = logging.getLogger(__name__)


@contextmanager
def claim_home(path: Path) -> Iterator[Home]:
    """Make the folder if need be, close it to others, and hold it. The claim ends however this process does."""
    path = path.resolve()
    in_use = InputError(f"another coordinator is using the home {path}")
    with ExitStack() as held:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            _make_private(path)
            if (is_locked := try_lock(held.enter_context((path / "lock").open("ab")))) is None:
                held.enter_context(_heartbeat_lock(path / "lock", in_use))
        except OSError as error:
            raise InputError(f"cannot use {path} as the coordinator's home: {error.strerror}") from error
        if is_locked is False:
            raise in_use
        yield Home(path, has_locks=bool(is_locked))


def _make_private(path: Path) -> None:
    """Closes the home to others, or only our files if it is shared (/tmp) or not ours (as a volume can be)."""
    if not (status := path.stat()).st_mode & 0o077:
        return
    if status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX:
        with suppress(PermissionError):  # its file system has no modes
            return path.chmod(0o700)
    os.umask(0o077)
    home = Home(path)
    for ours in (home.jobs, home.datasets, *path.glob(f"{home.database.name}*")):
        with suppress(FileNotFoundError, PermissionError):
            ours.chmod(ours.stat().st_mode & 0o700)


@contextmanager
def _heartbeat_lock(path: Path, in_use: InputError) -> Iterator[None]:
    """A heartbeat in place of a lock: the holder keeps writing its name and a count. An unchanging file is free."""
    name, done = secrets.token_hex(8).encode(), threading.Event()

    def write(count: int) -> None:
        with path.open("r+b") as file:  # in place, which a full disk allows; closing it shows it to other hosts
            file.write(b"%b %16d" % (name, count))

    def is_taken_over() -> bool:
        return not path.read_bytes().startswith(name)

    def beat() -> None:
        count = 0
        while not done.wait(BEAT_S):
            with suppress(OSError):
                if is_taken_over():  # this process was suspended, and has been taken for dead
                    log.critical("another coordinator has taken the home %s", path.parent)
                    os._exit(1)
                write(count := count + 1)

    if before := path.read_bytes():
        time.sleep(LISTEN_S)
        if path.read_bytes() != before:
            raise in_use
    write(0)
    time.sleep(BEAT_S)  # of two that start together, the one that wrote last goes on
    if is_taken_over():
        raise in_use
    (thread := threading.Thread(target=beat, name="claim", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            if not is_taken_over():
                os.truncate(path, 0)
