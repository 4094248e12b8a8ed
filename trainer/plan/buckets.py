"""Cuts the flat gradient and the flat BN moments into the messages of a step."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

_SMALLEST, _LARGEST, _WANTED = 16 << 10, 8 << 20, 8  # bytes, bytes, buckets


@dataclass(frozen=True)
class Bucket:
    values: np.ndarray
    members: tuple[str, ...]


def cut(flat: np.ndarray, spans: Mapping[str, slice]) -> list[Bucket]:
    """Whole tensors, in the order in which they are made: enough buckets to overlap, each worth its latency."""
    size = min(max(flat.nbytes // _WANTED, _SMALLEST), _LARGEST) // flat.itemsize
    buckets: list[Bucket] = []
    members: list[str] = []
    for index, (name, span) in enumerate(spans.items(), 1):
        members.append(name)
        start = spans[members[0]].start
        if span.stop - start >= size or index == len(spans):
            buckets.append(Bucket(flat[start : span.stop], tuple(members)))
            members = []
    return buckets
