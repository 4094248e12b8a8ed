"""What an allreduce costs in this fleet, and the size of message that follows from it."""

import functools
import math
import time
from dataclasses import dataclass

import numpy as np

from fusefleet.comms.fleet import SHORTEST_GAP_S, Fleet

_SMALLEST, _LARGEST = 1 << 16, 1 << 23  # bytes
_LONG_ENOUGH_S = 0.03  # to outlast a switch's buffers
_CHUNK_S = 0.024  # a message that cannot wait queues behind a few chunks
_LONGEST_GAP_S = 0.002
_POLLS = 12  # for each doubling of the ranks, in a chunk's time; with few, the next forward pass waits for the last
_LATENCIES = 20  # in a chunk's time, so that latency is a small part of it


@dataclass(frozen=True)
class Link:
    """An allreduce of n bytes takes latency + n / bandwidth."""

    latency: float
    bandwidth: float

    @property
    def chunk_bytes(self) -> int:
        wanted = self.bandwidth * max(_CHUNK_S, _LATENCIES * self.latency)
        return min(max(1 << int(wanted).bit_length() >> 1, _SMALLEST), _LARGEST)

    @property
    def bucket_bytes(self) -> int:
        """Below this, a message costs more latency than transfer."""
        return min(max(int(self.bandwidth * self.latency), _SMALLEST // 4), self.chunk_bytes)

    def poll_gap(self, chunk_bytes: int, ranks: int) -> float:
        """A poll costs a system call and cold caches, so only as many as take a chunk through its rounds in time."""
        return min(max(chunk_bytes / self.bandwidth / (_POLLS * math.log2(ranks)), SHORTEST_GAP_S), _LONGEST_GAP_S)


@functools.cache
def measure_link(fleet: Fleet) -> Link:
    """Collective, the first time. All ranks get the same figures."""

    def seconds(size: int, turns: int) -> float:
        values, times = np.zeros(size // 4, np.float32), np.zeros(turns)
        for turn in range(turns):
            start = time.perf_counter()
            fleet.sum(values)
            times[turn] = time.perf_counter() - start
        fleet.sum(times)
        return float(np.median(times)) / fleet.size

    latency, size = seconds(4, 5), 4 * _SMALLEST
    while (took := seconds(size, 3)) < _LONG_ENOUGH_S and size < _LARGEST // 2:
        size *= 4
    return Link(latency, size / max(took - latency, took / 2))
