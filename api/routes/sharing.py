"""Who else may read a job, a sweep or an upload."""

from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from fusefleet.api.routes.context import Coordinator, Me, TheCoordinator, TheRecord, TheSweep
from fusefleet.api.routes.datasets import UploadName, own_upload, visible_upload
from fusefleet.api.users.accounts import Kind

router = APIRouter(tags=["sharing"])


class Sharing(BaseModel, extra="forbid"):
    users: Annotated[list[str], Field(max_length=1000, description="Their names, or `*` for everyone.")]


@router.get("/jobs/{job_id}/sharing")
async def get_job_sharing(record: TheRecord, coordinator: TheCoordinator) -> Sharing:
    """Who may read it, beside its owner and the admins."""
    return Sharing(users=coordinator.access.accounts.shared_with("job", record.job.id))


@router.put("/jobs/{job_id}/sharing")
def share_job(body: Sharing, record: TheRecord, request: Request, coordinator: TheCoordinator) -> Sharing:
    """These users can then follow it, download from it and start from its weights. No users make it private again."""
    return _share(request, coordinator, "job", record.job.id, body)


@router.get("/sweeps/{sweep_id}/sharing")
async def get_sweep_sharing(sweep: TheSweep, coordinator: TheCoordinator) -> Sharing:
    """Who may read it, beside its owner and the admins."""
    return Sharing(users=coordinator.access.accounts.shared_with("sweep", sweep.id))


@router.put("/sweeps/{sweep_id}/sharing")
def share_sweep(body: Sharing, sweep: TheSweep, request: Request, coordinator: TheCoordinator) -> Sharing:
    """These users can then read it and all its trials."""
    return _share(request, coordinator, "sweep", sweep.id, body)


@router.get("/datasets/{name}/sharing")
def get_dataset_sharing(name: UploadName, me: Me, coordinator: TheCoordinator) -> Sharing:
    """Who may use it, beside its owner and the admins."""
    return Sharing(users=coordinator.access.accounts.shared_with("upload", visible_upload(coordinator, me, name).name))


@router.put("/datasets/{name}/sharing")
def share_dataset(name: UploadName, body: Sharing, me: Me, request: Request, coordinator: TheCoordinator) -> Sharing:
    """These users can then train on it, as `OWNER~NAME`."""
    return _share(request, coordinator, "upload", own_upload(coordinator, me, name).name, body)


def _share(request: Request, coordinator: Coordinator, kind: Kind, subject: str, body: Sharing) -> Sharing:
    coordinator.access.accounts.share(kind, subject, body.users)
    users = coordinator.access.accounts.shared_with(kind, subject)
    request.scope["audit"] = subject, f"with {', '.join(users) or 'nobody'}"
    return Sharing(users=users)
