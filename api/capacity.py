"""How large a fleet may be, and which CPUs it gets."""

from collections.abc import Collection
from dataclasses import dataclass

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.topology import Topology, resolve_fleet


@dataclass(frozen=True)
class Capacity:
    topology: Topology
    max_ranks: int | None = None

    def size(self, spec: JobSpec) -> tuple[int, int]:
        """(ranks, threads for each), or an error if that could never run here."""
        cores = self.topology.usable_cores
        most = self.max_ranks or cores
        ranks, threads = resolve_fleet(spec.fleet.ranks, spec.fleet.threads, spec.train.batch_size, self.topology)
        if spec.fleet.ranks == "auto" and ranks > most:
            ranks, threads = resolve_fleet(most, spec.fleet.threads, spec.train.batch_size, self.topology)
        if ranks > most:
            raise InputError(
                f"fleet.ranks: {ranks} ranks can never run here: the limit is {most}, on {cores} usable core(s). "
                "Ask for fewer, or raise the limit with `fusefleet serve --max-ranks`."
            )
        if ranks * threads > max(cores, most):
            raise InputError(
                f"fleet.threads: {ranks} rank(s) of {threads} threads need {ranks * threads} cores, "
                f"and this machine has {cores}. Ask for fewer, or for `auto`."
            )
        return ranks, threads

    def place(self, threads: int, busy: Collection[int]) -> tuple[int, ...] | None:
        """CPUs outside `busy` for that many threads, or None for now. More threads than cores take all the cores."""
        shares = self._shares()
        wanted = min(threads, len(shares))
        free = [share for share in shares if share.isdisjoint(busy)]
        return tuple(sorted(set().union(*free[:wanted]))) if len(free) >= wanted else None

    def _shares(self) -> list[set[int]]:
        """The CPUs behind each usable core: its SMT siblings, and under a quota its part of the whole machine."""
        cores, count = self.topology.cores, self.topology.usable_cores
        return [set().union(*cores[len(cores) * n // count : len(cores) * (n + 1) // count]) for n in range(count)]
