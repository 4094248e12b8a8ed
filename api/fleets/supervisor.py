"""Looks after one launch of one job: starts or adopts its fleet, follows it, and sees that it ends."""

import errno
import itertools
import logging
import time
from contextlib import suppress
from dataclasses import replace

from fusefleet.api.admission.roots import confine, for_workers
from fusefleet.api.fleets import fleet
from fusefleet.api.fleets.autopsy import Cause, count_oom_kills, examine
from fusefleet.api.fleets.fleet import Fleet
from fusefleet.api.fleets.observer import with_events, with_statuses
from fusefleet.api.fleets.verdict import end_events, judge
from fusefleet.api.launchers.cluster import LostHosts
from fusefleet.api.launchers.config import SRUN, Mpirun, Slurm
from fusefleet.api.launchers.roll_call import RollCall
from fusefleet.api.launchers.slurm import SlurmFleet
from fusefleet.api.models import STATE_AFTER, JobError, State
from fusefleet.api.scheduling.capacity import with_size
from fusefleet.api.settings import Settings
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.room import disk_full, has_room, lack_of_room, over_quota
from fusefleet.api.storage.store import CannotStoreError, Store
from fusefleet.api.storage.versions import held_spec
from fusefleet.checkpoints.atomic import remove_partial_files
from fusefleet.checkpoints.run_folder import Failure, RankStatus
from fusefleet.checkpoints.stalls import StallWatch
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.fleet import FleetSpec
from fusefleet.configs.sections.safety import GuardSpec
from fusefleet.configs.spec import dump_spec

LONGEST_DELAY_S = 60
OOM_COUNT_S = 5  # the kernel's count is remembered from at least this long before a fleet's end

log = logging.getLogger(__name__)


class Supervisor:
    """All that a successor needs is in the record and the job's folder, so one can take over at any point."""

    def __init__(self, record: Record, settings: Settings, home: Home, store: Store, lost: LostHosts) -> None:
        self._settings, self._home, self._store, self._lost = settings, home, store, lost
        self._folder, self._run = home.job(record.job.id), home.job(record.job.id).run
        self._log = self._folder.launcher_log(record.launch)
        self._fleet = self._find(record)
        self._roll_call: RollCall | None = None
        self._not_before = time.monotonic() + _delay(record)
        # Not through `validate_spec`: a fleet must be followed even if this release would refuse its spec.
        stall_s = record.job.spec["guard"].get("stall_seconds", GuardSpec().stall_seconds)
        self._max_restarts = record.job.spec["fleet"].get("max_restarts", FleetSpec().max_restarts)
        self._stalls = StallWatch(stall_s, record.ranks)
        self._silences = StallWatch(settings.limits.stop_seconds, record.ranks)
        self._stall: Failure | None = None
        self._was_killed = False
        self._ended_at: float | None = None  # when a rank was first seen to declare the run over
        self._oom_count = (time.monotonic(), record.oom_kills)

    def tend(self, record: Record) -> Record:
        """The record as it is now. Once it has stopped or its `launch` has moved on, this supervisor is done."""
        if self._fleet is None:
            return self._launch_when_possible(record)
        running = self._fleet.is_running()  # asked first, so that an ended fleet's last words are read below
        statuses = self._run.read_statuses()
        record = with_statuses(with_events(record, self._run), statuses)
        if record.last_word:
            self._fleet.hurry()
        is_pending = running and self._fleet.is_waiting() and not statuses
        record = (
            record.with_job(waiting_for="slurm", progress=None) if is_pending else record.with_job(waiting_for=None)
        )
        if running and not self._must_be_killed(record, statuses):
            if record.job.stopping and self._run.stop_request() != record.job.stopping:
                with suppress(OSError):  # a full disk; the deadline still holds
                    self._run.request_stop(record.job.stopping)
            return self._with_oom_count(record)
        self._was_killed |= running
        return self._conclude(with_events(record, self._run), self._fleet) if self._fleet.kill() else record

    def kill(self) -> bool:
        """True once no process is left."""
        self._was_killed = True
        return self._fleet is None or self._fleet.kill()

    def _find(self, record: Record) -> Fleet | SlurmFleet | None:
        if record.in_slurm:
            launcher = self._settings.all_launchers().get(record.launcher)
            return (
                self._in_slurm(record, launcher if isinstance(launcher, Slurm) else Slurm())
                if self._log.exists()
                else None
            )
        found = fleet.find(self._folder)
        return found if self._log.exists() or found.is_running() else None

    def _in_slurm(self, record: Record, launcher: Slurm) -> SlurmFleet:
        return SlurmFleet(record, launcher, fleet.child_environment(self._settings) | launcher.environment)

    def _hosts_answer(self, record: Record) -> bool | None:
        """None while they are being asked."""
        launcher = self._settings.launcher(record.launcher)
        if not isinstance(launcher, Mpirun) or launcher.ssh == SRUN:
            return True
        environment = fleet.child_environment(self._settings) | launcher.environment
        self._roll_call = self._roll_call or RollCall(launcher, record.hosts, environment)
        if (silent := self._roll_call.silent()) is None:
            return None
        self._lost.add(silent)
        return not silent

    def _launch_when_possible(self, record: Record) -> Record:
        if record.job.stopping:
            if self._roll_call:
                self._roll_call.abandon()
            return record.stopped(STATE_AFTER[record.job.stopping])
        if time.monotonic() < self._not_before:
            return record
        lack = None
        try:
            if not (answer := self._hosts_answer(record)):
                return record if answer is None else record.with_job(state=State.QUEUED)  # to be placed anew
            if has_room(self._home, record):
                return self._launch(record)
        except InputError as error:
            return record.stopped(State.FAILED, JobError(code="invalid_input", message=str(error)))
        except CannotStoreError:
            lack = lack_of_room(self._home)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                return record.stopped(State.FAILED, JobError(code="launch_failed", message=f"cannot launch: {error}"))
            lack = over_quota(self._home) if error.errno == errno.EDQUOT else None
        lack = lack or disk_full(self._home)
        if self._settings.private or lack.repeats:
            return record.stopped(State.FAILED, JobError(code=lack.code, message=lack.message))
        return record.with_job(waiting_for="disk")

    def _launch(self, record: Record) -> Record:
        # The links in the data roots may have changed since the job was checked.
        spec = held_spec(record.job, self._home)
        launcher, latest = self._settings.launcher(record.launcher), self._run.find_checkpoint("latest")
        spec = confine(spec, self._settings.data_roots, needs_weights=latest is None)
        spec = with_size(for_workers(spec, self._folder), record.ranks, record.threads)
        if record.seq and not self._run.read_events(record.seq - 1, 1):  # a power cut took events that we had read
            record = record.replace(seq=0, blowups=())
        record = with_events(record, self._run).replace(last_word=None, first_step=latest.step if latest else 0)
        record = record.replace(timed_until=None)  # a fleet that was killed left no last word
        record = record.replace(oom_kills=count_oom_kills() if record.cpus else None)  # it says nothing of other hosts
        record = with_statuses(record.with_job(state=State.STARTING, waiting_for=None), [])
        # Stored first: after a crash, a job without its fleet is noticed, and a fleet without its job would not be.
        self._store.save(record)
        self._folder.path.mkdir(parents=True, exist_ok=True)
        self._run.clear_for_launch()
        self._folder.spec.write_text(dump_spec(spec), encoding="utf-8")
        if isinstance(launcher, Slurm):
            self._fleet = self._in_slurm(record, launcher).submit(self._folder, record, spec.fleet)
        else:
            self._fleet = fleet.launch(self._folder, record, launcher, self._settings)
        self._oom_count = (time.monotonic(), record.oom_kills)
        size = f"{record.ranks} rank(s) of {record.threads} thread(s)"
        log.info(
            "job %s is starting: %s on %s",
            record.job.id,
            size,
            "Slurm" if record.in_slurm else list(record.hosts or record.cpus),
        )
        return record

    def _must_be_killed(self, record: Record, statuses: list[RankStatus]) -> bool:
        job, grace_s = record.job, self._settings.limits.stop_seconds
        if job.stopping and job.state is State.STARTING:
            return True  # it has nothing to save
        if job.stopping == "cancel" and time.time() - (record.stop_asked_at or 0) > grace_s:
            return True
        if record.last_word or self._run.read_failure():
            self._ended_at = self._ended_at or time.monotonic()
            return time.monotonic() - self._ended_at > grace_s
        if self._fleet and self._fleet.is_waiting():
            return False
        self._stall = self._stall or self._stalls.look(statuses)
        if job.stopping:  # a slow step is worth waiting for, but not a rank that gives no sign of life
            self._stall = self._stall or self._silences.look([replace(each, work=each.beat) for each in statuses])
        return self._stall is not None

    def _with_oom_count(self, record: Record) -> Record:
        """So that another's death from days ago is not taken for this fleet's."""
        counted_at, count = self._oom_count
        if time.monotonic() - counted_at < OOM_COUNT_S or not record.cpus:
            return record
        self._oom_count = (time.monotonic(), count_oom_kills())
        return record.replace(oom_kills=count)

    def _conclude(self, record: Record, ended: Fleet | SlurmFleet) -> Record:
        cause = examine(self._log, ended.exit_status(), record.oom_kills)
        told, word = ended.cause(), record.last_word
        failure = self._stall or self._run.read_failure()
        if cause.code in ("fleet_lost", "invalid_input") and not (word or failure):
            cause = lack_of_room(self._home) or cause  # which is why it left no word
        if record.in_slurm and not told and word and word.message == "terminated":
            told = Cause("time_limit", "the fleet saved a checkpoint and stopped, as Slurm had warned it to")
        if told and told.code == "time_limit":  # no fault, so long as the next fleet starts further on
            latest = self._run.find_checkpoint("latest")
            told = replace(told, excused=latest is not None and latest.step > record.first_step)
        judged = judge(record, failure, cause, self._max_restarts, told, died=not self._was_killed)
        with suppress(OSError):  # half a checkpoint may hold the room that the next launch waits for
            remove_partial_files(self._run.path / "checkpoints")
        end_events(self._run, record, judged)
        return judged


def _delay(record: Record) -> float:
    """None after a first crash. It doubles while the job gets no further, to let a passing trouble pass."""
    recent = list(itertools.takewhile(lambda crash: crash.restarted, reversed(record.job.crashes)))
    in_vain = sum(crash.step == recent[0].step for crash in recent[1:])
    is_restart = record.job.restarts > record.restarts_forgiven
    return min(2 ** (in_vain - 1), LONGEST_DELAY_S) if in_vain and is_restart else 0
