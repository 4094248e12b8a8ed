"""The queues, and the loop that keeps each launched job's supervisor at work."""

import logging
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fusefleet.api.fleets.supervisor import Supervisor
from fusefleet.api.launchers.base import Site
from fusefleet.api.models import Host
from fusefleet.api.problems import Problem, no_such
from fusefleet.api.scheduling.placer import Placer
from fusefleet.api.settings import Settings
from fusefleet.api.storage.idempotency import Idempotency
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.api.users.quotas import Quotas
from fusefleet.configs.replies import STATE_AFTER, Job, Resource, State, Stop

TICK_S = 0.2
QUICK_TICK_S = 0.02  # while a job is ending and a sweep waits for its cores
FLUSH_S = 10.0  # how often mere progress is written
COMPLAIN_S = 60.0

log = logging.getLogger(__name__)


class Scheduler:
    """The only writer of jobs. A turn of its loop costs the same however many jobs are stored or queued."""

    def __init__(
        self, settings: Settings, site: Site, store: Store, quotas: Quotas, on_change: Callable[[Record, Record], None]
    ) -> None:
        self._quotas, self._on_change = quotas, on_change
        self._started_at: dict[str, float] = {}  # when each user last had a job leave the queue
        self._settings, self._site, self._home, self._store = settings, site, site.home, store
        self._launched: dict[str, Supervisor | None] = {}  # None until its first turn
        self._waiting: set[str] = set()  # the jobs at the heads of the queues
        self._placer = Placer(settings, site)
        self._lock = threading.Lock()  # held from reading a record to writing it back
        self._wake = threading.Event()
        self._stopping = False
        self._complained_at = -COMPLAIN_S

    @contextmanager
    def running(self) -> Iterator[None]:
        for job_id, folder in self._home.marked_deleted().items():
            shutil.rmtree(folder, ignore_errors=True)
            self._store.delete(job_id)
        self._launched = dict.fromkeys(record.job.id for record in self._store.launched())
        if self._settings.private:
            self._pause_at_once()  # what a killed command left
        self._advance_all()  # before the first request, so that no dead job is shown as running
        thread = threading.Thread(target=self._loop, name="scheduler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._wake.set()
            thread.join()

    # Requests

    def get(self, job_id: str) -> Record:
        if (record := self._store.get(job_id)) is None:
            raise no_such("job", job_id)
        return record

    def hosts(self) -> list[Host]:
        return self._placer.hosts(self._launched_records())

    def submitted_before(self, idempotency: Idempotency | None) -> Job | None:
        if idempotency is None or (found := self._store.find(idempotency.key)) is None:
            return None
        record, digest = found
        if not idempotency.matches(digest):
            detail = f"this Idempotency-Key was used for job {record.job.id}, whose spec differs; use a new key"
            raise Problem(422, "key_reused", detail)
        return record.job

    def submit(self, record: Record, idempotency: Idempotency | None) -> Job:
        with self._changing():
            if earlier := self.submitted_before(idempotency):  # a retry that came while this one was checked
                return earlier
            if not record.job.sweep:  # a sweep queues only a few at a time
                self._quotas.require_place_in_queue(record.job.owner)
            self._store.add(record, idempotency)
        log.info("job %s is queued", record.job.id, extra=_about(record.job))
        return record.job

    def stop(self, job_id: str, how: Stop) -> Job:
        with self._changing():
            record = before = self.get(job_id)
            job = record.job
            if job.state is STATE_AFTER[how] or job.stopping == how:
                return job
            if job.state in (State.QUEUED, State.PAUSED):
                record = record.stopped(STATE_AFTER[how])
            elif job.stopped or job.stopping == "cancel":
                raise wrong_state(job, how)
            else:
                record = record.replace(stop_asked_at=time.time()).with_job(stopping=how)
            self._store.put(record)  # even on a full disk, since stopping a job is a step to freeing it
            self._on_change(before, record)
            return record.job

    def resume(self, before: Record, changed: Record) -> Job:
        """Queue `changed`, unless the job is no longer as it was `before` its changes were checked."""
        with self._changing():
            if (now := self.get(before.job.id)) != before:
                raise Problem(409, "wrong_state", f"job {now.job.id} was changed meanwhile, and is {now.job.state}")
            record = changed.replace(reason=f"resumed when {now.job.state}", restarts_forgiven=now.job.restarts)
            record = record.replace(cpus=(), hosts=())
            record = record.with_job(state=State.QUEUED, error=None, finished_at=None, ranks=[])
            self._store.save(record)
            self._site.unreachable.clear()  # whoever resumes a job may well have mended its host
        log.info("job %s is queued again", record.job.id, extra=_about(record.job))
        return record.job

    def amend(self, job_id: str, change: Callable[[Record], Record]) -> Record:
        """Give a job to an external fleet, and follow that from now on."""
        with self._changing():
            self._store.save(record := change(self.get(job_id)))
            self._launched.pop(job_id, None)
            if record.job.state is State.STARTING:
                self._launched[job_id] = None
        return record

    def delete(self, job_id: str) -> None:
        with self._changing():
            if (job := self.get(job_id).job).state in (State.STARTING, State.RUNNING):
                raise wrong_state(job, "delete", "; cancel it first")
            folder = self._home.mark_deleted(job_id)
            self._store.delete(job_id)
        shutil.rmtree(folder, ignore_errors=True)
        log.info("job %s is deleted", job_id, extra={"job": job_id})

    def delete_checkpoints(self, job_id: str) -> None:
        """Of a job that has stopped. Its events and logs stay."""
        with self._changing():
            if (record := self._store.get(job_id)) and record.job.stopped:
                self._home.job(job_id).run.delete_checkpoints()
                self._store.put(record.replace(disk_bytes=0))

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
        self._wake.set()

    # The loop

    def _loop(self) -> None:
        flushed_at = time.monotonic()
        while not self._stopping:
            self._wake.clear()
            trials = []
            self._advance_all()
            with self._lock, self._logging_errors("start the next job"):
                if self._store.is_behind or time.monotonic() - flushed_at > FLUSH_S:
                    self._store.flush()
                    flushed_at = time.monotonic()
                if self._admit_next():
                    continue
                trials = [record.job for record in self._launched_records() if record.job.sweep]
            self._wake.wait(QUICK_TICK_S if any(job.step >= job.total_steps for job in trials) else TICK_S)
        if self._settings.private:
            self._pause_at_once()

    def _advance_all(self) -> None:
        for job_id in list(self._launched):
            with self._lock, self._logging_errors(f"follow job {job_id}"):
                self._advance(self.get(job_id))

    def _advance(self, before: Record) -> None:
        job_id = before.job.id
        supervisor = self._launched[job_id] = self._supervisor(before)
        record = supervisor.advance(before)
        if record.launch != before.launch:
            log.warning("job %s has crashed, and will restart: %s", job_id, record.reason, extra=_about(record.job))
            self._launched[job_id] = None
            self._wake.set()
        if record.job.state not in (State.STARTING, State.RUNNING):
            del self._launched[job_id]
        if (record.job.state, record.launch) != (before.job.state, before.launch):
            self._put(record)
        elif record != before:
            self._store.note(record)
        self._on_change(before, record)

    def _supervisor(self, record: Record) -> Supervisor:
        return self._launched[record.job.id] or Supervisor(record, self._settings, self._site, self._store)

    def _admit_next(self) -> bool:
        """Whether a job left its queue.

        Each launcher serves the user who holds the fewest cores, and of those the one who has waited longest. Nothing
        overtakes that user's first job, so a large job cannot starve. Only a user who is at a quota is passed over.
        """
        not_ours = {name for name, launcher in self._settings.all_launchers().items() if not launcher.starts_fleets}
        heads = [head for head in self._store.heads() if head.launcher not in not_ours]
        for job_id in self._waiting - {head.job.id for head in heads}:
            if overtaken := self._store.get(job_id):
                self._store.note(overtaken.with_job(waiting_for=None))
        self._waiting = {head.job.id for head in heads}
        launched, in_use, blocked = self._launched_records() if heads else [], Counter[str](), set()
        for record in launched:
            in_use[record.job.owner] += record.cores
        heads.sort(
            key=lambda head: (in_use[head.job.owner], self._started_at.get(head.job.owner, 0), head.job.created_at)
        )
        for head in heads:
            placed: Record | Resource | None = self._quotas.awaited(head, in_use[head.job.owner])
            if placed is None and head.launcher not in blocked:
                is_full = self._store.is_behind and not self._settings.private
                placed = "disk" if is_full else self._placer.place(head, launched)
                blocked.add(head.launcher)
            if isinstance(placed, Record):
                self._waiting.remove(head.job.id)
                if placed.job.state is State.STARTING:
                    self._launched[head.job.id] = None
                self._started_at[head.job.owner] = time.monotonic()
                self._put(placed)
                self._on_change(head, placed)
                return True
            if head.job.waiting_for != placed:
                self._store.note(head.with_job(waiting_for=placed))
        return False

    def _launched_records(self) -> list[Record]:
        return [record for job_id in list(self._launched) if (record := self._store.get(job_id))]

    def _pause_at_once(self) -> None:
        for job_id in list(self._launched):
            with self._lock, self._logging_errors(f"stop job {job_id}"):
                record = self.get(job_id)
                supervisor = self._launched[job_id] = self._supervisor(record)
                while not supervisor.kill():
                    time.sleep(0.01)
                self._advance(record.with_job(stopping=record.job.stopping or "pause"))

    def _put(self, record: Record) -> None:
        self._store.put(record)
        job = record.job
        log.info("job %s: %s%s", job.id, job.state, f": {job.error.message}" if job.error else "", extra=_about(job))

    @contextmanager
    def _logging_errors(self, task: str) -> Iterator[None]:
        """One job's damaged folder must not leave the others unwatched, nor fill the disk with complaints."""
        try:
            yield
        except Exception:
            if time.monotonic() - self._complained_at > COMPLAIN_S:
                self._complained_at = time.monotonic()
                log.exception("cannot %s", task)


def _about(job: Job) -> dict[str, str]:
    return {"job": job.id, "state": job.state} | ({"code": job.error.code} if job.error else {})


def wrong_state(job: Job, verb: str, advice: str = "") -> Problem:
    state = "being cancelled" if job.stopping == "cancel" else "being paused" if job.stopping else job.state
    has = "has" if job.state in (State.SUCCEEDED, State.FAILED) else "is"
    return Problem(409, "wrong_state", f"cannot {verb} job {job.id}, which {has} {state}{advice}")
