"""Each user's share of the queue, the cores and the disk."""

from dataclasses import replace

from fusefleet.api.launchers.base import Site
from fusefleet.api.problems import Problem
from fusefleet.api.scheduling.capacity import show_size
from fusefleet.api.settings import Settings
from fusefleet.api.storage.datasets import Datasets
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.api.users.access import owner_of
from fusefleet.api.users.throttle import too_many
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import Resource

QUEUE_RETRY_S = 60


class Quotas:
    def __init__(self, settings: Settings, store: Store, datasets: Datasets) -> None:
        self._quota, self._store, self._datasets = settings.quota, store, datasets

    def require_place_in_queue(self, user: str) -> None:
        if self._store.count_queued(user) >= (most := self._quota(user).queued_jobs or 0):
            raise too_many(
                f"{user} has {most:,} queued job(s), which is the limit; wait for some to start", QUEUE_RETRY_S
            )

    def require_room_for_job(self, user: str) -> None:
        self.require_place_in_queue(user)
        self.require_disk(user)

    def free_bytes(self, user: str) -> int | None:
        """What their checkpoints and uploads leave of their `disk`; None if they have no limit."""
        if (limit := self._quota(user).disk) is None:
            return None
        uploads = sum(size for name, size in self._datasets.sizes() if owner_of(name) == user)
        return max(limit - uploads - self._store.bytes_of(user), 0)

    def require_disk(self, user: str) -> None:
        if self.free_bytes(user) == 0:
            limit = show_size(self._quota(user).disk or 0)
            raise Problem(403, "over_quota", f"{user}'s jobs and uploads fill their {limit}; delete some")

    def site_for(self, user: str, site: Site) -> Site:
        """`site` with its cores capped at the user's quota, so that `auto` stays within that quota."""
        topology = site.here.topology
        quota = min(topology.quota, self._quota(user).cores or topology.quota)
        return replace(site, here=replace(site.here, topology=replace(topology, quota=quota)))

    def require_cores(self, user: str, cores: int) -> None:
        if cores > (most := self._quota(user).cores or cores):
            raise InputError(
                f"fleet: it needs {cores} cores, and {user} may use {most}; ask for fewer ranks or threads"
            )

    def awaited(self, record: Record, cores_in_use: int) -> Resource | None:
        """The resource for which the owner's quota makes a queued job wait, even if the coordinator has it free."""
        most = self._quota(record.job.owner).cores
        if most and cores_in_use and cores_in_use + record.cores > most:
            return "cores"
        return "disk" if self.free_bytes(record.job.owner) == 0 else None
