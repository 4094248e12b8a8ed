"""The stages of one chunk of the gradient: it is summed within its host, then across hosts, and then broadcast.

| across hosts | the sum                            | then                                     |
| plain        | allreduce                          |                                          |
| compressed   | alltoall, and float32 sums in turn | allgather of the sums, compressed again  |
| sharded      | reduce-scatter, or as compressed   | `publish`: allgather of updated weights  |
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.comms.groups import groups_of
from fusefleet.comms.pipeline import Stages
from fusefleet.kernels.codegen.values import ceil_div, round_up
from fusefleet.kernels.runtime.memory import allocate

if TYPE_CHECKING:
    from mpi4py import MPI

_WIRE_SHARE = {"none": 1, "bf16": 1 / 2, "int8": 1 / 4}
_ALIGN = 256  # a share's length is a multiple of this, so that it is whole blocks of int8


class Allreduce:
    """`chunks` are spans of `gradient`. If `sharded`, a rank ends with the sum of only its own `share` of each."""

    def __init__(
        self, fleet: Fleet, gradient: np.ndarray, chunks: Sequence[slice], compression: str, sharded: bool
    ) -> None:
        from mpi4py import MPI

        self._in_place, self._groups = MPI.IN_PLACE, groups_of(fleet)
        self._gradient, self._chunks, self._compression, self._sharded = gradient, chunks, compression, sharded
        self.cost = _WIRE_SHARE[compression] * (0.5 if sharded else 1)  # relative to a plain allreduce
        # The compression error that is carried from earlier steps, and its new value if this step is accepted.
        self.residual, self._next = (allocate(0 if compression == "none" else gradient.size) for _ in range(2))

    def accept(self) -> None:
        """Keeps the last step's compression error. Call it once its chunks have all arrived, unless it was skipped."""
        self.residual, self._next = self._next, self.residual

    def leads(self, chunk: int) -> bool:
        """Whether this rank takes the chunk across the hosts."""
        return self._groups.leads(chunk)

    def share(self, chunk: int) -> slice:
        """This rank's share of the chunk, as a span of the gradient. It may be empty."""
        across, start = self._groups.across, self._chunks[chunk].start
        if across is None or not self._groups.leads(chunk):
            return slice(start, start)
        edges = self._edges(chunk, across[0].size)
        return slice(start + edges[across[0].rank], start + edges[across[0].rank + 1])

    def stages(self, chunk: int) -> Stages:
        groups, values = self._groups, self._gradient[self._chunks[chunk]]
        given, total = (self._in_place, values) if groups.leads(chunk) else (values, None)
        yield groups.within[0].Ireduce(given, total, root=groups.leader(chunk)) if groups.within else None
        if groups.across is None or not groups.leads(chunk):
            yield from (None, None)
        else:
            yield from self._across(chunk, *groups.across)
        yield None if self._sharded else self._broadcast_in_host(chunk, values)

    def publish(self, chunk: int, flat: np.ndarray) -> Stages:
        """Allgathers the ranks' shares of a chunk of `flat`, which has the gradient's layout."""
        groups, values = self._groups, flat[self._chunks[chunk]]
        if groups.across and groups.leads(chunk):
            counts = np.diff(self._edges(chunk, groups.across[1].size)).tolist()
            yield groups.across[1].Iallgatherv(self._in_place, (values, counts))
        else:
            yield None
        yield self._broadcast_in_host(chunk, values)

    def _across(self, chunk: int, inward: MPI.Intracomm, outward: MPI.Intracomm) -> Stages:
        """Sums a chunk across the hosts. It must always yield exactly two stages."""
        values = self._gradient[self._chunks[chunk]]
        if self._compression != "none":
            yield from self._compressed(chunk, inward, outward)
        elif self._sharded:
            mine, counts = self._gradient[self.share(chunk)], np.diff(self._edges(chunk, inward.size))
            yield inward.Ireduce_scatter(values, own := np.empty_like(mine), counts.tolist())
            mine[:] = own
            yield None
        else:
            yield inward.Iallreduce(self._in_place, values)
            yield None

    def _broadcast_in_host(self, chunk: int, values: np.ndarray) -> MPI.Request | None:
        groups = self._groups
        return groups.within[1].Ibcast(values, root=groups.leader(chunk)) if groups.within else None

    def _compressed(self, chunk: int, inward: MPI.Intracomm, outward: MPI.Intracomm) -> Stages:
        from fusefleet.comms.compression import add_decoded, encode, wire_bytes  # numba takes a while to load

        kind, span, share = self._compression, self._chunks[chunk], self.share(chunk)
        values, mine, each = self._gradient[span], self._gradient[share], self._each(chunk, inward.size)
        sent, received = np.zeros((2, inward.size, wire_bytes(kind, each)), np.uint8)
        with np.errstate(over="ignore", invalid="ignore"):  # the guard reports any NaN or Inf
            encode(kind, np.add(values, self.residual[span], out=self._next[span]), sent, each)
        yield inward.Ialltoall(sent, received)
        mine[:] = 0
        for row in received:
            add_decoded(kind, row, each, mine)
        if self._sharded:
            yield None
            return
        encode(kind, mine, sent[:1], each)
        with np.errstate(over="ignore", invalid="ignore"):
            self._next[share] += mine
        yield outward.Iallgather(sent[0], received)
        values[:] = 0
        for number, row in enumerate(received):
            add_decoded(kind, row, each, values[number * each :][:each])

    def _each(self, chunk: int, ranks: int) -> int:
        return round_up(ceil_div(self._chunks[chunk].stop - self._chunks[chunk].start, ranks), _ALIGN)

    def _edges(self, chunk: int, ranks: int) -> list[int]:
        size = self._chunks[chunk].stop - self._chunks[chunk].start
        return [min(rank * self._each(chunk, ranks), size) for rank in range(ranks + 1)]
