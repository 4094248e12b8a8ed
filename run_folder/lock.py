"""Makes sure that only one fleet uses a run folder at a time."""

import contextlib
import socket
import time
from collections.abc import Iterator

from fusefleet.configs.errors import InputError
from fusefleet.run_folder.folder import RunFolder
from fusefleet.run_folder.stalls import DONE
from fusefleet.system.file_locks import try_lock

LISTEN_S = 3.0  # several heartbeats


@contextlib.contextmanager
def locked(run: RunFolder) -> Iterator[None]:
    """Keep other fleets out. The lock dies with this process, so it is never stale."""
    in_use = InputError(f"another fleet is running in {run.path}; stop it first, or choose another folder")
    try:
        file = (run.path / "lock").open("ab")
    except OSError as error:
        raise InputError(f"cannot write to the run folder {run.path}: {error.strerror}") from None
    with file:
        if (is_locked := try_lock(file)) is False:
            raise in_use
        covered = {socket.gethostname()} if is_locked else set()  # some cluster file systems lock within a host only
        before = run.read_statuses()
        if any(status.phase != DONE and status.host not in covered for status in before):
            time.sleep(LISTEN_S)
            if run.read_statuses() != before:
                raise in_use
        yield
