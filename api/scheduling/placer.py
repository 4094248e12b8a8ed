"""Where a queued job can run now, if anywhere."""

import socket
from datetime import UTC, datetime

from fusefleet.api.launchers.base import HostsLostError, Site
from fusefleet.api.models import Host
from fusefleet.api.settings import Settings
from fusefleet.api.storage.disk_space import has_disk_space
from fusefleet.api.storage.record import Record
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import JobError, Resource, State
from fusefleet.configs.spec import validate_spec


class Placer:
    def __init__(self, settings: Settings, site: Site) -> None:
        self._settings, self._site = settings, site

    def place(self, record: Record, launched: list[Record]) -> Record | Resource:
        """The job as `starting`, or as `failed` if it can no longer run at all, or else what it must wait for."""
        try:
            spec, launcher = validate_spec(record.job.spec), self._settings.launcher(record.launcher)
            capacity = launcher.checked_capacity(spec, self._site)
            if not capacity.allows(record.ranks, record.threads):  # the limits may have changed while it waited
                ranks, threads = capacity.size(spec)
                record = record.replace(ranks=ranks, threads=threads)
            capacity.require_memory(record.memory, record.ranks)
            if not (self._settings.private or has_disk_space(self._site.home, record)):
                return "disk"
            record = record.replace(cpus=(), hosts=(), launcher_kind=launcher.kind)
            placed = launcher.place(record, spec, self._site, launched)
        except InputError as error:
            return record.stopped(State.FAILED, JobError(code="invalid_input", message=str(error)))
        except HostsLostError as error:
            return record.stopped(State.FAILED, JobError(code="host_lost", message=str(error)))
        if not isinstance(placed, Record):
            return placed
        started_at = record.job.started_at or datetime.now(UTC)
        placed = placed.with_job(state=State.STARTING, started_at=started_at, waiting_for=None)
        return placed.replace(launch=record.launch + 1)

    def hosts(self, launched: list[Record]) -> list[Host]:
        """The coordinator's own, and then those of its launchers. A batch system's are not known here."""
        launchers, cores = self._settings.all_launchers(), self._site.here.topology.usable_cores
        local = [record for record in launched if record.cpus]
        own = Host(
            name=socket.gethostname(),
            launchers=[name for name, launcher in launchers.items() if launcher.runs_here],
            cores=cores,
            cores_in_use=min(cores, sum(record.cores for record in local)),
            memory_bytes=self._site.here.memory,
            memory_in_use=sum(record.memory for record in local),
            jobs=[record.job.id for record in local],
        )
        hosts, lost = [own], self._site.lost_hosts()
        for host, pool in {name: each for each in launchers.values() for name in each.host_names}.items():
            there = [record for record in launched if host in record.hosts]
            hosts.append(
                Host(
                    name=host,
                    launchers=[name for name, launcher in launchers.items() if host in launcher.host_names],
                    cores=pool.cores or cores,
                    cores_in_use=(pool.cores or cores) if there else 0,
                    memory_bytes=pool.memory,
                    memory_in_use=sum(record.memory // len(record.hosts) for record in there),
                    jobs=[record.job.id for record in there],
                    error=lost.get(host),
                )
            )
        return hosts
