"""What an allreduce costs in this fleet, and the size of message that follows from it."""

import functools
import math
import time
from dataclasses import dataclass

import numpy as np

from fusefleet.comms.fleet import SHORTEST_GAP_S, Fleet

_SMALLEST, _LARGEST = 1 << 16, 1 << 23  # bytes
_LONG_ENOUGH_S = 0.03  # a timed message must last this long, or a switch's buffers would hide the bandwidth
_CHUNK_S = 0.024  # a chunk's transfer time, which is short because an urgent message queues behind a few chunks
_LONGEST_GAP_S = 0.002
# Polls in a chunk's transfer time, per doubling of the ranks. With too few, the next forward pass has to wait.
_POLLS_PER_CHUNK = 12
_LATENCIES_PER_CHUNK = 20  # at least, so that latency is a small part of a chunk's transfer time


@dataclass(frozen=True)
class Link:
    """An allreduce of n bytes takes latency + n / bandwidth."""

    latency: float
    bandwidth: float

    @property
    def chunk_bytes(self) -> int:
        wanted = self.bandwidth * max(_CHUNK_S, _LATENCIES_PER_CHUNK * self.latency)
        return min(max(1 << int(wanted).bit_length() >> 1, _SMALLEST), _LARGEST)

    @property
    def bucket_bytes(self) -> int:
        """Below this, a message costs more latency than transfer."""
        return min(max(int(self.bandwidth * self.latency), _SMALLEST // 4), self.chunk_bytes)

    def poll_gap(self, chunk_bytes: int, ranks: int) -> float:
        """Seconds between polls: just enough for a chunk's rounds, as each poll costs a system call and cold caches."""
        return min(
            max(chunk_bytes / self.bandwidth / (_POLLS_PER_CHUNK * math.log2(ranks)), SHORTEST_GAP_S), _LONGEST_GAP_S
        )


@functools.cache
def measure_link(fleet: Fleet) -> Link:
    """The first call is a collective, so all ranks must make it. All get the same figures."""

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
