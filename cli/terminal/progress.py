"""Progress: a bar on a terminal, and a plain line now and then anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from fusefleet.cli.terminal.printing import printable, printable_lines

if TYPE_CHECKING:
    from rich.progress import Progress

LINE_EVERY_S = 5.0


class ProgressDisplay:
    """Without a `bar`, work that is over in a few seconds prints nothing, unless it is to name `each_phase`."""

    def __init__(self, stream: TextIO, bar: "Progress | None" = None, *, each_phase: bool = False) -> None:
        self._stream, self._bar, self._each_phase = stream, bar, each_phase
        self._phase, self._printed_at = "", time.monotonic()

    def say(self, text: str) -> None:
        """Prints a line that stays on the screen."""
        with suppress(OSError):  # a closed terminal or pipe must not cost a job its checkpoint
            if self._bar:
                self._bar.console.print(printable_lines(text), soft_wrap=True)
            else:
                print(printable_lines(text), file=self._stream, flush=True)

    def show(self, phase: str, done: int = 0, total: int = 0, detail: str | None = None) -> None:
        """`total` is 0 when unknown. `detail` takes the place of the two counts."""
        detail = (f"{done:,}/{total:,}" if total else "") if detail is None else detail
        if self._bar:
            # Never `completed == total`: rich would take the bar for finished, in the phases after this one too.
            counts = {"completed": done, "total": total + 1e-9}
            self._bar.update(self._bar.task_ids[0], description=printable(phase), detail=printable(detail), **counts)  # type: ignore[arg-type]
        elif (self._each_phase and phase != self._phase) or time.monotonic() - self._printed_at >= LINE_EVERY_S:
            self.say(f"{phase} {detail}".rstrip())
            self._phase, self._printed_at = phase, time.monotonic()

    def transfer(self, phase: str) -> Callable[[int, int], None]:
        """Returns a callback that shows a transfer's progress, given the bytes moved so far and the total."""
        first: tuple[float, int] | None = None

        def moved(done: int, total: int) -> None:
            nonlocal first
            began, skipped = first = first if first and done >= first[1] else (time.monotonic(), done)
            speed = f", at {(done - skipped) / 1e6 / (time.monotonic() - began):,.1f} MB/s" if done > skipped else ""
            self.show(phase, done, total, f"{done / max(total, 1):.0%} of {total / 1e6:,.1f} MB{speed}")

        return moved


@contextmanager
def open_meter(phase: str, stream: TextIO | None = None, *, each_phase: bool = False) -> Iterator[ProgressDisplay]:
    """On standard error, unless another stream is given. `phase` is what a bar shows at first."""
    stream = stream or sys.stderr
    if not stream.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        yield ProgressDisplay(stream, each_phase=each_phase)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    # Names and paths are the user's text, so nothing is ever read as markup or as an emoji's code.
    console = Console(file=stream, markup=False, emoji=False, highlight=False)
    name, detail = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[detail]}"))
    bar = Progress(
        *(SpinnerColumn(), name, BarColumn(None), detail),
        console=console,
        transient=True,
        refresh_per_second=5,
        redirect_stdout=sys.stdout.isatty(),  # above the bar, but never away from a pipe
        redirect_stderr=sys.stderr.isatty(),
    )
    bar.add_task(printable(phase), total=None, detail="")
    bar.start()
    try:
        yield ProgressDisplay(stream, bar)
    finally:
        with suppress(OSError):
            bar.stop()


@contextmanager
def progress_line() -> Iterator[Callable[[str, int, int], None]]:
    with open_meter("loading") as meter:
        yield meter.show
