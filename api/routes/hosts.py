"""The hosts, and what runs on them."""

from fastapi import APIRouter

from fusefleet.api.models import Host, Page
from fusefleet.api.routes.context import Me, TheCoordinator

router = APIRouter(tags=["fleet"])


@router.get("/fleet")
def list_hosts(me: Me, coordinator: TheCoordinator) -> Page[Host]:
    """The coordinator's own host, and then those of its launchers."""

    def is_seen(job_id: str) -> bool:
        return (record := coordinator.store.get(job_id)) is not None and coordinator.access.sees_job(me, record.job)

    hosts = coordinator.scheduler.hosts()
    return Page(items=[host.model_copy(update={"jobs": list(filter(is_seen, host.jobs))}) for host in hosts])
