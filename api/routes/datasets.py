"""Upload, list and delete data sets."""

import json
import sys
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from fusefleet.api.models import Page
from fusefleet.api.routes.bodies import save_body
from fusefleet.api.routes.context import Coordinator, TheCoordinator
from fusefleet.api.storage.datasets import NAME_PATTERN, Dataset

SPARE_BYTES = 256 << 20  # of the disk, which an upload leaves to the jobs

router = APIRouter(tags=["datasets"])

_Name = Annotated[str, Path(pattern=NAME_PATTERN, description="What specs will call it in `data.path`.")]


class DatasetPage(Page[Dataset]):
    max_bytes: int = Field(description="The largest upload that would be taken now.")


@router.put(
    "/datasets/{name}",
    status_code=201,
    responses={200: {"model": Dataset, "description": "It replaced one, or was there already."}},
)
async def upload_dataset(name: _Name, request: Request, response: Response, coordinator: TheCoordinator) -> Dataset:
    """The body is a zip or tar archive, or an HDF5, NPZ or safetensors file. A refused one changes nothing."""
    datasets, errands, limit = coordinator.datasets, coordinator.errands, _room(coordinator)
    datasets.require_own_name(name)
    too_large = f"an upload may be at most {limit:,} bytes, by this coordinator's `limits.upload` and its free disk"
    async with errands.folder() as folder:
        sha256 = await save_body(request, folder / "body", limit, too_large)
        if old := datasets.get(name):
            response.status_code = 200
            if old.sha256 == sha256:
                return old
        command = sys.executable, "-P", "-m", "fusefleet.api.admission.unpack", folder / "body", folder / "new"
        facts = json.loads(await errands.run("unpacking", (*command, str(_room(coordinator))), folder))
        dataset = Dataset(name=name, sha256=sha256, created_at=datetime.now(UTC), **facts)
        await run_in_threadpool(datasets.put, dataset, folder / "new")
    return dataset


@router.get("/datasets")
def list_datasets(coordinator: TheCoordinator) -> DatasetPage:
    """Every upload, by name."""
    return DatasetPage(items=coordinator.datasets.all(), max_bytes=_room(coordinator))


@router.delete("/datasets/{name}", status_code=204)
async def delete_dataset(name: _Name, coordinator: TheCoordinator) -> None:
    """Remove an upload that no queued, running or paused job needs."""
    await run_in_threadpool(coordinator.datasets.delete, name)


def _room(coordinator: Coordinator) -> int:
    return max(min(coordinator.datasets.max_bytes, coordinator.home.free_bytes() - SPARE_BYTES), 0)
