"""How large a fleet may be, and which CPUs it gets."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from fusefleet.api.limits import Limits
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec
from fusefleet.system.topology import Topology, process_memory, read_topology, resolve_fleet, usable_memory


class FleetSizer:
    """What a launcher can give one job. This base class gives nothing, which suits a fleet that its user starts."""

    def size(self, spec: JobSpec) -> tuple[int, int]:
        """(ranks, threads for each), or an InputError if that could never run."""
        return 0, 0

    def allows(self, ranks: int, threads: int) -> bool:
        """Whether a job may keep the size that it was given earlier."""
        return ranks == 0

    def rank_memory(self, ranks: int) -> int | None:
        """The most bytes that each of so many ranks could have, if that is known."""
        return None

    def require_memory(self, needed: int, ranks: int) -> None:
        """An InputError if all the ranks together could never have so many bytes."""


@dataclass(frozen=True)
class Capacity(FleetSizer):
    """The coordinator's own host."""

    topology: Topology
    memory: int
    max_ranks: int | None = None
    process_memory: int | None = None  # what `ulimit` allows one process

    @classmethod
    def of_this_machine(cls, limits: Limits) -> Self:
        topology = read_topology()
        if limits.cores is not None:
            topology = replace(topology, quota=min(topology.quota, limits.cores))
        memory = usable_memory()
        return cls(topology, min(memory, limits.memory or memory), limits.max_ranks, process_memory())

    def size(self, spec: JobSpec) -> tuple[int, int]:
        cores, most = self.topology.usable_cores, self._most_ranks
        ranks, threads = resolve_fleet(spec.fleet.ranks, spec.fleet.threads, spec.train.batch_size, self.topology)
        if spec.fleet.ranks == "auto" and ranks > most:
            ranks, threads = resolve_fleet(most, spec.fleet.threads, spec.train.batch_size, self.topology)
        if ranks > most:
            raise InputError(
                f"fleet.ranks: {ranks} ranks can never run here: the limit is {most}, on {cores} usable core(s). "
                "Ask for fewer, or raise the limit with `fusefleet serve --max-ranks`."
            )
        if not self.allows(ranks, threads):
            raise InputError(
                f"fleet.threads: {ranks} rank(s) of {threads} threads need {ranks * threads} cores, "
                f"and this machine has {cores}. Ask for fewer, or for `auto`."
            )
        return ranks, threads

    def allows(self, ranks: int, threads: int) -> bool:
        return ranks <= self._most_ranks and 0 < ranks * threads <= max(self.topology.usable_cores, self._most_ranks)

    def rank_memory(self, ranks: int) -> int:
        return min(self.memory // ranks, self.process_memory or self.memory)

    def require_memory(self, needed: int, ranks: int) -> None:
        if needed > (limit := ranks * self.rank_memory(ranks)):
            raise InputError(
                f"this job can never run here: its {ranks} rank(s) need about {show_size(needed)} of memory, and the "
                f"limit is {show_size(limit)}. Lower `train.batch_size` or `fleet.ranks`, or use smaller images."
            )

    def place(self, threads: int, busy: Collection[int]) -> tuple[int, ...] | None:
        """CPUs outside `busy` for that many threads, or None for now. More threads than cores take all the cores."""
        shares = self._shares()
        wanted = min(threads, len(shares))
        free = [share for share in shares if share.isdisjoint(busy)]
        return tuple(sorted(set().union(*free[:wanted]))) if len(free) >= wanted else None

    @property
    def _most_ranks(self) -> int:
        return self.max_ranks or self.topology.usable_cores

    def _shares(self) -> list[set[int]]:
        """The CPUs behind each usable core: its SMT siblings, and under a quota its part of the whole machine."""
        cores, count = self.topology.cores, self.topology.usable_cores
        return [set().union(*cores[len(cores) * n // count : len(cores) * (n + 1) // count]) for n in range(count)]


@dataclass(frozen=True)
class Cluster(FleetSizer):
    """A number of other hosts, on which the job of `spec` would run."""

    spec: JobSpec
    hosts: int
    cores: int  # of each
    memory: int | None  # likewise
    knows_cores: bool = True  # else `cores` is a guess, and a batch system will judge

    def size(self, spec: JobSpec) -> tuple[int, int]:
        fleet = spec.fleet
        ranks = self.hosts if fleet.ranks == "auto" else fleet.ranks
        if ranks < self.hosts:
            raise InputError(f"fleet.ranks: {ranks} rank(s) cannot use {self.hosts} hosts; ask for fewer hosts")
        each = math.ceil(ranks / self.hosts)
        threads = max(1, self.cores // each) if fleet.threads == "auto" else fleet.threads
        if each * threads > self.cores and self.knows_cores:
            raise InputError(
                f"fleet: {each} rank(s) of {threads} thread(s) on a host can never run: "
                f"the hosts of `{fleet.launcher}` have {self.cores} core(s). Ask for fewer, or for more hosts."
            )
        return ranks, threads

    def allows(self, ranks: int, threads: int) -> bool:
        return (ranks, threads) == self.size(self.spec)

    def rank_memory(self, ranks: int) -> int | None:
        return self.memory and self.memory // math.ceil(ranks / self.hosts)

    def require_memory(self, needed: int, ranks: int) -> None:
        if self.memory is not None and (each := needed // ranks * math.ceil(ranks / self.hosts)) > self.memory:
            raise InputError(
                f"this job can never run there: it needs about {show_size(each)} of memory on a host, and the limit "
                f"is {show_size(self.memory)}. Lower `train.batch_size`, or use more hosts."
            )


def with_size(spec: JobSpec, ranks: int, threads: int) -> JobSpec:
    return spec.model_copy(update={"fleet": spec.fleet.model_copy(update={"ranks": ranks, "threads": threads})})


def show_size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
