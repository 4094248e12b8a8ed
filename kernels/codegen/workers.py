"""Other processes that compile into the cache beside this one. Threads cannot: Python and llvmlite each have one lock.

They hand nothing back but the cache's entries, so whatever they fail to make is made by the process that needs it.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence

from fusefleet.kernels.codegen.kernel import Buffer, Kernel, describe, with_buffers
from fusefleet.kernels.codegen.target import Target

_KERNELS_EACH = 24  # fewer would not repay a worker's start
_MOST_WORKERS = 7  # each takes about 100 MiB, while the rank's buffers are still untouched
_PROGRAM = "from fusefleet.kernels.codegen.compiler import work; work()"


@contextlib.contextmanager
def compiling(target: Target, kernels: Sequence[Kernel], cpus: Sequence[int]) -> Iterator[None]:
    """Meanwhile, a worker on each of these CPUs compiles those kernels that no other process has taken."""
    cpus = cpus[: min(_MOST_WORKERS, max(0, len(kernels) // _KERNELS_EACH - 1))]
    shapes = [_without_memory(kernel) for kernel in reversed(kernels)] if cpus else []
    with contextlib.ExitStack() as stack:
        workers = []
        with contextlib.suppress(OSError):
            for cpu in cpus:
                quiet = subprocess.DEVNULL
                command = [sys.executable, "-P", "-c", _PROGRAM]
                workers.append(worker := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet))
                stack.callback(_end, worker)
                os.sched_setaffinity(worker.pid, {cpu})
            for worker in workers:
                assert worker.stdin is not None
                pickle.dump((os.getpid(), target, shapes), worker.stdin)
                worker.stdin.flush()
        yield


def _end(worker: "subprocess.Popen[bytes]") -> None:
    worker.kill()
    worker.communicate()


def _without_memory(kernel: Kernel) -> Kernel:
    bare = {buffer: Buffer(buffer.size, buffer.dtype) for buffer in describe(kernel)[1]}
    return with_buffers(kernel, bare.__getitem__)


def assigned() -> tuple[Target, Iterator[Kernel]]:
    """In a worker: its target and its kernels, which end early if the process that started it does."""
    parent, target, kernels = pickle.load(sys.stdin.buffer)
    return target, (kernel for kernel in kernels if os.getppid() == parent)
