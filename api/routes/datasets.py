"""Upload, list and delete data sets."""

import codecs
import hashlib
import json
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from fusefleet.api.models import Page
from fusefleet.api.problems import Problem
from fusefleet.api.routes.bodies import save_body, while_connected
from fusefleet.api.routes.conditions import Conditions, TheConditions
from fusefleet.api.routes.context import Coordinator, TheCoordinator
from fusefleet.api.storage.datasets import no_such_upload, require_unused
from fusefleet.api.storage.versions import NAME, VERSION_DIGITS
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import Dataset

SPARE_BYTES = 256 << 20  # of the disk, which an upload leaves to the jobs
STRANDED, MAX_STRANDED = "Fusefleet-Stranded-Jobs", 100  # proxies refuse long headers

router = APIRouter(tags=["datasets"])

_Name = Annotated[str, Path(pattern=f"^{NAME}$", description="What specs will call it in `data.path`.")]
_ETAG = {"ETag": {"description": "Its `version`, in quotes.", "schema": {"type": "string"}}}
_STRANDED = {STRANDED: {"description": "The stopped jobs that cannot resume without it.", "schema": {"type": "string"}}}


class DatasetPage(Page[Dataset]):
    max_bytes: int = Field(description="The largest upload that would be taken now.")


@router.put(
    "/datasets/{name}",
    status_code=201,
    responses={200: {"model": Dataset, "description": "It replaced one, or was there already."}},
)
async def upload_dataset(
    name: _Name,
    request: Request,
    response: Response,
    conditions: TheConditions,
    coordinator: TheCoordinator,
    encoding: Annotated[str | None, Query(description="The code page of a zip's names, if they are not UTF-8.")] = None,
) -> Dataset:
    """The body is a zip or tar archive, or an HDF5, NPZ or safetensors file.

    One that is refused, or whose client leaves before the answer, changes nothing. Send `If-None-Match: *` to replace
    nothing, or `If-Match` to replace just that version, even while jobs use it.
    """
    datasets, subprocesses, limit = coordinator.datasets, coordinator.subprocesses, _room(coordinator)
    datasets.require_own_name(name)
    codec = [_codec(encoding)] if encoding else []
    _require(conditions, name, before := await run_in_threadpool(datasets.get, name))
    too_large = f"an upload may be at most {limit:,} bytes, by this coordinator's `limits.upload` and its free disk"
    async with subprocesses.folder() as folder:
        sha256 = await save_body(request, folder / "body", limit, too_large)
        version = (hashlib.sha256(f"{sha256} {codec[0]}".encode()).hexdigest() if codec else sha256)[:VERSION_DIGITS]

        def guard(old: Dataset | None) -> None:
            _require(conditions, name, old)
            if old and old.version != version and conditions.if_match is None:
                if old.version != (before and before.version):
                    raise Problem(409, "name_taken", f"another upload has just taken the name {name}; it was kept")
                require_unused(old)

        guard(now := await run_in_threadpool(datasets.get, name))  # which may save the unpacking
        if now and now.version == version:
            response.status_code = 200
            return now
        command = sys.executable, "-P", "-m", "fusefleet.api.admission.unpack", folder / "body", folder / "new"
        unpacking = subprocesses.run("unpacking", (*command, str(_room(coordinator)), *codec), folder)
        facts = json.loads(await while_connected(request, unpacking))
        made = Dataset(name=name, version=version, sha256=sha256, created_at=datetime.now(UTC), **facts)
        dataset, is_new = await run_in_threadpool(datasets.put, made, folder / "new", guard)
    response.status_code = 201 if is_new else 200
    return dataset


@router.get("/datasets")
def list_datasets(coordinator: TheCoordinator) -> DatasetPage:
    """Every upload, by name."""
    return DatasetPage(items=coordinator.datasets.all(), max_bytes=_room(coordinator))


@router.get("/datasets/{name}", responses={200: {"headers": _ETAG}})
def get_dataset(name: _Name, response: Response, coordinator: TheCoordinator) -> Dataset:
    """Its current version, and the jobs that need it."""
    if (dataset := coordinator.datasets.get(name)) is None:
        raise no_such_upload(name)
    response.headers.update({"ETag": f'"{dataset.version}"', "Cache-Control": "no-store"})  # `jobs` can change
    return dataset


@router.delete("/datasets/{name}", status_code=204, responses={204: {"headers": _STRANDED}})
def delete_dataset(name: _Name, response: Response, conditions: TheConditions, coordinator: TheCoordinator) -> None:
    """Remove every version of an upload that no queued, running or paused job needs, and its decoded images."""
    if stranded := coordinator.datasets.delete(name, lambda dataset: _require(conditions, name, dataset)):
        response.headers[STRANDED] = ", ".join(job.id for job in stranded[:MAX_STRANDED])


def _require(conditions: Conditions, name: str, dataset: Dataset | None) -> None:
    version = dataset.version if dataset else None
    conditions.require_match(version, f"the upload {name}", dataset.created_at.timestamp() if dataset else 0)
    if conditions.excludes(version):
        raise Problem(412, "precondition_failed", f"there is an upload called {name} already")


def _codec(encoding: str) -> str:
    with suppress(LookupError, ValueError):
        if b"a/b".decode(encoding) == "a/b":
            return codecs.lookup(encoding).name
    raise InputError(f"encoding: {encoding[:50]!r} is no code page; give one such as cp850, cp866, cp932 or gbk")


def _room(coordinator: Coordinator) -> int:
    return max(min(coordinator.datasets.max_bytes, coordinator.home.free_bytes() - SPARE_BYTES), 0)
