"""Worker processes that compile into the cache. Threads would not help: Python and llvmlite each have a global lock.

Workers return nothing but the cache's entries, so the process that needs a kernel compiles it if they fail to.
"""

import contextlib
import dataclasses
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.kernel import Kernel
from fusefleet.kernels.codegen.target import Target

_KERNELS_EACH = 24  # fewer would not repay a worker's start
_MOST_WORKERS = 7  # each takes about 100 MiB, while the rank's buffers are still untouched
_PROGRAM = "from fusefleet.kernels.codegen.compiler import work; work()"


@contextlib.contextmanager
def compiling(target: Target, kernels: Sequence[Kernel], cpus: Sequence[int]) -> Iterator[None]:
    """During the block, a worker on each of these CPUs compiles the kernels that no other process has taken."""
    cpus = cpus[: min(_MOST_WORKERS, max(0, len(kernels) // _KERNELS_EACH - 1))]
    work = json.dumps(_encoded((os.getpid(), target, *reversed(kernels)), {})) if cpus else ""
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
                worker.stdin.write(f"{work}\n".encode())
                worker.stdin.flush()
        yield


def _end(worker: "subprocess.Popen[bytes]") -> None:
    worker.kill()
    worker.communicate()


def _encoded(part: Any, numbers: dict[Buffer, int]) -> Any:
    """A kernel or a target as JSON values, without the buffers' memory. Ranks must never unpickle anything."""
    if isinstance(part, Buffer):
        return {"buffer": numbers.setdefault(part, len(numbers)), "size": part.size, "dtype": part.dtype}
    if dataclasses.is_dataclass(part):
        fields = tuple(getattr(part, field.name) for field in dataclasses.fields(part))
        return {"class": f"{type(part).__module__}:{type(part).__qualname__}", "fields": _encoded(fields, numbers)}
    return [_encoded(item, numbers) for item in part] if isinstance(part, tuple) else part


def _decoded(part: Any, buffers: dict[int, Buffer]) -> Any:
    match part:
        case {"buffer": number, "size": size, "dtype": dtype}:
            return buffers.setdefault(number, Buffer(size, dtype))
        case {"class": name, "fields": fields}:
            return pkgutil.resolve_name(name)(*_decoded(fields, buffers))
        case list():
            return tuple(_decoded(item, buffers) for item in part)
    return part


def assigned() -> tuple[Target, Iterator[Kernel]]:
    """In a worker: reads its target and its kernels. The iterator ends early if the parent process dies."""
    parent, target, *kernels = _decoded(json.loads(sys.stdin.readline()), {})
    return target, (kernel for kernel in kernels if os.getppid() == parent)
