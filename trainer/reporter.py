"""All that a rank tells the outside: its log and heartbeat, and on rank 0 the events and the terminal."""

import os
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace

from fusefleet.checkpoints.run_folder import Failure, RankStatus, RunFolder
from fusefleet.configs.events import Event, Failed, Step

HEARTBEAT_S = 0.25
ECHO_S = 2.0  # between a terminal's lines of progress


class Reporter:
    def __init__(self, folder: RunFolder, rank: int, total_steps: int) -> None:
        self.folder, self.rank = folder, rank
        self.step = 0  # the last one that was taken
        folder.log_path(rank).parent.mkdir(parents=True, exist_ok=True)  # this host may not share rank 0's disk
        self.log_file = folder.log_path(rank).open("a", buffering=1, encoding="utf-8")
        self._status = RankStatus(
            rank=rank, host=socket.gethostname(), pid=os.getpid(), phase="starting", total_steps=total_steps
        )
        self._echoed_at = 0.0
        folder.write_status(self._status)

    def log(self, text: str) -> None:
        print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=self.log_file)

    def event(self, event: Event) -> None:
        """Every rank logs it, and rank 0 records it."""
        fields = (f"{k}={v:.5g}" if isinstance(v, float) else f"{k}={v}" for k, v in event.fields().items() if v != "")
        line = f"{event.type}: {' '.join(fields)}"
        self.log(line)
        if self.rank == 0:
            self.folder.append_event(event)
            if not isinstance(event, Step) or time.monotonic() - self._echoed_at >= ECHO_S:
                self._echo(line)

    def progress(self, phase: str, done: int = 0, total: int = 0) -> None:
        """The heartbeat. Call it as often as you like."""
        last, now = self._status, time.time()
        if phase != last.phase or done == total or abs(now - last.time) >= HEARTBEAT_S:
            self._status = replace(last, phase=phase, done=done, total=total, step=self.step, time=now)
            self.folder.write_status(self._status)

    def preparing(self, phase: str, done: int, total: int) -> None:
        """Progress before the first step, when there are no events to watch."""
        is_new = phase != self._status.phase
        self.progress(phase, done, total)
        if is_new:
            self.log(phase)
        if self.rank == 0 and time.monotonic() - self._echoed_at >= ECHO_S:
            self._echo(f"{phase}: {done}/{total}")

    def cancel_requested(self) -> bool:
        return self.rank == 0 and self.folder.cancel_requested()

    def crashed(self, code: str, message: str, traceback: str) -> None:
        """This rank alone has failed. It ends the record itself, since rank 0 will never hear of it."""
        self._echo(f"error: {message}")
        with suppress(OSError):  # a full disk may be the very cause
            self.log(f"{message}\n{traceback}")
        with suppress(OSError):
            failure = Failure(rank=self.rank, code=code, message=message)
            self.folder.write_failure(failure)
            if self.folder.read_failure() == failure:  # of several ranks, only the first
                self.folder.append_event(Failed(step=self.step, message=message))

    def _echo(self, line: str) -> None:
        self._echoed_at = time.monotonic()
        with suppress(OSError):  # a closed terminal must not end the job
            print(line, file=sys.stderr, flush=True)
