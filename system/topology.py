"""The CPUs and the memory that this process may use, and how a fleet is laid over the CPUs."""

import math
import os
import resource
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

MEMORY_VARIABLE = "FUSEFLEET_RANK_MEMORY"  # from a coordinator to its workers
MIN_SAMPLES_PER_RANK = 16  # with fewer, a rank's batch statistics are too noisy to normalise with

Core = tuple[int, ...]  # a physical core's usable hardware threads, as the kernel numbers them


@dataclass(frozen=True)
class Topology:
    domains: tuple[tuple[Core, ...], ...]  # cores that share both a NUMA node and an L3 cache
    quota: float = math.inf  # the cgroup's limit, in CPUs

    @property
    def cores(self) -> list[Core]:
        return [core for domain in self.domains for core in domain]

    @property
    def cpus(self) -> list[int]:
        return sorted(cpu for core in self.cores for cpu in core)

    @property
    def usable_cores(self) -> int:
        """How many threads can compute at full speed. SMT siblings share vector units, so they count once."""
        return max(1, int(min(len(self.cores), self.quota)))


@dataclass(frozen=True)
class Placement:
    threads: int
    cpus: tuple[int, ...]  # one for each thread; empty leaves the threads to the operating system


def read_topology(mask: Collection[int] | None = None, root: Path = Path("/")) -> Topology:
    """The CPUs in `mask` (by default this thread's affinity mask), as /sys and /proc under `root` describe them."""
    domains: dict[tuple[int, str], dict[str, list[int]]] = {}
    for cpu in sorted(affinity() if mask is None else mask):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = min((int(path.name.removeprefix("node")) for path in folder.glob("node[0-9]*")), default=0)
        l3 = "".join(_read(c / "shared_cpu_list") for c in folder.glob("cache/index*") if _read(c / "level") == "3")
        core = _read(folder / "topology/thread_siblings_list") or str(cpu)
        domains.setdefault((node, l3), {}).setdefault(core, []).append(cpu)
    by_node = sorted(domains, key=lambda domain: domain[0])
    return Topology(
        domains=tuple(tuple(map(tuple, domains[domain].values())) for domain in by_node),
        quota=min(_quotas(root), default=math.inf),
    )


def resolve_fleet(
    ranks: int | Literal["auto"], threads: int | Literal["auto"], batch_size: int, topology: Topology | None = None
) -> tuple[int, int]:
    """(ranks, threads for each rank) on this machine, with `auto` replaced by numbers."""
    topology = topology or read_topology()
    cores = topology.usable_cores
    if ranks == "auto":
        # Under a quota, only as many domains as it takes to hold the cores that it pays for.
        domains = math.ceil(len(topology.domains) * cores / len(topology.cores))
        most = min(batch_size // MIN_SAMPLES_PER_RANK, cores // (1 if threads == "auto" else threads))
        # A divisor, so that no domain is cut between two ranks.
        ranks = max((n for n in range(1, most + 1) if domains % n == 0), default=1)
    return ranks, max(1, cores // ranks) if threads == "auto" else threads


def place_rank(
    topology: Topology, masks: Sequence[Collection[int]], local_rank: int, threads: int | Literal["auto"]
) -> Placement:
    """Where one rank's threads go, given its own topology and the affinity masks of all ranks on its host."""
    mine = set(masks[local_rank])
    sharers = [rank for rank, mask in enumerate(masks) if mine & set(mask)]
    cores = topology.cores
    if threads == "auto":
        threads = max(1, int(min(len(cores) / len(sharers), topology.quota / len(masks))))

    turn, count = sharers.index(local_rank), len(sharers)
    share = cores[len(cores) * turn // count : len(cores) * (turn + 1) // count]
    cpus = [core[n] for n in range(max(map(len, cores))) for core in share if n < len(core)]  # siblings last
    pin = (
        all(set(masks[rank]) == mine for rank in sharers)
        and threads <= len(cores) // count * min(map(len, cores))  # on every sharer, each thread has its own CPU
        and topology.quota >= len(set().union(*masks))  # else other containers run on these CPUs too
        and 2 * threads * count > len(cores)  # else a second job fits, and would pin to the same CPUs
    )
    return Placement(threads, tuple(cpus[:threads]) if pin else ())


def affinity() -> frozenset[int]:
    """The CPUs that the calling thread may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def read_memory(root: Path = Path("/")) -> int:
    """The bytes that this process and its children may use: the machine's, or less under a cgroup's limit."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (_read(folder / name) for folder in _cgroups(root, "memory") for name in names)
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(limit) for limit in limits if limit.isdigit())])


def usable_memory() -> int:
    return read_memory() * 19 // 20  # the rest is never free


def process_memory() -> int | None:
    """What `ulimit` allows one process."""
    caps = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    return min(caps - {resource.RLIM_INFINITY}, default=None)


def rank_memory(ranks_here: int) -> int:
    """The bytes that one rank may use: what its coordinator allows it, else its share of this host."""
    return int(os.environ.get(MEMORY_VARIABLE, 0)) or min(usable_memory() // ranks_here, process_memory() or 2**62)


def _quotas(root: Path) -> Iterator[float]:
    for folder in _cgroups(root, "cpu"):
        v1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(folder / "cpu.max") or v1).partition(" ")
        if quota.isdigit() and period.isdigit():  # no limit is "max", or -1
            yield int(quota) / int(period)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of this process's cgroup and of each one above it, in cgroups v1 and v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container sees its own group at the mount point, whatever the path says; the walk ends there.
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / above for above in (group, *group.parents))


def _read(path: Path) -> str:
    """A missing file is normal: containers and virtual machines hide parts of /sys."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
