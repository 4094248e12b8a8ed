"""Reads a job's run folder: how far it has come and, once its fleet has gone, how it ended."""

import os
import re
import signal
from typing import Any

from fusefleet.api.home import JobFolder
from fusefleet.api.models import JobError, Progress, Rank, State
from fusefleet.api.store import Record
from fusefleet.checkpoints.run_folder import RankStatus

EVENTS_AT_ONCE = 1000
OUTPUT_BYTES = 8000

# For each type of event, its field behind each of the job's metrics.
_METRICS = {
    "step": {"epoch": "epoch", "loss": "loss", "lr": "lr", "images_per_s": "images_per_s"},
    "eval": {"val_loss": "loss", "accuracy": "accuracy"},
}


class Observer:
    """Reads each event once. A new one, after a restart, starts from the first and arrives at the same record."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder, self._run = folder, folder.run
        self._seq = 0
        self._step = 0
        self._metrics: dict[str, float | None] = {}
        self._blowups: list[int] = []
        self._started = False
        self._last_word: dict[str, Any] | None = None  # the `finished` or `failed` event

    def refresh(self, record: Record) -> Record:
        while events := self._run.read_events(self._seq, EVENTS_AT_ONCE):
            for event in events:
                self._take(event)
        statuses = self._run.read_statuses()
        return record.model_copy(update={"blowups": tuple(self._blowups)}).with_job(
            state=State.RUNNING if self._started else State.STARTING,
            step=self._step if self._last_word else max([self._step, *(status.step for status in statuses[:1])]),
            metrics=dict(self._metrics),
            progress=None if self._started else _slowest(statuses),
            ranks=[Rank(rank=status.rank, host=status.host, pid=status.pid) for status in statuses],
        )

    def ended_at(self) -> float | None:
        """When a rank declared the run over."""
        if failure := self._run.read_failure():
            return failure.time
        return self._last_word["time"] if self._last_word else None

    def verdict(self, record: Record, exit_status: int | None) -> tuple[State, JobError | None]:
        """It rests on the run folder, since an adopted fleet has no exit status and a launcher's says little."""
        last = self._last_word or {}
        if last.get("type") == "finished" and last["step"] >= record.job.total_steps:
            return State.SUCCEEDED, None
        if failure := self._run.read_failure():
            return State.FAILED, JobError(code=failure.code, message=failure.message)
        if record.cancelled_at is not None or self._run.cancel_requested():
            return State.CANCELLED, None
        if last.get("type") == "failed":
            return State.FAILED, JobError(code="blowup" if self._blowups else "exception", message=last["message"])
        output = self._launcher_output()
        # A fleet that refuses its input makes no run folder, and has only its standard error to say why.
        if not self._folder.out.exists() and (refusal := re.search(r"^error: (.*)", output, re.MULTILINE | re.DOTALL)):
            return State.FAILED, JobError(code="invalid_input", message=refusal[1])
        return State.FAILED, _sudden_death(exit_status, output)

    def _take(self, event: dict[str, Any]) -> None:
        kind, self._seq = event["type"], event["seq"]
        self._metrics.update({name: event[field] for name, field in _METRICS.get(kind, {}).items()})
        if kind in ("step", "eval", "checkpoint", "finished"):
            self._step = event["step"]
        if kind == "started":
            self._started = True
        elif kind == "blowup":
            self._blowups.append(self._seq)
        elif kind in ("finished", "failed"):
            self._last_word = event

    def _launcher_output(self) -> str:
        try:
            with self._folder.launcher_log.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - OUTPUT_BYTES))
                return file.read().decode(errors="replace").strip()
        except FileNotFoundError:
            return ""


def _slowest(statuses: list[RankStatus]) -> Progress:
    """Rank 0's phase, as far as the slowest rank in it has come."""
    if not statuses:  # a rank first reports once it has opened the data
        return Progress(phase="loading", done=0, total=0)
    status = min((status for status in statuses if status.phase == statuses[0].phase), key=lambda status: status.done)
    return Progress(phase=status.phase, done=status.done, total=status.total)


def _sudden_death(exit_status: int | None, output: str) -> JobError:
    """For a fleet in which no rank lived to say what happened."""
    if found := re.search(r"EXIT STRING: .*\(signal (\d+)\)", output):  # MPICH's report
        number = int(found[1])
        hint = ", as the kernel does when memory runs out" if number == signal.SIGKILL else ""
        return JobError(code="killed", message=f"a rank was ended by {_signal_name(number)}{hint}")
    if exit_status is not None and exit_status < 0:
        return JobError(code="killed", message=f"the launcher was ended by {_signal_name(-exit_status)}")
    status = "" if exit_status is None else f" with status {exit_status}"
    last_lines = "\n".join(output.splitlines()[-10:])
    said = f"; the launcher's last output:\n{last_lines}" if output else ""
    return JobError(code="fleet_lost", message=f"the fleet ended{status} before the job did, and gave no reason{said}")


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
