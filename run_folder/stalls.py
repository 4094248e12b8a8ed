"""Tells from the ranks' heartbeats whether a fleet has stalled, and which rank the others are waiting for."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusefleet.run_folder.folder import Failure, RankStatus

DONE = "done"  # the phase of a rank that has nothing left to do but exit
# Outside training, progress comes in lumps of unknown size, such as an import or one kernel to compile. So a rank
# that is alive gets at least this long.
PATIENCE_S = 60.0
LONGEST_GAP_S = 2.0


@dataclass
class _Seen:
    status: RankStatus
    beat_at: float
    excused_at: float  # when it last made progress, or was alive and waiting for the others


class StallWatch:
    """Watches one launch of a fleet. Call `look` about once a second, or more often.

    It notes when a heartbeat changes by its own clock, so hosts' clocks need not agree. A long gap between looks
    hardly counts: whatever suspended the watcher has most likely suspended the fleet too.
    """

    def __init__(self, stall_seconds: float, ranks: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._limit, self._ranks, self._clock = stall_seconds, ranks, clock
        self._looked_at = clock()
        self._now = self._worked_at = 0.0
        self._seen: dict[int, _Seen] = {}

    def look(self, statuses: Sequence[RankStatus]) -> Failure | None:
        """The stall, if there is one."""
        now = self._clock()
        self._now += min(now - self._looked_at, LONGEST_GAP_S, self._limit / 3)
        self._looked_at = now
        for status in statuses:
            if status.rank < self._ranks:
                self._note(status)
        return self._one_rank() or self._whole_fleet()

    def _note(self, status: RankStatus) -> None:
        last = self._seen.get(status.rank)
        if last is None or status.work != last.status.work:
            self._seen[status.rank] = _Seen(status, self._now, self._now)
            self._worked_at = self._now
        elif status.beat != last.status.beat:
            self._seen[status.rank] = _Seen(status, self._now, self._now if status.waiting else last.excused_at)

    def _one_rank(self) -> Failure | None:
        active = [seen for seen in self._seen.values() if seen.status.phase != DONE]
        late = [seen for seen in active if self._now - seen.excused_at > self._allowance(seen)]
        if not late:
            return None
        # A silent rank comes first: the others may be stuck behind a lock that it holds.
        silent = [seen for seen in active if self._now - seen.beat_at > self._limit / 2]
        seen = min(silent or late, key=lambda seen: seen.excused_at)
        what = "given no sign of life: it is stopped, or its host is lost" if silent else "made no progress"
        seconds = self._now - (seen.beat_at if silent else seen.excused_at)
        return self._stall(seen.status.rank, f"{_describe(seen.status)} has stalled: for {seconds:.0f} s it has {what}")

    def _allowance(self, seen: _Seen) -> float:
        is_strict = seen.status.phase == "training" or self._now - seen.beat_at > self._limit
        return self._limit if is_strict else max(self._limit, PATIENCE_S)

    def _whole_fleet(self) -> Failure | None:
        """No rank that reports is to blame, and yet nothing happens."""
        missing = [rank for rank in range(self._ranks) if rank not in self._seen]
        done = [seen.status for seen in self._seen.values() if seen.status.phase == DONE]
        is_strict = not missing and all(seen.status.phase == "training" for seen in self._seen.values())
        limit = 2 * (self._limit if is_strict else max(self._limit, PATIENCE_S))
        if self._now - self._worked_at <= limit:
            return None
        if missing:
            return self._stall(missing[0], f"rank {missing[0]} has stalled: in {limit:g} s it has sent no heartbeat")
        if done:
            return self._stall(done[0].rank, f"{_describe(done[0])} has stalled: it has not exited in {limit:g} s")
        last = min((seen.status for seen in self._seen.values()), key=lambda status: status.step)
        what = f"all ranks have waited for each other for {limit:g} s, so check the network"
        return self._stall(last.rank, f"the fleet has stalled: {what}; furthest behind is {_describe(last)}")

    def _stall(self, rank: int, what: str) -> Failure:
        message = f"{what}. If that is to be expected, raise `guard.stall_seconds`"
        return Failure(rank=rank, code="stall", message=message)


def _describe(status: RankStatus) -> str:
    return f"rank {status.rank} (process {status.pid} on {status.host}, {status.phase} after step {status.step})"
