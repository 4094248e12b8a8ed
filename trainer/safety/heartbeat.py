"""A thread in each rank that says how the rank is doing, and ends a fleet that would otherwise wait for ever."""

import faulthandler
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn, Self

from fusefleet.comms.fleet import Fleet
from fusefleet.comms.launcher import end_launcher, recognise
from fusefleet.run_folder.folder import Failure
from fusefleet.run_folder.stalls import DONE, StallWatch
from fusefleet.trainer.reports.reporter import Reporter
from fusefleet.trainer.safety.failures import FAILED, failure_from

BEAT_S = 0.25
EXIT_DEADLINE_S = 10.0
ORPHAN_S = 30.0


class Heartbeat:
    def __init__(self, report: Reporter, fleet: Fleet, stall_seconds: float) -> None:
        self._report, self._fleet, self._limit = report, fleet, stall_seconds
        self._interval = min(BEAT_S, stall_seconds / 8)
        self._parent = os.getppid()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._report.progress(DONE)
        self._ending.set()
        self._thread.join()

    def _run(self) -> None:
        report, fleet = self._report, self._fleet
        watch, work, beat, missed = StallWatch(self._limit, fleet.size), -1, 0, 0
        while True:
            is_last, beat = self._ending.is_set(), beat + 1
            status = report.status(beat, fleet.is_waiting)
            try:
                if not report.registration_file.exists():
                    self._exit_as_superseded()
                report.folder.write_status(status)
                if status.work != work:  # a rank that makes progress need not read the others' files
                    watch, work = StallWatch(self._limit, fleet.size), status.work
                elif stall := watch.look(report.folder.read_statuses()):
                    self._fail_and_exit(stall)
                missed = 0
            except OSError as error:
                missed += 1
                if missed * self._interval > self._limit / 2:  # report the I/O error before it looks like a stall
                    self._fail_and_exit(failure_from(error, fleet.rank, report.folder))
            if is_last:
                return
            if os.getppid() != self._parent and recognise(os.environ):
                self._parent = os.getppid()
                self._stop_orphaned()
            self._ending.wait(self._interval)

    def _stop_orphaned(self) -> None:
        """Stops a rank that has lost its launcher, as it would run on unseen. It first gets time to save."""
        message = f"rank {self._fleet.rank} has lost its launcher"
        failure = Failure(rank=self._fleet.rank, code="launcher_lost", message=message)
        deadline = threading.Timer(ORPHAN_S, self._fail_and_exit, [failure])
        deadline.daemon = True
        deadline.start()
        os.kill(os.getpid(), signal.SIGTERM)
        with suppress(OSError):
            self._report.log(message)

    def _exit_as_superseded(self) -> NoReturn:
        """Exits at once. A host that was given up for lost must not write into a later launch's run folder."""
        try:
            print(
                f"rank {self._fleet.rank} stops: its run folder is gone, or another fleet's",
                file=sys.stderr,
                flush=True,
            )
        finally:
            os._exit(FAILED)

    def _fail_and_exit(self, failure: Failure) -> NoReturn:
        """Logs the failure and exits. This thread may not call MPI, so the launcher kills the other ranks."""
        threading.Timer(EXIT_DEADLINE_S, os._exit, [FAILED]).start()  # the disk or the terminal may be what is stuck
        try:
            self._report.failed(failure, "This rank was at:")
            faulthandler.dump_traceback(self._report.log_file)
            time.sleep(4 * BEAT_S)  # so that the other ranks, above all a stalled one, can log their stacks
            if self._fleet.local_size < self._fleet.size:
                end_launcher(os.environ)
        finally:
            os._exit(FAILED)
