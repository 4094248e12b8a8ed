"""From what a user sends to a job that is known to be able to run here."""

import functools
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from starlette.concurrency import run_in_threadpool

from fusefleet.api.admission.changes import changed_spec
from fusefleet.api.admission.roots import confine, for_workers
from fusefleet.api.admission.subprocesses import Subprocesses
from fusefleet.api.launchers.base import Site
from fusefleet.api.models import Facts
from fusefleet.api.scheduling.capacity import FleetSizer, with_size
from fusefleet.api.settings import Settings
from fusefleet.api.storage.datasets import Datasets, Hold
from fusefleet.api.storage.home import JobFolder
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import CannotStoreError, Store
from fusefleet.api.storage.versions import data_uploads, uploads_named, with_versions, without_versions
from fusefleet.api.users.access import Access
from fusefleet.api.users.accounts import Principal
from fusefleet.api.users.quotas import Quotas
from fusefleet.configs.errors import InputError
from fusefleet.configs.found import without_found
from fusefleet.configs.replies import Job
from fusefleet.configs.spec import JobSpec, validate_spec, with_paths

# The spec's keys that cannot affect the result of a check.
_RECIPE: Any = dict.fromkeys(("name", "seed", "guard", "checkpoint"), True) | {
    "train": dict.fromkeys(("schedule", "label_smoothing", "clip_norm", "log_every"), True)
    | {"optimizer": {"lr", "weight_decay", "betas", "eps"}}
}


class Intake:
    def __init__(
        self,
        settings: Settings,
        site: Site,
        store: Store,
        subprocesses: Subprocesses,
        datasets: Datasets,
        access: Access,
        quotas: Quotas,
    ) -> None:
        self._settings, self._home, self._store, self._site = settings, site.home, store, site
        self._access, self._quotas = access, quotas
        self._subprocesses, self._datasets = subprocesses, datasets

    @asynccontextmanager
    async def candidate(
        self,
        spec: JobSpec,
        owner: str,
        job_id: str | None = None,
        uploads: Mapping[str, str | None] | None = None,
        checked_before: dict[str, Any] | None = None,
    ) -> AsyncIterator[tuple[Record, Facts]]:
        """Yields a checked job. If the block does not store the job, its folder is removed.

        A sweep passes the versions of its `uploads`, and `checked_before`, a cache of checks that its trials share.
        """
        job_id, spec, who = job_id or secrets.token_hex(6), without_found(spec), self._access.accounts.acting_as(owner)
        folder = self._home.job(job_id)
        try:
            ranks, threads = self._size(spec, owner)
            async with self._holding() as held:
                await run_in_threadpool(self._datasets.hold, held, uploads or {})
                spec = await run_in_threadpool(self._resolve, spec, who, held, needs_weights=True)
                if any(held.get(name) != version for name, version in (uploads or {}).items()):
                    raise InputError("data: an upload that the sweep began with has been replaced or deleted")
                await run_in_threadpool(self._fetch_weights, spec.model.weights or "", who, folder)
                checked = for_workers(with_versions(spec, held, self._home), folder)
                facts = await self._check(checked, who, ranks, threads, spec, checked_before)
                job = Job(
                    id=job_id,
                    name=spec.name,
                    owner=owner,
                    spec=facts.spec,
                    uploads=dict(held),
                    total_steps=facts.total_steps,
                    created_at=datetime.now(UTC),
                )
                record = Record(job=job, ranks=ranks, threads=threads, memory=facts.memory_bytes)
                yield record.replace(rank_memory=self._rank_memory(spec, ranks)), facts
        finally:
            if self._store.get(job_id) is None:
                shutil.rmtree(folder.path, ignore_errors=True)

    @asynccontextmanager
    async def changed(self, record: Record, changes: Any) -> AsyncIterator[Record]:
        """A stopped job with the changes of a request to resume it, for the block to store.

        The job keeps the versions of its uploads. If a version is gone, it takes the current upload of that name.
        """
        async with self._holding() as held:
            await run_in_threadpool(self._datasets.hold, held, {} if record.has_unproven_data else record.job.uploads)
            yield await self._changed(record, changes, held)

    async def _changed(self, record: Record, changes: Any, held: Hold) -> Record:
        folder, old = self._home.job(record.job.id), validate_spec(record.job.spec)
        latest = await run_in_threadpool(folder.run.find_checkpoint, "latest")
        who = self._access.accounts.acting_as(record.job.owner)
        resolve = functools.partial(self._resolve, who=who, held=held, needs_weights=latest is None)
        spec = await run_in_threadpool(changed_spec, old, changes, resolve)
        ranks, threads = record.ranks, record.threads
        resized = (spec.fleet.ranks, spec.fleet.threads) != (old.fleet.ranks, old.fleet.threads)
        capacity = self._capacity_for(spec)
        if resized or spec.fleet.launcher != old.fleet.launcher or not capacity.allows(ranks, threads):
            ranks, threads = self._size(spec, who.name)
        names = data_uploads(_stored(spec)["data"], self._home)
        has_new_data = any(held.get(name) != record.job.uploads.get(name) for name in names)
        record = record.with_job(name=spec.name, spec=_stored(spec), uploads=dict(held))
        if has_new_data:
            record = record.replace(has_unproven_data=latest is not None)
        elif (ranks, threads) == (record.ranks, record.threads) and all(
            getattr(spec, section) == getattr(old, section) for section in ("train", "data", "comms")
        ):
            capacity.require_memory(record.memory, ranks)
            return record  # the last check still holds
        checked = for_workers(with_versions(spec, held, self._home), folder)
        if (weights := checked.model.weights) and not (weights.startswith("hf:") or os.path.exists(weights)):
            checked = with_paths(checked, {"model.weights": None})  # the checkpoint has replaced them
        if checked.model.file and latest:  # the checkpoint has the graph, outputs weighted, even if the file is gone
            checked = with_paths(checked, {"model.file": str(latest.path)})
            checked = checked.model_copy(update={"train": checked.train.model_copy(update={"output_weights": None})})
        facts = await self._check(checked, who, ranks, threads, spec)
        if latest and not spec.train.time_budget and facts.total_steps < latest.step:
            raise InputError(f"train: the job is at step {latest.step}, so it cannot end at step {facts.total_steps}")
        record = record.replace(
            ranks=ranks, threads=threads, memory=facts.memory_bytes, rank_memory=self._rank_memory(spec, ranks)
        )
        return record.with_job(total_steps=max(facts.total_steps, record.job.step if spec.train.time_budget else 0))

    @asynccontextmanager
    async def _holding(self) -> AsyncIterator[Hold]:
        held = self._datasets.new_hold()
        try:
            yield held
        finally:
            await run_in_threadpool(self._datasets.release, held)

    def _resolve(self, spec: JobSpec, who: Principal, held: Hold, needs_weights: bool) -> JobSpec:
        """The spec as it is stored. The versions of its uploads are added to `held`."""
        before, spec = None, self._access.with_upload_paths(who, spec)
        while True:
            pinned = with_versions(spec, held, self._home)
            confined = confine(pinned, self._roots(who, pinned), needs_weights=needs_weights)
            named, versions = without_versions(confined, self._home)
            self._datasets.hold(held, versions)
            if versions.keys() <= held.keys() or versions == before:  # else one was replaced or deleted just now
                return named
            before = versions

    async def _check(
        self,
        spec: JobSpec,
        who: Principal,
        ranks: int,
        threads: int,
        shown: JobSpec,
        before: dict[str, Any] | None = None,
    ) -> Facts:
        spec, before = with_size(spec, ranks or 1, threads or 1), {} if before is None else before
        if (key := spec.model_dump_json(exclude=_RECIPE)) not in before:
            before[key] = await self._subprocesses.check(spec, self._roots(who, spec), self._rank_memory(shown, ranks))
        found = dict(before[key])
        stored = _stored(shown)
        stored["data"] |= found.pop("data")
        facts = Facts(spec=stored, **found)
        if not ranks:
            return facts.model_copy(update={"ranks": 0, "threads": 0, "memory_bytes": 0})
        self._capacity_for(shown).require_memory(facts.memory_bytes, ranks)
        return facts

    def _roots(self, who: Principal, spec: JobSpec) -> list[Path]:
        return self._access.roots(who, uploads_named(spec, self._home).values())

    def _size(self, spec: JobSpec, owner: str) -> tuple[int, int]:
        site = self._quotas.site_for(owner, self._site)
        ranks, threads = self._settings.launcher(spec.fleet.launcher).checked_capacity(spec, site).size(spec)
        self._quotas.require_cores(owner, ranks * threads)
        return ranks, threads

    def _rank_memory(self, spec: JobSpec, ranks: int) -> int | None:
        return self._capacity_for(spec).rank_memory(ranks)

    def _capacity_for(self, spec: JobSpec) -> FleetSizer:
        return self._settings.launcher(spec.fleet.launcher).checked_capacity(spec, self._site)

    def _fetch_weights(self, weights: str, who: Principal, folder: JobFolder) -> None:
        if weights.startswith("hf:") and not self._settings.limits.hub_weights:
            raise InputError("model.weights: this coordinator downloads no weights; put the file in a data root")
        if not weights.startswith("job:"):
            return
        job_id, _, name = weights.removeprefix("job:").partition("/")
        if (source := self._store.get(job_id)) is None or not self._access.sees_job(who, source.job):
            raise InputError(f"model.weights: there is no job {job_id}")
        while info := self._home.job(job_id).run.find_checkpoint(name):
            try:
                folder.path.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(info.path, folder.weights)
                except OSError:  # a file system without hard links
                    shutil.copyfile(info.path, folder.weights)
                return
            except FileNotFoundError:  # pruned just now; `latest` and `best` have moved on
                continue
            except OSError as error:
                raise CannotStoreError(error.strerror) from error
        raise InputError(f"model.weights: job {job_id} has no checkpoint `{name}`")


def _stored(spec: JobSpec) -> dict[str, Any]:
    return spec.model_dump(mode="json", exclude_none=True)
