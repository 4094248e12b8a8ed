"""A fleet that its user starts. It claims the job (`fleets/claims.py`), and mirrors its run folder into the job's."""

import time
from typing import ClassVar, Literal

from fusefleet.api.fleets.claims import LOST, SILENT_S, ended_mark, heard_at
from fusefleet.api.fleets.exit_causes import ExitCause
from fusefleet.api.launchers.base import LaunchedFleet, Launcher, Site
from fusefleet.api.scheduling.capacity import FleetSizer
from fusefleet.api.storage.disk_space import disk_space_error
from fusefleet.api.storage.record import Record
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec
from fusefleet.run_folder.folder import Failure


class External(Launcher):
    starts_fleets: ClassVar[bool] = False

    kind: Literal["external"] = "external"

    def fleet(self, record: Record, site: Site) -> "ExternalFleet":
        return ExternalFleet(record, site)

    def checked_capacity(self, spec: JobSpec, site: Site) -> FleetSizer:
        if (spec.fleet.hosts, spec.fleet.time_limit) != (None, None):
            raise InputError("fleet: `hosts` and `time_limit` do not go with `external`; give them to your own mpirun")
        return FleetSizer()


class ExternalFleet(LaunchedFleet):
    def __init__(self, record: Record, site: Site) -> None:
        super().__init__(record, site)
        self._ended_mark = ended_mark(self.folder, record.launch)
        self._stall_s = self._patience_s = record.job.spec["guard"]["stall_seconds"]
        self._since = time.time()  # the fleet is not to blame for the time in which no coordinator listened

    def is_started(self) -> bool:
        return True

    def start(self, record: Record, spec: JobSpec) -> None:
        raise AssertionError("its user has started it")

    def is_running(self) -> bool:
        return not self._ended_mark.exists() and self._silent_s() <= self._patience_s

    def kill(self) -> bool:
        """The coordinator cannot kill this fleet, which exits by itself once its reports are refused."""
        return True

    def expect_end(self) -> None:
        self._patience_s = min(SILENT_S, self._stall_s)

    def reported_cause(self, record: Record, failure: Failure | None) -> ExitCause | None:
        """If all ranks are silent, the fleet is lost, not stalled. A full disk may have blocked their reports."""
        is_stall = failure is not None and self.folder.run.read_failure() is None
        return (disk_space_error(self.site.home) or LOST) if is_stall and self._silent_s() > self._stall_s / 2 else None

    def exit_cause(self, record: Record) -> ExitCause:
        return LOST

    def _silent_s(self) -> float:
        return time.time() - max(self._since, heard_at(self.folder))
