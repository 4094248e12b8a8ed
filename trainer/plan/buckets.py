"""Cuts the flat gradient and the flat BN moments into the messages of a step, and puts them in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusefleet.kernels.codegen.values import even_share, round_up
from fusefleet.kernels.sources import padded


@dataclass(frozen=True)
class Bucket:
    span: slice
    members: tuple[str, ...]

    def chunks(self, most: int) -> list[slice]:
        start, stop = self.span.start, self.span.stop
        size = round_up(even_share(stop - start, most), 16)
        return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def cut(spans: Mapping[str, slice], least: int) -> list[Bucket]:
    """Groups whole tensors, in the order in which they are made, into buckets that close at `least` values.

    No bucket reaches across a gap, since what lies there is not to be summed.
    """
    buckets: list[Bucket] = []
    members: list[str] = []
    starts = {span.start for span in spans.values()}
    for name, span in spans.items():
        members.append(name)
        start = spans[members[0]].start
        if span.stop - start >= least or padded(span.stop) not in starts:
            buckets.append(Bucket(slice(start, span.stop), tuple(members)))
            members = []
    return buckets


def sending_order(chunks: Sequence[Sequence[int]], ready: Sequence[float], seconds: Sequence[float]) -> list[int]:
    """Simulates the link: when free, it sends a chunk of the newest bucket, which the next step needs first.

    Bucket b has `chunks[b]` and is made at the time `ready[b]`. Chunk c takes `seconds[c]` to send.
    """
    order: list[int] = []
    waiting: list[int] = []
    free = 0.0
    for own, now, following in zip(chunks, ready, [*ready[1:], float("inf")], strict=True):
        waiting += reversed(own)
        free = max(free, now)
        while waiting and free < following:
            order.append(waiting.pop())
            free += seconds[order[-1]]
    return order
