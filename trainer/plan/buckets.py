"""Cuts the flat gradient and the flat BN moments into the messages of a step."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.sources import padded

_SMALLEST, _LARGEST, _WANTED = 16 << 10, 8 << 20, 8  # bytes, bytes, buckets


@dataclass(frozen=True)
class Bucket:
    values: np.ndarray
    members: tuple[str, ...]


def cut(flat: np.ndarray, spans: Mapping[str, slice]) -> list[Bucket]:
    """Whole tensors, in the order in which they are made: enough buckets to overlap, each worth its latency.

    No bucket reaches across a gap, since what lies there is not to be summed.
    """
    size = min(max(flat.nbytes // _WANTED, _SMALLEST), _LARGEST) // flat.itemsize
    buckets: list[Bucket] = []
    members: list[str] = []
    starts = {span.start for span in spans.values()}
    for name, span in spans.items():
        members.append(name)
        start = spans[members[0]].start
        if span.stop - start >= size or padded(span.stop) not in starts:
            buckets.append(Bucket(flat[start : span.stop], tuple(members)))
            members = []
    return buckets
