"""The communicators of a two-level sum: first among the ranks of a host, then among one rank from each host."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fusefleet.comms.fleet import Fleet, Pending

if TYPE_CHECKING:
    from mpi4py import MPI


@dataclass(frozen=True)
class Groups:
    """`within` a host and `across` hosts are each two copies of a communicator: one to reduce, one to distribute.

    The first `leaders` ranks of each host take turns to lead a chunk, that is, to sum it across hosts. With one host,
    or one rank on each, `within` is None, and every rank leads every chunk.
    """

    within: tuple[MPI.Intracomm, MPI.Intracomm] | None
    across: tuple[MPI.Intracomm, MPI.Intracomm] | None  # None on a rank that leads nothing
    leaders: int
    turn: int

    def leader(self, chunk: int) -> int:
        return chunk % self.leaders

    def leads(self, chunk: int) -> bool:
        return self.leader(chunk) == self.turn


@functools.cache
def groups_of(fleet: Fleet) -> Groups:
    """The first call is a collective, so all ranks must make it. The result is cached."""
    from mpi4py import MPI

    def pair(communicator: MPI.Intracomm) -> tuple[MPI.Intracomm, MPI.Intracomm]:
        (first, one), (second, other) = communicator.Idup(), communicator.Idup()
        Pending(fleet, [one, other]).wait()
        return first, second

    world, sizes = MPI.COMM_WORLD, Counter(fleet.all_gather(fleet.host))
    if len(sizes) in (1, fleet.size):
        return Groups(None, pair(world), 1, 0)
    leaders = min(sizes.values())
    within, across = (MPI.Intracomm(world.Split(colour, fleet.rank)) for colour in (fleet.host, fleet.local_rank))
    return Groups(pair(within), pair(across) if fleet.local_rank < leaders else None, leaders, fleet.local_rank)
