"""The ranks of one job and the collectives between them. Importing this module does not load MPI: `join` does.

Every collective is non-blocking underneath, because MPI's own waits spin, and a spinning rank starves the
one that it is waiting for when they share a core. Call them from the main thread, in the same order on all ranks.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import json
import os
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fusefleet.comms.launcher import LaunchError, check_size, choose_abi, recognise

if TYPE_CHECKING:
    from mpi4py import MPI

MAX_MESSAGE_BYTES = 1 << 28  # before MPI 4 a count is a C int
EAGER_S = 0.02  # a wait within a step is shorter than this, and only yields; a longer one sleeps between polls
NAP_S = 0.0002
POLLS_PER_NAP = 32  # one poll moves little, so a large message would crawl at one poll for each nap


class Pending:
    """A collective under way. Its array is MPI's until `wait` returns."""

    def __init__(self, fleet: Fleet, requests: list[MPI.Request]) -> None:
        self._fleet = fleet
        self._requests = requests
        fleet.under_way.add(self)

    def done(self) -> bool:
        """Move messages along, and say whether this one has arrived."""
        while self._requests and self._requests[0].Test():
            del self._requests[0]
        if not self._requests:
            self._fleet.under_way.discard(self)
        return not self._requests

    def wait(self) -> None:
        start, polls = time.perf_counter(), 0
        self._fleet.is_waiting = True
        while not self.done():
            polls += 1
            if polls % POLLS_PER_NAP == 0 and time.perf_counter() - start > EAGER_S:
                time.sleep(NAP_S)
            else:
                os.sched_yield()
        self._fleet.is_waiting = False
        self._fleet.waited_s += time.perf_counter() - start


class Fleet:
    """This rank's view of the job's ranks. `join` makes it."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._world = MPI.COMM_WORLD
        self.rank, self.size = self._world.Get_rank(), self._world.Get_size()
        host = self._world.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank, self.local_size = host.Get_rank(), host.Get_size()
        # The lowest rank on this host. Unlike a host name, it differs between containers and namespaces.
        self.host = host.Get_group().Translate_ranks([0], self._world.Get_group())[0]
        host.Free()
        vendor, version = MPI.get_vendor()
        self.library = f"{vendor} {'.'.join(map(str, version))}"
        self.waited_s = 0.0
        self.is_waiting = False  # for the other ranks; so in a stall, this one is not the cause
        self.under_way: set[Pending] = set()  # keeps their arrays alive, even if whoever began them is gone
        # (f, a, b, c): compiled code on the main thread calls the C function f(a, b, c) to keep messages moving.
        self.progress = self._make_progress() if self.size > 1 else None

    def broadcast(self, array: np.ndarray) -> None:
        """Overwrite `array` with rank 0's."""
        pieces = _pieces(array)
        Pending(self, [self._world.Ibcast(piece.view(np.uint8), root=0) for piece in pieces]).wait()

    def start_sum(self, array: np.ndarray) -> Pending:
        """Begin to replace `array` with its sum over the ranks."""
        pieces = _pieces(array)
        return Pending(self, [self._world.Iallreduce(self._mpi.IN_PLACE, piece) for piece in pieces])

    def sum(self, array: np.ndarray) -> None:
        self.start_sum(array).wait()

    def wait_for_all(self) -> None:
        for pending in list(self.under_way):
            pending.wait()

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. Values travel as JSON, since unpickling would run a peer's code."""
        mine = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = np.zeros(self.size, np.int64)
        lengths[self.rank] = mine.size
        self.sum(lengths)
        joined = np.empty(lengths.sum(), np.uint8)
        Pending(self, [self._world.Iallgatherv(mine, (joined, lengths.tolist()))]).wait()
        return [json.loads(text.tobytes()) for text in np.split(joined, np.cumsum(lengths)[:-1])]

    def abort(self, code: int) -> NoReturn:
        """End every rank now; the launcher exits with `code`."""
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.1)  # the launcher drops output that it has not yet passed on
        self._world.Abort(code)
        os._exit(code)  # MPICH's abort can return before the launcher's signal comes

    def _make_progress(self) -> tuple[int, int, int, int]:
        """MPI_Test on a receive that nothing will match: each call turns the library's whole progress engine."""
        mpi = self._mpi
        self._idle = self._world.Dup().Irecv(bytearray(1), source=(self.rank + 1) % self.size)
        self._flag, self._status = ctypes.c_int(), mpi.Status()
        atexit.register(self._drop_progress)
        # Looked up through mpi4py's extension, so that it is the very library which mpi4py loaded.
        test = ctypes.c_void_p.from_buffer(ctypes.CDLL(mpi.__file__).MPI_Test).value
        assert test is not None
        return test, mpi._addressof(self._idle), ctypes.addressof(self._flag), mpi._addressof(self._status)

    def _drop_progress(self) -> None:
        self._idle.Cancel()
        self._idle.Wait()


@functools.cache
def join() -> Fleet:
    """Start MPI and meet the other ranks. With no launcher, this process is a fleet of one.

    From here on an uncaught exception ends all ranks, which would otherwise wait for this one for ever.
    """
    launcher = recognise(os.environ)
    if abi := choose_abi(launcher, os.environ.get("MPI4PY_MPIABI")):
        os.environ["MPI4PY_MPIABI"] = abi
    import mpi4py

    mpi4py.rc.thread_level = "funneled"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        whose = f" for {launcher.name}" if launcher else ""
        raise LaunchError(f"cannot load an MPI library{whose}: {error}") from error
    check_size(launcher, MPI.COMM_WORLD.Get_size(), MPI.get_vendor()[0])
    fleet = Fleet()
    if fleet.size > 1:
        fleet.all_gather(None)  # by its end, every rank has mapped what it shares
        _unlink_shared_memory()
        _abort_on_exception(fleet)
    return fleet


def _unlink_shared_memory() -> None:
    """MPICH removes these files only in a clean exit, so killed fleets would fill /dev/shm. Mapped, they live on."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if (path := line.split(maxsplit=5)[-1]).startswith("/dev/shm/mpich_"):
            Path(path).unlink(missing_ok=True)


def _abort_on_exception(fleet: Fleet) -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            print(f"rank {fleet.rank} failed:", file=sys.stderr)
            report(kind, error, traceback)
        finally:
            fleet.abort(1)

    sys.excepthook = hook


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    """Flat views of `array`, each small enough for one message."""
    if not array.flags.c_contiguous:
        raise ValueError("a collective works in place, and needs a contiguous array")
    flat, length = array.reshape(-1), MAX_MESSAGE_BYTES // array.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]
