"""Looks after one launch of one job, on any launcher: starts or adopts its fleet, follows it, and sees that it ends."""

import errno
import itertools
import logging
import sys
import time
from contextlib import suppress
from dataclasses import replace

from fusefleet.api.admission.roots import confine, for_workers
from fusefleet.api.fleets.exit_causes import count_oom_kills
from fusefleet.api.fleets.next_state import decide_state, end_events
from fusefleet.api.fleets.observer import with_events, with_statuses
from fusefleet.api.launchers.base import Site
from fusefleet.api.scheduling.capacity import with_size
from fusefleet.api.settings import Settings
from fusefleet.api.storage.disk_space import disk_full, disk_space_error, has_disk_space, over_quota
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import CannotStoreError, Store
from fusefleet.api.storage.versions import held_spec
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import STATE_AFTER, JobError, State
from fusefleet.configs.sections.fleet import FleetSpec
from fusefleet.configs.sections.safety import GuardSpec
from fusefleet.configs.spec import dump_spec
from fusefleet.run_folder.folder import Failure, RankStatus
from fusefleet.run_folder.stalls import StallWatch
from fusefleet.system.atomic import remove_partial_files

LONGEST_DELAY_S = 60
OOM_COUNT_S = 5  # the kernel's count is remembered from at least this long before a fleet's end

log = logging.getLogger(__name__)


class Supervisor:
    """All its state is in the record and the job's folder, so a new supervisor can take over at any point."""

    def __init__(self, record: Record, settings: Settings, site: Site, store: Store) -> None:
        self._settings, self._home, self._store = settings, site.home, store
        self._roots_of = site.roots_of
        self._folder, self._run = site.home.job(record.job.id), site.home.job(record.job.id).run
        launcher = settings.launcher_of_kind(record.launcher, record.launcher_kind)
        self._fleet, self._is_ours = launcher.fleet(record, site), launcher.starts_fleets
        self._is_started = self._fleet.is_started()
        self._not_before = time.monotonic() + _restart_delay(record)
        # Not through `validate_spec`: a fleet must be followed even if this release would refuse its spec.
        stall_s = record.job.spec["guard"].get("stall_seconds", GuardSpec().stall_seconds)
        self._max_restarts = record.job.spec["fleet"].get("max_restarts", FleetSpec().max_restarts)
        self._stalls = StallWatch(stall_s, record.ranks)
        self._silences = StallWatch(settings.limits.stop_seconds, record.ranks)
        self._stall: Failure | None = None
        self._was_killed = False
        self._ended_at: float | None = None  # when a rank was first seen to declare the run over
        self._oom_count = (time.monotonic(), record.oom_kills)

    def advance(self, record: Record) -> Record:
        """The record as it is now. Once it has stopped or its `launch` has moved on, this supervisor is done."""
        if not self._is_started:
            return self._launch_when_possible(record)
        running = self._fleet.is_running()  # asked first, so that an ended fleet's last events are read below
        statuses = self._run.read_statuses()
        record = with_statuses(with_events(record, self._run), statuses)
        if record.last_word or self._run.read_failure():
            self._ended_at = self._ended_at or time.monotonic()
        if self._ended_at or record.job.stopping:
            self._fleet.expect_end()
        awaited = self._fleet.waiting_for() if running and not statuses else None
        record = record.with_job(waiting_for=awaited, progress=None if awaited else record.job.progress)
        if running and not self._must_be_killed(record, statuses):
            if record.job.stopping and self._run.stop_request() != record.job.stopping:
                with suppress(OSError):  # a full disk; the deadline still holds
                    self._run.request_stop(record.job.stopping)
            return self._with_oom_count(record)
        self._was_killed |= running
        return self._conclude(with_events(record, self._run)) if self._fleet.kill() else record

    def kill(self) -> bool:
        """True once no process is left."""
        self._was_killed = True
        return self._fleet.kill()

    def _launch_when_possible(self, record: Record) -> Record:
        if record.job.stopping:
            return record.stopped(STATE_AFTER[record.job.stopping]) if self._fleet.kill() else record
        if time.monotonic() < self._not_before:
            return record
        lack = None
        try:
            is_same_kind = self._settings.launcher(record.launcher).kind == record.launcher_kind
            if not (is_ready := is_same_kind and self._fleet.is_ready(record)):
                return record if is_ready is None else record.with_job(state=State.QUEUED)  # to be placed anew
            if has_disk_space(self._home, record):
                return self._launch(record)
        except InputError as error:
            return record.stopped(State.FAILED, JobError(code="invalid_input", message=str(error)))
        except CannotStoreError:
            lack = disk_space_error(self._home)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                return record.stopped(State.FAILED, JobError(code="launch_failed", message=f"cannot launch: {error}"))
            lack = over_quota(self._home) if error.errno == errno.EDQUOT else None
        lack = lack or disk_full(self._home)
        if self._settings.private or lack.repeats:
            return record.stopped(State.FAILED, JobError(code=lack.code, message=lack.message))
        return record.with_job(waiting_for="disk")

    def _launch(self, record: Record) -> Record:
        latest = self._run.find_checkpoint("latest")
        # The links in the data roots may have changed since the job was checked.
        spec = confine(held_spec(record.job, self._home), self._roots_of(record), needs_weights=latest is None)
        spec = with_size(for_workers(spec, self._folder), record.ranks, record.threads)
        if record.seq and not self._run.read_events(record.seq - 1, 1):  # a power cut took events that we had read
            record = record.replace(seq=0, blowups=())
        record = with_events(record, self._run).replace(last_word=None, first_step=latest.step if latest else 0)
        record = record.replace(timed_until=None)  # a fleet that was killed wrote no final event
        record = record.replace(oom_kills=count_oom_kills() if record.cpus else None)  # it says nothing of other hosts
        record = with_statuses(record.with_job(state=State.STARTING, waiting_for=None), [])
        # Stored first: after a crash, a job without its fleet is noticed, and a fleet without its job would not be.
        self._store.save(record)
        self._folder.path.mkdir(parents=True, exist_ok=True)
        self._run.clear_for_launch()
        self._folder.spec.write_text(dump_spec(spec), encoding="utf-8")
        self._fleet.start(record, spec)
        self._is_started, self._oom_count = True, (time.monotonic(), record.oom_kills)
        where = list(record.hosts or record.cpus) or record.launcher
        log.info(
            "job %s is starting: %d rank(s) of %d thread(s) on %s", record.job.id, record.ranks, record.threads, where
        )
        return record

    def _must_be_killed(self, record: Record, statuses: list[RankStatus]) -> bool:
        job, grace_s = record.job, self._settings.limits.stop_seconds
        if job.stopping and job.state is State.STARTING and self._is_ours:
            return True  # it has nothing to save
        if job.stopping == "cancel" and time.time() - (record.stop_asked_at or 0) > grace_s:
            return True
        if self._ended_at:
            return time.monotonic() - self._ended_at > grace_s
        if self._fleet.waiting_for():
            return False
        self._stall = self._stall or self._stalls.look(statuses)
        if job.stopping:  # a slow step is worth waiting for, but not a rank that gives no sign of life
            self._stall = self._stall or self._silences.look([replace(each, work=each.beat) for each in statuses])
        return self._stall is not None

    def _with_oom_count(self, record: Record) -> Record:
        """Keeps the count recent, so that an unrelated kill from days ago is not blamed for this fleet's end."""
        counted_at, count = self._oom_count
        if time.monotonic() - counted_at < OOM_COUNT_S or not record.cpus:
            return record
        self._oom_count = (time.monotonic(), count_oom_kills())
        return record.replace(oom_kills=count)

    def _conclude(self, record: Record) -> Record:
        failure = self._stall or self._run.read_failure()
        cause, reported = self._fleet.exit_cause(record), self._fleet.reported_cause(record, failure)
        if cause.code in ("fleet_lost", "invalid_input") and not (record.last_word or failure):
            cause = disk_space_error(self._home) or cause  # a full disk is why no rank could write its reason
        if reported and reported.code == "time_limit":  # not counted as a crash if the job has made progress
            latest = self._run.find_checkpoint("latest")
            reported = replace(reported, excused=latest is not None and latest.step > record.first_step)
        restarts = self._max_restarts if self._is_ours else sys.maxsize  # a user's own fleets cost us nothing
        decided = decide_state(record, failure, cause, restarts, reported, died=self._is_ours and not self._was_killed)
        with suppress(OSError):  # half a checkpoint may hold the disk space that the next launch waits for
            remove_partial_files(self._run.path / "checkpoints")
        end_events(self._run, record, decided)
        must_be_claimed = decided.job.state is State.STARTING and not self._is_ours
        return decided.with_job(state=State.QUEUED) if must_be_claimed else decided


def _restart_delay(record: Record) -> float:
    """Zero after a first crash. It doubles while the job gets no further, so that a brief outage can pass."""
    recent = list(itertools.takewhile(lambda crash: crash.restarted, reversed(record.job.crashes)))
    in_vain = sum(crash.step == recent[0].step for crash in recent[1:])
    is_restart = record.job.restarts > record.restarts_forgiven
    return min(2 ** (in_vain - 1), LONGEST_DELAY_S) if in_vain and is_restart else 0
