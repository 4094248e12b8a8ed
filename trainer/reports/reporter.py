"""All that a rank tells the outside: its log and its progress, and on rank 0 the events and the terminal."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from fusefleet.configs.errors import InputError
from fusefleet.configs.events import Blowup, Event, LayerStats, Note, Step
from fusefleet.run_folder.folder import Failure, RankStatus, RunFolder
from fusefleet.system.text import printable

ECHO_S = 2.0  # between a terminal's lines of progress


class Reporter:
    def __init__(self, folder: RunFolder, rank: int, on_failure: Callable[[], None]) -> None:
        self.folder, self.rank, self._on_failure = folder, rank, on_failure
        self.step = self.total_steps = 0  # `step` is the last one taken or skipped
        try:
            for name in ("logs", "ranks"):  # this host may not share rank 0's disk
                (folder.path / name).mkdir(parents=True, exist_ok=True)
            self.registration_file = folder.register_process(rank)
            self.log_file = folder.log_path(rank).open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write to the run folder {folder.path}: {error.strerror}") from None
        self._progress, self._work = ("loading", 0, 0), 0
        self._echoed_at = time.monotonic()
        self._recording = threading.Lock()  # checkpoints are reported from the thread that writes them

    def log(self, text: str, detail: str = "") -> None:
        """Logs `text` as one line, even if it has control characters. Each line of `detail` follows after a `|`."""
        lines = [f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}", *(f"  | {line}" for line in detail.splitlines())]
        self.log_file.write("".join(f"{printable(line)}\n" for line in lines).encode())

    def say(self, text: str) -> None:
        """Log it, and show it on the terminal."""
        self.log(text)
        if self.rank == 0:
            self._echo(text)

    def note(self, text: str) -> None:
        self.event(Note(message=text))

    def event(self, event: Event) -> None:
        """Rank 0 records it. Every rank logs it, but for layer statistics, whose many lines would bury the rest."""
        if self.rank == 0:
            with self._recording:
                self.folder.append_event(event)
        if isinstance(event, LayerStats):
            return
        shown = {k: v for k, v in event.fields().items() if v != "" and not isinstance(v, tuple)}
        fields = (f"{k}={v:.5g}" if isinstance(v, float) else f"{k}={v}" for k, v in shown.items())
        line = f"{event.type}: {event.message if isinstance(event, Blowup | Note) else ' '.join(fields)}"
        self.log(line)
        if self.rank == 0 and (not isinstance(event, Step) or time.monotonic() - self._echoed_at >= ECHO_S):
            self._echo(line)

    def progress(self, phase: str, done: int = 0, total: int = 0) -> None:
        """Records progress for the heartbeat. It is cheap, so call it as often as you like."""
        self._progress = phase, done, total
        self.tick()

    def tick(self) -> None:
        """Tells the heartbeat that work was done, so that the rank is not taken to have stalled."""
        self._work += 1

    def preparing(self, phase: str, done: int, total: int) -> None:
        """Progress before the first step, when there are no events to watch."""
        if phase != self._progress[0]:
            self.log(phase)
        self.progress(phase, done, total)
        if self.rank == 0 and time.monotonic() - self._echoed_at >= ECHO_S:
            self._echo(f"{phase}: {done}/{total}")

    def status(self, beat: int, waiting: bool) -> RankStatus:
        phase, done, total = self._progress
        return RankStatus(
            rank=self.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            phase=phase,
            done=done,
            total=total,
            step=self.step,
            total_steps=self.total_steps,
            beat=beat,
            work=self._work,
            waiting=waiting,
        )

    def failed(self, failure: Failure, detail: str = "") -> None:
        """Records the failure from this rank, whichever it is, since rank 0 may never hear of it."""
        with suppress(OSError):  # a full disk may be the very cause
            self.folder.record_failure(failure, self.step)
        with suppress(OSError):
            self.log(f"error: {failure.message}", detail)
        self._echo(f"error: {failure.message}")
        self._on_failure()

    def _echo(self, line: str) -> None:
        self._echoed_at = time.monotonic()
        with suppress(OSError):  # a closed terminal must not end the job
            sys.stderr.write(f"{printable(line)}\n")
            sys.stderr.flush()
