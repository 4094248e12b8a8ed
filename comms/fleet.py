"""The ranks of one job and the collectives between them. Importing this module does not load MPI: `join` does.

Every collective is non-blocking underneath, because MPI's own waits spin, and a spinning rank starves the
one that it is waiting for when they share a core. Call collectives from the main thread, in one order on all ranks.
"""

from __future__ import annotations

import ctypes
import functools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

import numpy as np

from fusefleet.comms.launcher import LaunchError, check_size, choose_abi, recognise

if TYPE_CHECKING:
    from mpi4py import MPI

MAX_MESSAGE_BYTES = 1 << 28  # before MPI 4 a count is a C int
YIELD_ONLY_S = 0.02  # a wait within a step is shorter than this, and only yields; a longer one sleeps between polls
SLEEP_S = 0.0002
POLLS_PER_SLEEP = 32  # one poll moves little data, so a large message would be slow with a sleep after each
IDLE_POLL_S, LONGEST_POLLING_S = 60e-6, 0.002
SHORTEST_GAP_S = 0.0005
# UCX sends over TCP in pieces of 8 KiB, about one for each poll. Both ends must have the same sizes.
TCP_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}


class Span(NamedTuple):
    """A stretch of a rank's timeline, in `time.perf_counter` seconds."""

    kind: str  # compute, wait or message
    name: str
    start: float
    end: float


class InFlight(Protocol):
    def advance(self) -> bool:
        """Move messages along, and say whether there is nothing more to move."""


class Pending:
    """A collective under way. Its array belongs to MPI until `wait` returns."""

    def __init__(self, fleet: Fleet, requests: list[MPI.Request]) -> None:
        self._fleet = fleet
        self._requests = requests
        fleet.under_way[self] = None

    def advance(self) -> bool:
        while self._requests and self._requests[0].Test():
            del self._requests[0]
        return not self._requests

    def wait(self) -> None:
        self._fleet.wait_until(lambda: not self._requests)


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
        self.is_waiting = False  # for the other ranks. In a stall, a rank that is waiting is not the cause
        # Holding the collectives here also keeps their arrays alive, even if their caller has dropped them.
        self.under_way: dict[InFlight, None] = {}
        self.timeline: list[Span] | None = None  # while one is being recorded
        self.poll_gap_s = SHORTEST_GAP_S  # the least compute between two polls from a kernel
        self._error: BaseException | None = None
        self._hook = ctypes.CFUNCTYPE(None)(self._poll_from_kernel)
        # The address of a C function, which compiled code on the main thread calls to keep messages moving.
        self.progress = ctypes.cast(self._hook, ctypes.c_void_p).value or 0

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

    def gather(self, array: np.ndarray) -> np.ndarray | None:
        """On rank 0: every rank's array, one to a row."""
        rows = np.empty((self.size, *array.shape), array.dtype) if self.rank == 0 else None
        for rank in range(self.size):
            if rank == 0 and rows is not None:
                rows[0] = array
            elif rows is not None:
                Pending(self, [self._world.Irecv(piece, rank) for piece in _pieces(rows[rank])]).wait()
            elif rank == self.rank:
                Pending(self, [self._world.Isend(piece, 0) for piece in _pieces(array)]).wait()
        return rows

    def scatter(self, rows: np.ndarray | None, array: np.ndarray) -> None:
        """Overwrite `array` with this rank's row of rank 0's `rows`."""
        if rows is None:
            Pending(self, [self._world.Irecv(piece, 0) for piece in _pieces(array)]).wait()
            return
        array[...] = rows[0]
        for rank in range(1, self.size):
            Pending(self, [self._world.Isend(piece, rank) for piece in _pieces(rows[rank])]).wait()

    def poll(self) -> None:
        for messages in list(self.under_way):
            if messages.advance():
                del self.under_way[messages]

    def wait_until(self, is_over: Callable[[], bool]) -> None:
        """Waits, and meanwhile advances every collective under way: another rank may need one before it can answer."""
        start, polls = time.perf_counter(), 0
        self.is_waiting = True
        while self._error is None:
            self.poll()
            if is_over():
                break
            polls += 1
            if polls % POLLS_PER_SLEEP == 0 and time.perf_counter() - start > YIELD_ONLY_S:
                time.sleep(SLEEP_S)
            else:
                os.sched_yield()
        self.is_waiting, end = False, time.perf_counter()
        self.waited_s += end - start
        if self.timeline is not None and polls:
            self.timeline.append(Span("wait", "wait", start, end))
        if self._error:
            raise self._error

    def wait_for_all(self) -> None:
        self.wait_until(lambda: not self.under_way)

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

    def _poll_from_kernel(self) -> None:
        """Polls while polls are slow: each moves only a few packets, and a slow one found some, so more may wait."""
        start = now = time.perf_counter()
        try:
            while self._error is None:
                self.poll()
                before, now = now, time.perf_counter()
                if now - before < IDLE_POLL_S or now - start > LONGEST_POLLING_S:
                    break
        except BaseException as error:  # an exception cannot pass through compiled code, so the next wait raises it
            self._error = error


@functools.cache
def join() -> Fleet:
    """Start MPI and meet the other ranks. With no launcher, this process is a fleet of one.

    From here on an uncaught exception ends all ranks, which would otherwise wait for this one for ever.
    """
    launcher = recognise(os.environ)
    if abi := choose_abi(launcher, os.environ.get("MPI4PY_MPIABI")):
        os.environ["MPI4PY_MPIABI"] = abi
    if not TCP_SEGMENTS.keys() & os.environ.keys():
        os.environ.update(TCP_SEGMENTS)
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
        fleet.all_gather(None)  # after this, every rank has mapped its shared memory
        _abort_on_exception(fleet)
    _unlink_shared_memory()
    return fleet


def _unlink_shared_memory() -> None:
    """MPICH removes its files only in a clean exit, so killed fleets would fill /dev/shm. The mappings stay valid."""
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
