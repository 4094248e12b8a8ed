"""What an exception means for the job: its code, and whether a restart could help."""

import errno

from fusefleet.checkpoints.run_folder import Failure, RunFolder
from fusefleet.configs.errors import InputError

DONE, FAILED, BAD_INPUT = 0, 1, 2  # exit statuses

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def failure_from(error: Exception, rank: int, folder: RunFolder) -> Failure:
    code, text = "exception", f"{type(error).__name__}: {error}"
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, InputError):
        code, text = "bad_input", str(error)
    elif isinstance(error, MemoryError) or number == errno.ENOMEM:
        code, text = "out_of_memory", f"out of memory ({text}); lower `train.batch_size`, or give the job more memory"
    elif number in _NO_ROOM:
        code, text = "disk_full", f"the disk is full ({error}); make room for {folder.path}, then resume"
    elif isinstance(error, OSError):
        code = "io_error"
    elif type(error).__module__.startswith("mpi4py"):  # mostly the echo of another rank's death
        code = "mpi_error"
    return Failure(rank=rank, code=code, message=f"rank {rank}: {text}", repeats=code in ("bad_input", "exception"))
