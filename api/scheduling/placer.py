"""Where a queued job can run now, if anywhere."""

import socket
from datetime import UTC, datetime

import psutil

from fusefleet.api.launchers.cluster import Cluster, HostsLostError, LostHosts, capacity_for
from fusefleet.api.launchers.config import Mpirun, Slurm, is_local
from fusefleet.api.models import Host, JobError, Resource, State
from fusefleet.api.scheduling.capacity import Capacity
from fusefleet.api.settings import Settings
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.room import has_room
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec


class Placer:
    def __init__(self, settings: Settings, home: Home, here: Capacity, lost: LostHosts) -> None:
        self._settings, self._home, self._here, self._lost = settings, home, here, lost

    def place(self, record: Record, launched: list[Record]) -> Record | Resource:
        """The job as `starting`, or as `failed` if it can no longer run at all, or else what it must wait for."""
        try:
            spec = validate_spec(record.job.spec)
            capacity = capacity_for(spec, self._settings, self._here)
            if not capacity.allows(record.ranks, record.threads):  # the limits may have changed while it waited
                ranks, threads = capacity.size(spec)
                record = record.replace(ranks=ranks, threads=threads)
            capacity.require_memory(record.memory, record.ranks)
            if not (self._settings.private or has_room(self._home, record)):
                return "disk"
            record = record.replace(cpus=(), hosts=(), in_slurm=False)
            placed = (
                self._away(record, capacity, launched)
                if isinstance(capacity, Cluster)
                else self._at_home(record, launched)
            )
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
        """The coordinator's own, and then those of its launchers. Slurm's are Slurm's to show."""
        launchers, cores = self._settings.all_launchers(), self._here.topology.usable_cores
        local = [record for record in launched if record.cpus]
        own = Host(
            name=socket.gethostname(),
            launchers=[name for name, launcher in launchers.items() if is_local(launcher)],
            cores=cores,
            cores_in_use=min(cores, sum(record.ranks * record.threads for record in local)),
            memory_bytes=self._here.memory,
            memory_in_use=sum(record.memory for record in local),
            jobs=[record.job.id for record in local],
        )
        pools = {name: launcher for name, launcher in launchers.items() if isinstance(launcher, Mpirun)}
        hosts, lost = [own], self._lost.now()
        for host, pool in {name: each for each in pools.values() for name in each.hosts}.items():
            there = [record for record in launched if host in record.hosts]
            hosts.append(
                Host(
                    name=host,
                    launchers=[name for name, launcher in pools.items() if host in launcher.hosts],
                    cores=pool.cores or cores,
                    cores_in_use=(pool.cores or cores) if there else 0,
                    memory_bytes=pool.memory,
                    memory_in_use=sum(record.memory // len(record.hosts) for record in there),
                    jobs=[record.job.id for record in there],
                    error=lost.get(host),
                )
            )
        return hosts

    def _at_home(self, record: Record, launched: list[Record]) -> Record | Resource:
        if self._settings.private:
            return record.replace(cpus=tuple(self._here.topology.cpus))
        others = [other for other in launched if other.cpus]
        cpus = self._here.place(record.ranks * record.threads, {cpu for other in others for cpu in other.cpus})
        if cpus is None:
            return "cores"
        unreserved = self._here.memory - sum(other.memory for other in others)
        # Other programs use the machine too, and a fleet that is starting has yet to take its share.
        promised = sum(other.memory for other in others if other.job.state is State.STARTING)
        if record.memory > min(unreserved, psutil.virtual_memory().available - promised):
            return "memory"
        return record.replace(cpus=cpus)

    def _away(self, record: Record, cluster: Cluster, launched: list[Record]) -> Record | Resource:
        if isinstance(cluster.launcher, Slurm):
            return record.replace(in_slurm=True)  # it has a queue of its own
        found = cluster.place({host for other in launched for host in other.hosts}, self._lost.now())
        return "hosts" if found is None else record.replace(hosts=found[0], ranks=found[1])
