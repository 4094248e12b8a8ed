"""What the coordinator asks of a launcher, and of a fleet that one has started."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from fusefleet.api.children import child_environment
from fusefleet.api.fleets.exit_causes import ExitCause, find_exit_cause
from fusefleet.api.limits import Bytes
from fusefleet.api.scheduling.capacity import Capacity, Cluster, FleetSizer
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import Count, Section, Text
from fusefleet.configs.replies import Resource
from fusefleet.configs.spec import JobSpec
from fusefleet.run_folder.folder import Failure

LOST_S = 60  # after this, a host that did not answer gets another chance


@dataclass(frozen=True)
class Site:
    """What a launcher may use of its coordinator."""

    home: Home
    here: Capacity  # of the coordinator's own host
    roots_of: Callable[[Record], Sequence[Path]] = lambda _: ()  # the folders that a job may read
    private: bool = False  # as in `Settings`
    unreachable: dict[str, tuple[float, str]] = field(default_factory=dict)  # by host: since when, and why

    def lost_hosts(self) -> dict[str, str]:
        """The hosts that recently failed to answer, each with the reason."""
        return {
            host: why for host, (since, why) in self.unreachable.copy().items() if time.monotonic() - since < LOST_S
        }


def _variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"`{name}` cannot be the name of an environment variable")
    return name


class Launcher(Section):
    """An entry of the config file's `launchers`. The defaults suit a batch system, which picks the hosts itself."""

    starts_fleets: ClassVar[bool] = True  # if not, users do, and the coordinator can neither kill nor restart one
    has_time_limit: ClassVar[bool] = False

    kind: str
    environment: dict[Annotated[str, AfterValidator(_variable)], Text] = Field(default_factory=dict)
    cores: Count | None = None  # of each host; None: as many as the coordinator's has
    memory: Bytes | None = None  # of each host; None: jobs are not held to any

    @abstractmethod
    def fleet(self, record: Record, site: Site) -> "LaunchedFleet":
        """The fleet of the record's current launch. An earlier coordinator may have started it already."""

    def capacity(self, spec: JobSpec, site: Site) -> FleetSizer:
        """How large this job's fleet may be. Raises InputError for a job that this launcher can never run."""
        fleet, cores = spec.fleet, self.cores or site.here.topology.usable_cores
        ranks_each = max(1, cores // (1 if fleet.threads == "auto" else fleet.threads))
        hosts = 1 if fleet.ranks == "auto" else math.ceil(fleet.ranks / ranks_each)
        return Cluster(spec, fleet.host_count or hosts, cores, self.memory, knows_cores=self.cores is not None)

    def place(self, record: Record, spec: JobSpec, site: Site, launched: list[Record]) -> Record | Resource:
        """The record with its `cpus` or `hosts`, or what it must wait for. It may raise `HostsLostError`."""
        return record

    @property
    def runs_here(self) -> bool:
        """Whether its fleets take the coordinator's own cores."""
        return False

    @property
    def host_names(self) -> tuple[str, ...]:
        """The other hosts that the coordinator shares out for it."""
        return ()

    def checked_capacity(self, spec: JobSpec, site: Site) -> FleetSizer:
        if spec.fleet.time_limit is not None and not self.has_time_limit:
            raise InputError(f"fleet.time_limit: only Slurm has one, and `{spec.fleet.launcher}` is not Slurm")
        return self.capacity(spec, site)

    def fleet_environment(self, record: Record, site: Site) -> dict[str, str]:
        return child_environment(site.roots_of(record), site.private, record.rank_memory) | self.environment


class HostsLostError(Exception):
    """Too few hosts answer for the job, even on fewer ranks."""


class LaunchedFleet(ABC):
    """One launch of a job. Its methods are called five times a second, so none may block: see `BackgroundCommand`."""

    def __init__(self, record: Record, site: Site) -> None:
        self.site, self.folder = site, site.home.job(record.job.id)
        self.log = self.folder.launcher_log(record.launch)

    def is_started(self) -> bool:
        return self.log.exists()

    def is_ready(self, record: Record) -> bool | None:
        """Asked before `start`. False sends the job back to its queue, and None means to ask again."""
        return True

    @abstractmethod
    def start(self, record: Record, spec: JobSpec) -> None:
        """Makes `log`, and runs the ranks with their output in it. `spec` is already in `folder.spec`."""

    @abstractmethod
    def is_running(self) -> bool:
        """Whether the fleet is running, or is waiting to run."""

    @abstractmethod
    def kill(self) -> bool:
        """Ends whatever is left, even of a fleet that has not started. It is called until it returns True."""

    def waiting_for(self) -> Resource | None:
        """What keeps its ranks from running, such as a batch system's queue. Meanwhile it cannot stall."""
        return None

    def expect_end(self) -> None:  # noqa: B027
        """A hint that the fleet will end soon, so its state is worth polling more often."""

    def reported_cause(self, record: Record, failure: Failure | None) -> ExitCause | None:
        """Why it ended, if the launcher knows better than the ranks do."""
        return None

    def exit_cause(self, record: Record) -> ExitCause:
        """Why it ended, if no rank has said."""
        return find_exit_cause(self.log, None, record.oom_kills)
