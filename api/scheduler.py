"""Starts jobs in order as cores come free, follows their fleets, and records how they end."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from fusefleet.api import fleet
from fusefleet.api.capacity import Capacity
from fusefleet.api.home import Home
from fusefleet.api.models import Job, JobError, State
from fusefleet.api.observer import Observer
from fusefleet.api.problems import Problem
from fusefleet.api.roots import confine
from fusefleet.api.settings import Settings
from fusefleet.api.store import Record, Store
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec, dump_spec, validate_spec

TICK_S = 0.2
RETRY_S = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Watch:
    fleet: fleet.Fleet
    observer: Observer


class Scheduler:
    """The only writer of jobs. All that it must remember is in the store, so a successor can take over at any point."""

    def __init__(self, settings: Settings, home: Home, store: Store, capacity: Capacity) -> None:
        self._settings, self._home, self._store, self._capacity = settings, home, store, capacity
        self._watches: dict[str, _Watch] = {}
        self._lock = threading.Lock()  # held from reading a record to writing it back
        self._wake = threading.Event()
        self._stopping = False

    @contextmanager
    def running(self) -> Iterator[None]:
        for record in self._store.launched():  # before the first request, so that no dead job is shown as running
            self._follow_safely(record)
        thread = threading.Thread(target=self._loop, name="scheduler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._wake.set()
            thread.join()

    def submit(self, spec: JobSpec, total_steps: int) -> Job:
        job = Job(
            id=secrets.token_hex(6),
            name=spec.name,
            spec=spec.model_dump(mode="json", exclude_none=True),
            total_steps=total_steps,
            created_at=datetime.now(UTC),
        )
        self._store.add(Record(job=job))
        log.info("job %s is queued", job.id)
        self._wake.set()
        return job

    def cancel(self, job_id: str) -> Job:
        with self._lock:
            record = self._store.get(job_id)
            assert record is not None
            if record.job.state is State.QUEUED:
                record = self._finish(record, State.CANCELLED)
            elif record.job.state in (State.SUCCEEDED, State.FAILED):
                raise Problem(409, "wrong_state", f"job {job_id} has already {record.job.state}")
            elif not record.job.state.stopped and record.cancelled_at is None:
                record = record.model_copy(update={"cancelled_at": time.time()})
                self._store.update(record)
        self._wake.set()
        return record.job

    def _loop(self) -> None:
        while not self._stopping:
            self._wake.clear()
            try:
                with self._lock:
                    healthy = all([self._follow_safely(record) for record in self._store.launched()])
                    while self._start_next():
                        pass
            except Exception:  # a full disk, say: the fleets go on, and so must their supervision
                log.exception("cannot start the next job")
                healthy = False
            self._wake.wait(TICK_S if healthy else RETRY_S)
        if self._settings.private:
            with self._lock:
                self._end_fleets()

    def _start_next(self) -> bool:
        """Whether the head of the queue left it. Nothing overtakes the head, so a large job cannot starve."""
        if (record := self._store.next_queued()) is None:
            return False
        try:
            # The limits and the links in the data roots may have changed while the job waited.
            spec = validate_spec(record.job.spec)
            ranks, threads = self._capacity.size(spec)
            busy = {cpu for other in self._store.launched() for cpu in other.cpus}
            if (cpus := self._capacity.place(ranks * threads, busy)) is None:
                return False
            if self._settings.private:
                cpus = tuple(self._capacity.topology.cpus)
            self._launch(record, confine(spec, self._settings.data_roots), ranks, threads, cpus)
        except InputError as error:
            self._finish(record, State.FAILED, JobError(code="invalid_input", message=str(error)))
        except OSError as error:
            self._finish(record, State.FAILED, JobError(code="launch_failed", message=f"cannot launch: {error}"))
        return True

    def _launch(self, record: Record, spec: JobSpec, ranks: int, threads: int, cpus: tuple[int, ...]) -> None:
        folder = self._home.job(record.job.id)
        folder.path.mkdir(parents=True, exist_ok=True)
        sized = spec.fleet.model_copy(update={"ranks": ranks, "threads": threads})
        folder.spec.write_text(dump_spec(spec.model_copy(update={"fleet": sized})), encoding="utf-8")
        # Stored first: after a crash, a job without its fleet is noticed, and a fleet without its job would not be.
        record = record.with_job(state=State.STARTING, started_at=datetime.now(UTC))
        self._store.update(record.model_copy(update={"ranks": ranks, "cpus": cpus}))
        started = fleet.launch(folder, ranks=ranks, cpus=cpus, tied=self._settings.private)
        self._watches[record.job.id] = _Watch(started, Observer(folder))
        log.info("job %s is starting: %d rank(s) of %d thread(s) on CPUs %s", record.job.id, ranks, threads, list(cpus))

    def _follow_safely(self, record: Record) -> bool:
        try:
            self._follow(record)
        except Exception:  # one job's damaged folder must not leave the others unwatched
            log.exception("cannot follow job %s", record.job.id)
            return False
        return True

    def _follow(self, stored: Record) -> None:
        folder = self._home.job(stored.job.id)
        if stored.job.id not in self._watches:
            self._watches[stored.job.id] = _Watch(fleet.find(folder), Observer(folder))
        watch = self._watches[stored.job.id]
        running = watch.fleet.is_running()  # asked first, so that an ended fleet's last words are read below
        record = watch.observer.refresh(stored)
        if (not running or self._is_overdue(record, watch)) and watch.fleet.kill():
            state, error = watch.observer.verdict(record, watch.fleet.exit_status())
            self._finish(record, state, error)
            del self._watches[record.job.id]
            return
        if record.cancelled_at is not None and record.job.state is State.RUNNING and not folder.run.cancel_requested():
            folder.run.request_cancel()
        if record != stored:
            self._store.update(record)

    def _is_overdue(self, record: Record, watch: _Watch) -> bool:
        """Whether a fleet should have ended by itself by now."""
        if record.cancelled_at is not None and record.job.state is State.STARTING:
            return True  # it has nothing to save, and would not look for the request until it had compiled
        since = [moment for moment in (record.cancelled_at, watch.observer.ended_at()) if moment is not None]
        return bool(since) and time.time() - min(since) > self._settings.cancel_grace_s

    def _end_fleets(self) -> None:
        for record in self._store.launched():
            if watch := self._watches.get(record.job.id):
                while not watch.fleet.kill():
                    time.sleep(0.01)
            self._follow_safely(record.model_copy(update={"cancelled_at": time.time()}))

    def _finish(self, record: Record, state: State, error: JobError | None = None) -> Record:
        record = record.with_job(state=state, error=error, progress=None, finished_at=datetime.now(UTC))
        self._store.update(record)
        log.info("job %s %s%s", record.job.id, state, f": {error.message}" if error else "")
        return record
