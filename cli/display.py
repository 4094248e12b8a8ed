"""Shows a job as it runs: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from fusefleet.client import Job

LINE_EVERY_S = 5.0


class Display:
    def __init__(self, bar: Progress | None) -> None:
        self._bar = bar
        self._task = bar.add_task("checking", total=None, detail="") if bar else None
        self._first_step: tuple[float, int] | None = None  # when it was seen, and which it was
        self._last_line = ("", 0.0)  # its phase, and when it was printed
        self._restarts = 0

    def say(self, line: str) -> None:
        with suppress(OSError):  # a closed terminal or pipe must not cost the job its checkpoint
            if self._bar:
                self._bar.console.print(line, soft_wrap=True)
            else:
                print(line, flush=True)

    def begin(self, job: Job) -> None:
        self._restarts = job.restarts
        self.say(f"Job {job.id} ({job.name}): {job.total_steps} steps")

    def update(self, job: Job, events: list[dict[str, Any]]) -> None:
        if job.restarts > self._restarts:
            self._restarts, self._first_step = job.restarts, None
            self.say(f"Restart {job.restarts}: {job.crashes[-1].message}")
        for line in filter(None, map(describe, events)):
            self.say(line)
        if job.stopped:
            return
        phase, done, total, detail = self._position(job)
        if self._bar and self._task is not None:
            # Never `completed == total`: rich would take the bar for finished, in the phases after this one too.
            self._bar.update(self._task, description=phase, completed=done, total=total + 1e-9, detail=detail)
        elif phase != self._last_line[0] or time.monotonic() - self._last_line[1] >= LINE_EVERY_S:
            self.say(f"{phase} {detail}".rstrip())
            self._last_line = (phase, time.monotonic())

    def _position(self, job: Job) -> tuple[str, int, int, str]:
        """The phase, how much of it is done, out of how much, and that in words."""
        if job.waiting_for:
            return f"waiting for {job.waiting_for}", 0, 0, ""
        if progress := job.progress:
            count = f"{progress.done}/{progress.total}" if progress.total else ""
            return progress.phase, progress.done, progress.total, count
        if job.state != "running":
            return job.state, 0, 0, ""
        parts = [f"{job.step}/{job.total_steps}"]
        if "loss" in job.metrics:
            parts.append(f"loss {_number(job.metrics['loss'], '.4f')}")
            parts.append(f"{_number(job.metrics['images_per_s'], ',.0f')} images/s")
        if (left := self._seconds_left(job)) is not None:
            parts.append(f"{timedelta(seconds=round(left))} left")
        return "training", job.step, job.total_steps, "  ".join(parts)

    def _seconds_left(self, job: Job) -> float | None:
        """From the pace since the first step that we saw, which takes in evaluations and leaves out compiling."""
        if self._first_step is None:
            self._first_step = (time.monotonic(), job.step) if job.step else None
            return None
        since, step = self._first_step
        return (
            (time.monotonic() - since) / (job.step - step) * (job.total_steps - job.step) if job.step > step else None
        )


@contextmanager
def open_display() -> Iterator[Display]:
    # Names and paths are the user's text, so nothing is ever read as markup or as an emoji's code.
    console = Console(markup=False, emoji=False, highlight=False)
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        yield Display(None)
        return
    phase, detail = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[detail]}"))
    bar = Progress(
        SpinnerColumn(), phase, BarColumn(None), detail, console=console, transient=True, refresh_per_second=5
    )
    bar.start()
    try:
        yield Display(bar)
    finally:
        with suppress(OSError):
            bar.stop()


def describe(event: dict[str, Any]) -> str | None:
    """A line for each event that is worth keeping on the screen."""
    match event["type"]:
        case "started":
            return "Training on {ranks} rank(s) of {threads} thread(s), {isa}, {precision}".format_map(event)
        case "note":
            return event["message"]
        case "resumed":
            return f"Going on from step {event['step']}"
        case "blowup" if event["action"] != "fail":  # a failure has the last word anyway
            return event["message"]
        case "finished" if event["message"].startswith("stopped early"):
            return event["message"]
        case "eval":
            iou = f"mean IoU {_number(event['mean_iou'], '.2%')}, " if "mean_iou" in event else ""
            return (
                f"epoch {event['epoch']}, step {event['step']}: accuracy {_number(event['accuracy'], '.2%')}, {iou}"
                f"loss {_number(event['loss'], '.4f')} on {event['samples']} validation images"
            )
    return None


def _number(value: float | None, style: str) -> str:
    return "nan" if value is None else format(value, style)
