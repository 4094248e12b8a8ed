"""How a job is laid over a launcher's hosts."""

import math
import shutil
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fusefleet.api.launchers.config import Launcher, Mpirun, Slurm, is_local
from fusefleet.api.scheduling.capacity import Capacity, show_size
from fusefleet.api.settings import Settings
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import suggest
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.topology import MIN_SAMPLES_PER_RANK

LOST_S = 60


class HostsLostError(Exception):
    """Too few hosts answer for the job, even on fewer ranks."""


class LostHosts:
    """Hosts that did not answer, and why. Each gets another chance after a while."""

    def __init__(self) -> None:
        self._lost: dict[str, tuple[float, str]] = {}

    def add(self, reasons: Mapping[str, str]) -> None:
        self._lost = self._lost | {host: (time.monotonic(), why[-200:]) for host, why in reasons.items()}

    def forget(self) -> None:
        self._lost = {}

    def now(self) -> dict[str, str]:
        return {host: why for host, (since, why) in self._lost.items() if time.monotonic() - since < LOST_S}


@dataclass(frozen=True)
class Cluster:
    """One job's view of a launcher with other hosts. It answers the same questions as a `Capacity`."""

    launcher: Launcher
    cores: int  # of each host
    spec: JobSpec

    @property
    def candidates(self) -> tuple[str, ...]:
        """The hosts that it may have; none if that is up to Slurm."""
        asked = self.spec.fleet.hosts
        return asked if isinstance(asked, tuple) else self.launcher.hosts if isinstance(self.launcher, Mpirun) else ()

    @property
    def host_count(self) -> int:
        fleet = self.spec.fleet
        if fleet.hosts is not None:
            return len(fleet.hosts) if isinstance(fleet.hosts, tuple) else fleet.hosts
        if isinstance(self.launcher, Slurm):
            threads = 1 if fleet.threads == "auto" else fleet.threads
            return 1 if fleet.ranks == "auto" else math.ceil(fleet.ranks / max(1, self.cores // threads))
        most = max(1, self.spec.train.batch_size // MIN_SAMPLES_PER_RANK) if fleet.ranks == "auto" else fleet.ranks
        return min(most, len(self.launcher.hosts))

    def size(self, spec: JobSpec) -> tuple[int, int]:
        fleet, hosts, launcher = spec.fleet, self.host_count, self.launcher
        if isinstance(launcher, Mpirun):
            for host in set(self.candidates) - set(launcher.hosts):
                raise InputError(
                    f"fleet.hosts: `{fleet.launcher}` has no host `{host}`; {suggest(host, launcher.hosts)}"
                )
            if hosts > len(launcher.hosts):
                raise InputError(f"fleet.hosts: `{fleet.launcher}` has {len(launcher.hosts)} host(s), not {hosts}")
        ranks = hosts if fleet.ranks == "auto" else fleet.ranks
        if ranks < hosts:
            raise InputError(f"fleet.ranks: {ranks} rank(s) cannot use {hosts} hosts; ask for fewer hosts")
        each = math.ceil(ranks / hosts)
        threads = max(1, self.cores // each) if fleet.threads == "auto" else fleet.threads
        if each * threads > self.cores and (isinstance(launcher, Mpirun) or launcher.cores):  # else Slurm knows best
            raise InputError(
                f"fleet: {each} rank(s) of {threads} thread(s) on a host can never run: "
                f"the hosts of `{fleet.launcher}` have {self.cores} core(s). Ask for fewer, or for more hosts."
            )
        return ranks, threads

    def allows(self, ranks: int, threads: int) -> bool:
        return (ranks, threads) == self.size(self.spec)

    def require_memory(self, needed: int, ranks: int) -> None:
        each, limit = needed // ranks * math.ceil(ranks / self.host_count), self.launcher.memory
        if limit is not None and each > limit:
            raise InputError(
                f"this job can never run there: it needs about {show_size(each)} of memory on a host, and the limit "
                f"is {show_size(limit)}. Lower `train.batch_size`, or use more hosts."
            )

    def place(self, busy: Collection[str], lost: Mapping[str, str]) -> tuple[tuple[str, ...], int] | None:
        """Whole hosts and the ranks for them, or None while too few are free. `lost` says why each does not answer."""
        ranks, wanted = self.size(self.spec)[0], self.host_count
        answering = [host for host in self.candidates if host not in lost]
        if len(answering) < wanted:
            least = self.spec.fleet.min_ranks or ranks
            ranks, wanted = min(ranks, math.ceil(ranks / wanted) * len(answering)), len(answering)
            if ranks < least:
                why = "; ".join(f"{host} ({lost[host]})" for host in self.candidates if host in lost)
                advice = "set `fleet.min_ranks` to go on with fewer" if ranks else "bring one back"
                raise HostsLostError(f"cannot reach {why}, which leaves room for {ranks} rank(s); {advice}, and resume")
        free = [host for host in answering if host not in busy]
        return (tuple(free[:wanted]), ranks) if len(free) >= wanted else None


class External:
    """A fleet that its user starts takes nothing of ours."""

    def size(self, spec: JobSpec) -> tuple[int, int]:
        return 0, 0

    def allows(self, ranks: int, threads: int) -> bool:
        return ranks == 0

    def require_memory(self, needed: int, ranks: int) -> None:
        pass


def capacity_for(spec: JobSpec, settings: Settings, here: Capacity) -> Capacity | Cluster | External:
    """What the job's launcher has to offer."""
    fleet = spec.fleet
    if fleet.launcher == "external":
        if (fleet.hosts, fleet.time_limit) != (None, None):
            raise InputError("fleet: `hosts` and `time_limit` do not go with `external`; give them to your own mpirun")
        return External()
    launcher = settings.launcher(fleet.launcher)
    if isinstance(launcher, Slurm) and not shutil.which("sbatch", path=launcher.environment.get("PATH")):
        raise InputError("fleet.launcher: the coordinator's host has no `sbatch`, so it cannot submit to Slurm")
    if fleet.time_limit is not None and not isinstance(launcher, Slurm):
        raise InputError(f"fleet.time_limit: only Slurm has one, and `{fleet.launcher}` is not a Slurm launcher")
    if not is_local(launcher):
        return Cluster(launcher, launcher.cores or here.topology.usable_cores, spec)
    if fleet.hosts not in (None, 1):
        raise InputError(
            f"fleet.hosts: `{fleet.launcher}` runs on the coordinator's host; pick a launcher that has others"
        )
    return here
