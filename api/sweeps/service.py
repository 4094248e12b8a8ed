"""All the sweeps: checks and stores them, and keeps a task at work on each that is running."""

import asyncio
import functools
import hashlib
import json
import logging
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from starlette.concurrency import run_in_threadpool

from fusefleet.api.admission.intake import Intake
from fusefleet.api.launchers.base import Site
from fusefleet.api.problems import Problem, no_such
from fusefleet.api.scheduling.capacity import with_size
from fusefleet.api.scheduling.scheduler import Scheduler
from fusefleet.api.settings import Settings
from fusefleet.api.storage.store import Store
from fusefleet.api.sweeps.record import PENDING, SweepRecord
from fusefleet.api.users.quotas import QUEUE_RETRY_S, Quotas
from fusefleet.api.users.throttle import too_many
from fusefleet.configs.document import PATHS
from fusefleet.configs.errors import InputError
from fusefleet.configs.overrides import put, value_at
from fusefleet.configs.replies import STATE_AFTER, State, Stop
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.sweep import SweepSpec, split_sweep, valid_trials

TICK_S, RETRY_S = 0.05, 5.0
MAX_RUNNING = 100  # of one user
CORES_A_TRIAL = 4  # by default; small jobs side by side use a large host best
_CHECKED_TRIALS = 3  # how many trials may fail their check before the sweep is refused

log = logging.getLogger(__name__)


class Sweeps:
    def __init__(
        self,
        settings: Settings,
        site: Site,
        store: Store,
        scheduler: Scheduler,
        intake: Intake,
        quotas: Quotas,
        on_end: Callable[[SweepRecord], None],
    ) -> None:
        self._settings, self._site, self._store, self._quotas, self._on_end = settings, site, store, quotas, on_end
        self._scheduler, self._intake = scheduler, intake
        self._running: dict[str, SweepRecord] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._changing, self._saving = asyncio.Lock(), asyncio.Lock()

    def start(self) -> None:
        """Continues the sweeps that an earlier coordinator was running. Call it in the event loop."""
        for (text,) in self._store.query("SELECT record FROM sweeps WHERE state = 'running'"):
            self._run(SweepRecord.model_validate_json(text))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def find(self, sweep_id: str) -> SweepRecord | None:
        if sweep := self._running.get(sweep_id):
            return sweep
        rows = self._store.query("SELECT record FROM sweeps WHERE id = ?", sweep_id)
        return SweepRecord.model_validate_json(rows[0][0]) if rows else None

    def get(self, sweep_id: str) -> SweepRecord:
        if (sweep := self.find(sweep_id)) is None:
            raise no_such("sweep", sweep_id)
        return sweep

    def page(self, viewer: str | None, cursor: int | None, limit: int) -> tuple[list[SweepRecord], int | None]:
        shared = "SELECT subject FROM shares WHERE kind = 'sweep' AND user IN (?1, '*')"
        sql = f"SELECT seq, id FROM sweeps WHERE (?1 IS NULL OR owner = ?1 OR id IN ({shared})) AND seq < ?2"
        before = 2**63 - 1 if cursor is None else cursor
        rows = self._store.query(f"{sql} ORDER BY seq DESC LIMIT ?3", viewer, before, limit + 1)
        sweeps = filter(None, (self.find(sweep_id) for _, sweep_id in rows[:limit]))
        return list(sweeps), rows[limit - 1][0] if len(rows) > limit else None

    async def checked(self, owner: str, document: Any, key: str | None) -> SweepRecord:
        """A sweep that can run, or the one that was submitted with this idempotency key."""
        sweep_id = hashlib.sha256(f"{owner} {key}".encode()).hexdigest()[:12] if key else secrets.token_hex(6)
        digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
        if earlier := self._submitted_before(sweep_id, digest):
            return earlier
        base, search = split_sweep(document)
        specs = await run_in_threadpool(valid_trials, base, search)
        await self._require_room(owner)
        parallel = min(search.parallel or max(self._cores(owner) // CORES_A_TRIAL, 1), search.total_trials)
        spec, uploads = await self._first_that_runs([self._sized(owner, parallel, one) for one in specs], owner, search)
        for path in (path for path in PATHS if value_at(base, path) and not _is_searched(path, search)):
            put(base, path, value_at(spec, path))
        return SweepRecord(
            id=sweep_id,
            name=spec["name"],
            owner=owner,
            digest=digest,
            base=base,
            search=search,
            uploads=uploads,
            metric=spec["checkpoint"]["best_by"],
            parallel=parallel,
            created_at=datetime.now(UTC),
        )

    async def add(self, sweep: SweepRecord) -> SweepRecord:
        async with self._changing:
            if earlier := self._submitted_before(sweep.id, sweep.digest):
                return earlier
            await self._require_room(sweep.owner)  # again, since others may have come during the check
            row = sweep.id, sweep.owner, sweep.state.value, sweep.model_dump_json()
            sql = "INSERT INTO sweeps (id, owner, state, record) VALUES (?, ?, ?, ?)"
            await run_in_threadpool(self._store.write, (sql, *row))
            self._run(sweep)
        return sweep

    async def stop(self, sweep_id: str, how: Stop) -> SweepRecord:
        async with self._changing:
            sweep = self.get(sweep_id)
            if sweep.state is STATE_AFTER[how] or sweep.stopping == how:
                return sweep
            if sweep.state not in (State.RUNNING, State.PAUSED) or sweep.stopping == "cancel":
                raise _wrong_state(sweep, how)
            sweep.state, sweep.stopping = State.RUNNING, how
            self._run(sweep)  # first, since stopping must work on a full disk
            await self._save(sweep)
        return sweep

    async def resume(self, sweep_id: str) -> SweepRecord:
        async with self._changing:
            sweep = self.get(sweep_id)
            if sweep.state in (State.SUCCEEDED, State.FAILED) or sweep.stopping:
                raise _wrong_state(sweep, "resume")
            if sweep.state is not State.RUNNING:
                await self._require_room(sweep.owner)
            for setting, trial in sweep.trials:
                record = self._store.get(trial.job)
                is_interrupted = (record.job.state if record else trial.state) in (State.PAUSED, State.CANCELLED)
                if is_interrupted and not (setting.is_done or setting.is_pruned):
                    trial.state = PENDING
            sweep.state, sweep.finished_at = State.RUNNING, None
            await self._save(sweep)
            self._run(sweep)
        return sweep

    async def delete(self, sweep_id: str) -> None:
        async with self._changing:
            if (sweep := self.get(sweep_id)).state is State.RUNNING:
                raise _wrong_state(sweep, "delete", "; cancel it first")
            jobs = [record.job for _, trial in sweep.trials if (record := self._store.get(trial.job))]
            if busy := [job.id for job in jobs if job.state in (State.STARTING, State.RUNNING)]:
                raise Problem(409, "wrong_state", f"job {busy[0]} of sweep {sweep_id} is running; cancel it first")
            for job in jobs:
                await run_in_threadpool(self._scheduler.delete, job.id)
            shares = "DELETE FROM shares WHERE kind = 'sweep' AND subject = ?", sweep_id
            await run_in_threadpool(self._store.write, ("DELETE FROM sweeps WHERE id = ?", sweep_id), shares)

    async def _require_room(self, owner: str) -> None:
        if sum(sweep.owner == owner for sweep in self._running.values()) >= MAX_RUNNING:
            raise too_many(f"{owner} has {MAX_RUNNING} running sweeps, which is the limit", QUEUE_RETRY_S)
        await run_in_threadpool(self._quotas.require_room_for_job, owner)

    def _submitted_before(self, sweep_id: str, digest: str) -> SweepRecord | None:
        if (earlier := self.find(sweep_id)) and earlier.digest != digest:
            detail = f"this Idempotency-Key was used for sweep {sweep_id}, whose spec differs; use a new key"
            raise Problem(422, "key_reused", detail)
        return earlier

    async def _first_that_runs(
        self, specs: list[JobSpec], owner: str, search: SweepSpec
    ) -> tuple[dict[str, Any], dict[str, str | None]]:
        """A trial's spec as it would be stored, and the uploads that it would hold."""
        errors = []
        for spec in list({spec.model_dump_json(): spec for spec in specs}.values())[:_CHECKED_TRIALS]:
            try:
                async with self._intake.candidate(spec, owner) as (record, facts):
                    if not facts.val_samples:
                        raise InputError("data: a sweep needs samples to validate on; set `data.val_fraction`")
                    return record.job.spec, record.job.uploads
            except InputError as error:
                errors.append(error)
                if not any(key.startswith(("data", "model", "train.batch_size", "fleet")) for key in search.parameters):
                    break  # no other trial would fare better
        raise errors[0]

    def _cores(self, owner: str) -> int:
        return self._quotas.site_for(owner, self._site).here.topology.usable_cores

    def _sized(self, owner: str, parallel: int, spec: JobSpec) -> JobSpec:
        """Trials on this host divide its cores among themselves, unless the spec says how many each takes."""
        fleet = spec.fleet
        if parallel == 1 or fleet.threads != "auto" or not self._settings.launcher(fleet.launcher).runs_here:
            return spec
        ranks = 1 if fleet.ranks == "auto" else fleet.ranks
        return with_size(spec, ranks, max(self._cores(owner) // parallel // ranks, 1))

    def _run(self, sweep: SweepRecord) -> None:
        if sweep.id not in self._running:
            self._running[sweep.id] = sweep
            self._tasks.add(task := asyncio.create_task(self._keep_running(sweep)))
            task.add_done_callback(self._tasks.discard)

    async def _keep_running(self, sweep: SweepRecord) -> None:
        runner, is_saved = None, False
        while sweep.state is State.RUNNING or not is_saved:
            try:
                is_saved, runner = False, runner or await run_in_threadpool(self._runner, sweep)
                await (runner.advance() if sweep.state is State.RUNNING else self._save(sweep))
                is_saved = True
            except Exception:
                log.exception("cannot go on with sweep %s; trying again", sweep.id)
            if sweep.state is State.RUNNING or not is_saved:
                await asyncio.sleep(TICK_S if is_saved else RETRY_S)
        del self._running[sweep.id]
        log.info("sweep %s: %s", sweep.id, sweep.state)
        self._on_end(sweep)

    def _runner(self, sweep: SweepRecord) -> Any:
        from fusefleet.api.sweeps.runner import Runner  # Optuna is slow to import
        from fusefleet.api.sweeps.search import Search

        services = self._site.home, self._store, self._scheduler, self._intake
        size = functools.partial(self._sized, sweep.owner, sweep.parallel)
        return Runner(sweep, Search(sweep), services, size, functools.partial(self._save, sweep))

    async def _save(self, sweep: SweepRecord) -> None:
        async with self._saving:  # so that an older state cannot overtake a newer
            row = sweep.state.value, sweep.model_dump_json(), sweep.id
            await run_in_threadpool(self._store.write, ("UPDATE sweeps SET state = ?, record = ? WHERE id = ?", *row))


def _is_searched(path: str, search: SweepSpec) -> bool:
    return any(f"{path}.".startswith(f"{key}.") for key in search.parameters)


def _wrong_state(sweep: SweepRecord, verb: str, advice: str = "") -> Problem:
    state = "still stopping" if sweep.stopping else sweep.state
    has = "has" if sweep.state in (State.SUCCEEDED, State.FAILED) else "is"
    return Problem(409, "wrong_state", f"cannot {verb} sweep {sweep.id}, which {has} {state}{advice}")
