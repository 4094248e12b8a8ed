"""Upload, list and delete data sets."""

import codecs
import hashlib
import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from fusefleet.api.models import Page
from fusefleet.api.problems import Problem, no_such
from fusefleet.api.routes.bodies import save_body, while_connected
from fusefleet.api.routes.conditions import Conditions, TheConditions
from fusefleet.api.routes.context import Coordinator, Me, TheCoordinator
from fusefleet.api.storage.datasets import require_unused
from fusefleet.api.storage.store import CannotStoreError
from fusefleet.api.storage.versions import STORED_NAME, VERSION_DIGITS
from fusefleet.api.users.access import owner_of, shown_name, stored_name
from fusefleet.api.users.accounts import Principal
from fusefleet.api.users.gate import forbidden
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import Dataset, Holder

SPARE_BYTES = 256 << 20  # of the disk, which an upload leaves to the jobs
STRANDED, MAX_STRANDED = "Fusefleet-Stranded-Jobs", 100  # proxies refuse long headers

router = APIRouter(tags=["datasets"])

UploadName = Annotated[
    str, Path(pattern=f"^{STORED_NAME}$", description="What specs call it. Another user's is `OWNER~NAME`.")
]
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
    name: UploadName,
    request: Request,
    response: Response,
    conditions: TheConditions,
    me: Me,
    coordinator: TheCoordinator,
    encoding: Annotated[str | None, Query(description="The code page of a zip's names, if they are not UTF-8.")] = None,
) -> Dataset:
    """The body is a zip or tar archive, or an HDF5, NPZ or safetensors file.

    One that is refused, or whose client leaves before the answer, changes nothing. Send `If-None-Match: *` to replace
    nothing, or `If-Match` to replace just that version, even while jobs use it.
    """
    datasets, subprocesses = coordinator.datasets, coordinator.subprocesses
    given, name = name, stored_name(me.name, name)
    if owner_of(name) != me.name:
        raise forbidden("an upload's name may have no `~`, which marks another user's")
    if any(os.path.lexists(root / given) for root in coordinator.access.data_roots(me)):
        raise Problem(409, "name_taken", f"a data root has something called {given}; choose another name")
    await run_in_threadpool(coordinator.quotas.require_disk, me.name)
    limit = await run_in_threadpool(_room, coordinator, me)
    codec = [_codec(encoding)] if encoding else []
    _require(conditions, name, before := await run_in_threadpool(datasets.get, name))
    too_large = (
        f"an upload may be at most {limit:,} bytes, by this coordinator's `limits.upload`, its free disk and your quota"
    )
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
            return _shown(coordinator, me, now)
        command = sys.executable, "-P", "-m", "fusefleet.api.admission.unpack", folder / "body", folder / "new"
        unpacking = subprocesses.run("unpacking", (*command, str(_room(coordinator, me)), *codec), folder)
        facts = json.loads(await while_connected(request, unpacking))
        made = Dataset(name=name, version=version, sha256=sha256, created_at=datetime.now(UTC), **facts)
        if now is None:  # a crash may have left the shares of a deleted upload of this name
            await run_in_threadpool(coordinator.access.accounts.share, "upload", name, [])
        dataset, is_new = await run_in_threadpool(datasets.put, made, folder / "new", guard)
    response.status_code = 201 if is_new else 200
    return _shown(coordinator, me, dataset)


@router.get("/datasets")
def list_datasets(me: Me, coordinator: TheCoordinator) -> DatasetPage:
    """Your uploads and those that are shared with you, by name."""
    seen = (dataset for dataset in coordinator.datasets.all() if coordinator.access.sees_upload(me, dataset.name))
    return DatasetPage(items=[_shown(coordinator, me, one) for one in seen], max_bytes=_room(coordinator, me))


@router.get("/datasets/{name}", responses={200: {"headers": _ETAG}})
def get_dataset(name: UploadName, response: Response, me: Me, coordinator: TheCoordinator) -> Dataset:
    """Its current version, and the jobs that need it."""
    dataset = _shown(coordinator, me, visible_upload(coordinator, me, name))
    response.headers.update({"ETag": f'"{dataset.version}"', "Cache-Control": "no-store"})  # `jobs` can change
    return dataset


@router.delete("/datasets/{name}", status_code=204, responses={204: {"headers": _STRANDED}})
def delete_dataset(
    name: UploadName, response: Response, conditions: TheConditions, me: Me, coordinator: TheCoordinator
) -> None:
    """Remove every version of an upload that no queued, running or paused job needs, and its decoded images."""
    stored = own_upload(coordinator, me, name).name
    holders = coordinator.datasets.delete(stored, lambda dataset: _require(conditions, name, dataset))
    with suppress(CannotStoreError):  # a full disk; the next upload of this name clears the shares
        coordinator.access.accounts.share("upload", stored, [])
    if stranded := [job for job in holders if me.is_admin or job.owner == me.name]:
        response.headers[STRANDED] = ", ".join(job.id for job in stranded[:MAX_STRANDED])


def visible_upload(coordinator: Coordinator, me: Principal, name: str) -> Dataset:
    """The upload, with its stored name, if the user may see it."""
    stored = stored_name(me.name, name)
    if not coordinator.access.sees_upload(me, stored) or (dataset := coordinator.datasets.get(stored)) is None:
        raise no_such("data set", name)
    return dataset


def own_upload(coordinator: Coordinator, me: Principal, name: str) -> Dataset:
    dataset = visible_upload(coordinator, me, name)
    if (owner := owner_of(dataset.name)) != me.name and not me.is_admin:
        raise forbidden(f"this is {owner}'s, and is shared with you only for reading")
    return dataset


def _shown(coordinator: Coordinator, me: Principal, dataset: Dataset) -> Dataset:
    def is_visible(job: Holder) -> bool:
        if me.is_admin or job.owner == me.name:
            return True
        return bool((record := coordinator.store.get(job.id)) and coordinator.access.sees_job(me, record.job))

    jobs = list(filter(is_visible, dataset.jobs))
    return replace(dataset, name=shown_name(me.name, dataset.name), owner=owner_of(dataset.name), jobs=jobs)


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


def _room(coordinator: Coordinator, me: Principal) -> int:
    limits = (
        coordinator.datasets.max_bytes,
        coordinator.home.free_bytes() - SPARE_BYTES,
        coordinator.quotas.free_bytes(me.name),
    )
    return max(min(limit for limit in limits if limit is not None), 0)
