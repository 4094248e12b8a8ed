"""The hosts, and what runs on them."""

from fastapi import APIRouter

from fusefleet.api.models import Host, Page
from fusefleet.api.routes.context import TheCoordinator

router = APIRouter(tags=["fleet"])


@router.get("/fleet")
def list_hosts(coordinator: TheCoordinator) -> Page[Host]:
    """The coordinator's own host, and then those of its launchers."""
    return Page(items=coordinator.scheduler.hosts())
