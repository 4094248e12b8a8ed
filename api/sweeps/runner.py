"""Takes one running sweep forward: follows its trials, stops the weak ones, and queues new ones."""

import statistics
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from starlette.concurrency import run_in_threadpool

from fusefleet.api.admission.intake import Intake
from fusefleet.api.problems import Problem
from fusefleet.api.scheduling.scheduler import Scheduler
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.api.sweeps.record import ENDED, PENDING, PRUNED, SweepRecord, SweepSetting, SweepTrial
from fusefleet.api.sweeps.search import SHARES, Search
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import ACTIVE, STATE_AFTER, JobError, State, Stop
from fusefleet.configs.sections.safety import CheckpointSpec
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.sweep import trial_spec

WORST = -1e300  # the score of an evaluation that is not finite


class Runner:
    """Only the event loop's thread changes the record, and requests may do so at any `await`."""

    def __init__(
        self,
        sweep: SweepRecord,
        search: Search,
        services: tuple[Home, Store, Scheduler, Intake],
        size: Callable[[JobSpec], JobSpec],
        save: Callable[[], Awaitable[None]],
    ) -> None:
        self._sweep, self._search, self._size, self._save = sweep, search, size, save
        self._home, self._store, self._scheduler, self._intake = services
        self._checked: dict[str, Any] = {}  # what checks have found, for trials that differ only in their recipes
        self._is_changed = False

    async def advance(self) -> None:
        sweep = self._sweep
        for setting in (setting for setting in sweep.settings if not setting.is_done):
            for trial in setting.trials:
                await self._follow(setting, trial)
            await self._judge(setting)
        if sweep.stopping:
            await self._stop_trials(sweep.trials_to_stop, sweep.stopping)
        else:
            await self._start_trials()
        await self._delete_losers_checkpoints()
        self._end_if_over()
        if self._is_changed:
            await self._save()
            self._is_changed = False

    async def _follow(self, setting: SweepSetting, trial: SweepTrial) -> None:
        if trial.state in ENDED or (record := self._store.get(trial.job)) is None:
            return
        job = record.job
        if record.seq != trial.seq:
            events = await run_in_threadpool(self._home.job(job.id).run.read_events, min(trial.seq, record.seq))
            policy = CheckpointSpec(best_by=self._sweep.metric)
            for event in (event for event in events if event["type"] == "eval"):
                score = policy.score(event)
                trial.by_share.setdefault(
                    round(SHARES * event["step"] / job.total_steps), WORST if score is None else score
                )
                trial.score = max((one for one in (trial.score, score) if one is not None), default=None)
            trial.seq = record.seq
        if trial.state == PENDING and job.state in (State.PAUSED, State.CANCELLED) and not setting.is_pruned:
            return  # it is to be resumed
        was_stopped_by_us = setting.is_pruned and job.state in (State.CANCELLED, State.PAUSED)
        state = PRUNED if was_stopped_by_us else job.state.value
        self._is_changed |= state in ENDED
        trial.state, trial.has_job, trial.steps = state, True, job.step
        trial.error = job.error.message if job.error else None

    async def _judge(self, setting: SweepSetting) -> None:
        states = {trial.state for trial in setting.trials}
        # If one fold fails the setting has no mean, so its other folds are stopped, unless it is the only setting.
        is_hopeless = State.FAILED in states and self._sweep.search.total_settings > 1
        if not setting.is_pruned and self._search.should_prune(setting) and not states <= set(ENDED):
            setting.is_pruned = True
            await self._save()  # before cancelling, or after a crash the user would seem to have cancelled
        if setting.is_pruned or is_hopeless:
            await self._stop_trials(
                [trial for trial in setting.trials if trial.state in (*ACTIVE, State.PAUSED)], "cancel"
            )
            for trial in (trial for trial in setting.trials if trial.state == PENDING):
                trial.state = PRUNED
        is_interrupted = self._sweep.stopping and State.CANCELLED in states and not is_hopeless
        if all(trial.state in ENDED for trial in setting.trials) and not is_interrupted:
            self._search.tell(setting)
            setting.is_done = self._is_changed = True

    async def _stop_trials(self, trials: list[SweepTrial], how: Stop) -> None:
        for trial in trials:
            with suppress(Problem):  # it has just ended
                await run_in_threadpool(self._scheduler.stop, trial.job, how)

    async def _start_trials(self) -> None:
        sweep = self._sweep
        while len(sweep.active_trials) < sweep.parallel and not sweep.stopping:
            if waiting := next(((setting, trial) for setting, trial in sweep.trials if trial.state == PENDING), None):
                if not await self._start(*waiting):
                    return  # so that the sampler hears of the failure before it proposes another
            elif len(sweep.settings) < sweep.search.total_settings:
                sweep.settings.append(await run_in_threadpool(self._search.propose))
                self._is_changed = True
            else:
                return

    async def _start(self, setting: SweepSetting, trial: SweepTrial) -> bool:
        await self._save()  # so that the job's id is stored before the job exists
        try:
            if (record := self._store.get(trial.job)) is None:
                await self._submit(setting, trial)
            elif record.job.state in (State.PAUSED, State.CANCELLED):
                await run_in_threadpool(self._scheduler.resume, record, record)
            trial.state, trial.has_job = State.QUEUED, True
        except InputError as error:
            trial.state, trial.error = State.FAILED, str(error)
        except Problem as problem:
            if problem.code not in ("crashed", "timed_out"):  # other problems are temporary, so the trial is retried
                raise
            trial.state, trial.error = State.FAILED, problem.detail
        self._is_changed = True
        return trial.state == State.QUEUED

    async def _submit(self, setting: SweepSetting, trial: SweepTrial) -> None:
        sweep = self._sweep
        number = [other for _, other in sweep.trials].index(trial)
        spec = self._size(trial_spec(sweep.base, sweep.search, sweep.values_of(setting, trial)))
        spec = spec.model_copy(update={"name": f"{sweep.name[:190]} #{number}"})
        candidate = self._intake.candidate(spec, sweep.owner, trial.job, sweep.uploads, self._checked)
        async with candidate as (record, facts):
            if not facts.val_samples:
                raise InputError("data: it has no samples to validate on, so it cannot be scored")
            await run_in_threadpool(self._scheduler.submit, self._as_trial(record), None)

    def _as_trial(self, record: Record) -> Record:
        job = record.job
        every = {"eval_every": max(job.total_steps // SHARES, 1)} if self._sweep.search.stops_early else {}
        return record.with_job(sweep=self._sweep.id, spec=job.spec | {"train": job.spec["train"] | every})

    async def _delete_losers_checkpoints(self) -> None:
        best = self._sweep.best
        for setting in self._sweep.settings if best else ():
            if setting.is_done and setting.has_checkpoints and setting is not best:
                for trial in setting.trials:
                    await run_in_threadpool(self._scheduler.delete_checkpoints, trial.job)
                setting.has_checkpoints, self._is_changed = False, True

    def _end_if_over(self) -> None:
        sweep = self._sweep
        if len(sweep.settings) == sweep.search.total_settings and all(setting.is_done for setting in sweep.settings):
            sweep.state = State.SUCCEEDED if sweep.best else State.FAILED
            if not sweep.best:
                errors = [trial.error for _, trial in sweep.trials if trial.error]
                why = statistics.mode(errors) if errors else "they were cancelled, or had no finite score"
                sweep.error = JobError(code="no_result", message=f"no setting has a score: {why}")
        elif sweep.stopping and not sweep.trials_to_stop:
            sweep.state = STATE_AFTER[sweep.stopping]
        else:
            return
        sweep.stopping, sweep.finished_at, self._is_changed = None, datetime.now(UTC), True
