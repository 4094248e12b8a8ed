"""What an exception means for the job: its code, and whether a restart could help."""

import errno

from fusefleet.configs.errors import InputError
from fusefleet.run_folder.folder import Failure, RunFolder

DONE, FAILED, BAD_INPUT = 0, 1, 2  # exit statuses

# A coordinator can see a full disk and wait for room, but it cannot see these limits.
_LIMITS = {errno.EDQUOT: "the disk quota is used up", errno.EFBIG: "the limit on a file's size is reached"}


def failure_from(error: Exception, rank: int, folder: RunFolder) -> Failure:
    code, text = "exception", f"{type(error).__name__}: {error}"
    number = (error.errno or 0) if isinstance(error, OSError) else 0
    if isinstance(error, InputError):
        code, text = "bad_input", str(error)
    elif isinstance(error, MemoryError) or number == errno.ENOMEM:
        code, text = "out_of_memory", f"out of memory ({text}); lower `train.batch_size`, or give the job more memory"
    elif number == errno.ENOSPC:
        code, text = "disk_full", f"the disk is full ({error}); make room for {folder.path}, then resume"
    elif number in _LIMITS:
        code, text = "disk_full", f"{_LIMITS[number]} ({error}); raise it or make room for {folder.path}, then resume"
    elif isinstance(error, OSError):
        code = "io_error"
    elif type(error).__module__.startswith("mpi4py"):  # usually caused by another rank's death
        code = "mpi_error"
    repeats = code in ("bad_input", "exception") or number in _LIMITS
    return Failure(rank=rank, code=code, message=f"rank {rank}: {text}", repeats=repeats)
