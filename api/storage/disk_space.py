"""Whether the home's disk can take what a fleet writes."""

import errno
import os
import tempfile

from fusefleet.api.fleets.exit_causes import ExitCause
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record

SPARE_BYTES = 1 << 20  # for logs, events and the store, beside the next checkpoint


def has_disk_space(home: Home, record: Record) -> bool:
    """Whether a fleet could write its next checkpoint. Without that, starting one would only waste a restart."""
    sizes = [info.size for info in home.job(record.job.id).run.list_checkpoints()]
    return home.free_bytes() >= SPARE_BYTES + max(sizes, default=0)


def disk_space_error(home: Home) -> ExitCause | None:
    """The error, if even a small write fails. Only a write reveals a quota, and on NFS only a sync does."""
    if home.free_bytes() < SPARE_BYTES:
        return disk_full(home)
    try:
        with tempfile.TemporaryFile(dir=home.path) as file:
            file.write(os.urandom(SPARE_BYTES))  # zeros would take no room on a disk that compresses
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return {errno.ENOSPC: disk_full(home), errno.EDQUOT: over_quota(home)}.get(error.errno or 0)
    return None


def disk_full(home: Home) -> ExitCause:
    return ExitCause("disk_full", f"no space is left on the disk of {home.path}; free some, and resume the job")


def over_quota(home: Home) -> ExitCause:
    """`has_disk_space` cannot tell when a quota has room again, so the job fails instead of waiting."""
    message = f"the disk quota for {home.path} is used up; free some of it or have it raised, and resume the job"
    return ExitCause("disk_full", message, repeats=True)
