"""Requests to stop, from the run folder and from signals."""

import signal
import time
from collections.abc import Sequence
from typing import cast

from fusefleet.configs.events import Ending, Finished
from fusefleet.run_folder.folder import RunFolder

OUTCOMES = ("cancelled", "terminated", "paused")  # of the `finished` event, the strongest first
POLL_S = 0.1


class Stopped(Exception):
    """The run was asked to stop before it had anything to save."""


class StopRequests:
    def __init__(self, folder: RunFolder, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._signalled: set[str] = set()
        self._polled_at = 0.0
        signal.signal(signal.SIGINT, self._interrupted)
        for number in (signal.SIGTERM, signal.SIGUSR1):  # batch systems send the second as a warning of the first
            signal.signal(number, lambda *_: self._signalled.add("terminated"))

    def votes(self) -> list[bool]:
        """Whether this rank was asked for each of OUTCOMES. Pool these, so that all ranks stop at the same step."""
        asked = self._asked(read_folder=self._rank == 0)
        return [outcome in asked for outcome in OUTCOMES]

    def check(self) -> None:
        """Raises `Stopped` if there is a request. Before training, each rank looks for itself."""
        is_time = time.monotonic() - self._polled_at >= POLL_S
        if is_time:
            self._polled_at = time.monotonic()
        asked = self._asked(read_folder=is_time)
        if outcome := strongest_stop([outcome in asked for outcome in OUTCOMES]):
            raise Stopped(outcome)

    def _asked(self, *, read_folder: bool) -> set[str]:
        request = self._folder.stop_request() if read_folder else None
        return self._signalled | ({"paused" if request == "pause" else "cancelled"} if request else set())

    def _interrupted(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the second Ctrl-C stops at once
        self._signalled.add("paused")


def strongest_stop(votes: Sequence[bool]) -> str | None:
    return next((outcome for outcome, vote in zip(OUTCOMES, votes, strict=True) if vote), None)


def stopped_at(step: int, stop: str | None) -> Finished:
    return Finished(step=step, outcome=cast(Ending, stop), message=str(stop))
