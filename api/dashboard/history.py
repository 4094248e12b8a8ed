"""What the dashboard remembers of a job's events. Each line is read once, and no part grows with the run."""

import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fusefleet.api.dashboard.step_series import Event, StepSeries
from fusefleet.configs.tasks import METRICS
from fusefleet.run_folder.event_log import lines_between, undoes_after

MAX_JOBS = 24  # each takes up to a few MiB
BYTES_AT_ONCE = 16 << 20  # a longer file takes several requests, and its curves fill in meanwhile
MAX_BLOWUPS, MAX_REMARKS, MAX_SNAPSHOTS, TIMED_STEPS = 500, 50, 200, 20

_FIELDS = {
    "step": ("loss", "lr", "images_per_s", "comm_wait_s"),
    "eval": ("loss", *METRICS),
}
_SMOOTHED = ("loss", "images_per_s")
_MARK = ("seq", "step", "rank", "layer", "phase", "kind", "action")


class History:
    def __init__(self, path: Path) -> None:
        self.lock, self._path = threading.Lock(), path
        self._forget()

    def _forget(self) -> None:
        self._offset, self._share_read = 0, 1.0
        self._tracks = {kind: StepSeries(self._path, kind, fields) for kind, fields in _FIELDS.items()}
        self._blowups: deque[Event] = deque(maxlen=MAX_BLOWUPS)
        self._blowup_count = 0
        self._remarks: deque[Event] = deque(maxlen=MAX_REMARKS)
        self._started: Event | None = None
        self._is_starting_up = False  # true until a fleet's first logged step, whose time may include start-up
        self._timed: deque[Event] = deque(maxlen=TIMED_STEPS)
        self._snapshots: dict[int, tuple[int, int]] = {}  # the bytes of a step's `layer_stats`

    def catch_up(self) -> None:
        try:
            size = self._path.stat().st_size
        except FileNotFoundError:  # the job has not started
            size = 0
        if size < self._offset:
            self._forget()
        until = min(size, self._offset + BYTES_AT_ONCE)
        for start, end, event, _ in lines_between(self._path, self._offset, until):
            self._offset = end
            self._take(start, end, event)
        self._share_read = self._offset / size if until <= self._offset < size else 1.0

    def curves(self, low: float, high: float, smooth: int = 1) -> dict[str, Any]:
        """The loss and the pace are also given as means over the last `smooth` steps, if that is above 1."""
        return {
            "step": self._tracks["step"].curves(low, high, dict.fromkeys(_SMOOTHED, smooth) if smooth > 1 else {}),
            "eval": self._tracks["eval"].curves(low, high, {}),
            "read": self._share_read,
            "blowups": list(self._blowups),
            "blowup_count": self._blowup_count,
            "remarks": list(self._remarks),
        }

    def ranks(self) -> dict[str, Any]:
        """Seconds a step, as means over the present fleet's last logged steps. A rank is slow if it was in most."""
        timed = [event for event in self._timed if event.get("images_per_s")]
        fields = ("compute_s", "wait_s", "images_per_s")
        means = {key: np.mean([one[key] for one in timed], 0).tolist() for key in fields if timed and key in timed[0]}
        blamed = Counter(event.get("slow_rank") for event in timed)
        slow_rank = next((rank for rank, times in blamed.items() if 2 * times > len(timed)), None)
        return means | {"read": self._share_read, "started": self._started, "slow_rank": slow_rank}

    def layers(self, step: int | None) -> dict[str, Any]:
        """The `layer_stats` of that step or the nearest; by default, of the last."""
        steps = list(self._snapshots)
        chosen = max(steps, key=lambda own: own if step is None else -abs(own - step), default=None)
        lines = () if chosen is None else lines_between(self._path, *self._snapshots[chosen])
        layers = [line.event for line in lines if line.event.get("type") == "layer_stats"]
        return {"read": self._share_read, "steps": steps, "step": chosen, "layers": layers}

    def _take(self, start: int, end: int, event: Event) -> None:
        kind, step = event.get("type"), event.get("step")
        if kind in ("started", "resumed", "note", "finished", "failed"):
            self._remarks.append(event)
        if kind == "started":
            self._started, self._is_starting_up = event, True
            self._timed.clear()
        if step is None:
            return
        if (standing := undoes_after(event)) is not None:
            for track in self._tracks.values():
                track.go_back_to(standing)
            self._drop_snapshots_after(step)
        if kind in self._tracks:
            self._tracks[kind].add(start, end, event)
            if kind == "step":
                self._timed.extend([] if self._is_starting_up else [event])
                self._is_starting_up = False
        elif kind == "blowup":
            self._blowups.append({key: event.get(key) for key in _MARK})
            self._blowup_count += 1
        elif kind == "layer_stats":
            self._snapshot(step, start, end)

    def _snapshot(self, step: int, start: int, end: int) -> None:
        self._drop_snapshots_after(step)
        self._snapshots[step] = self._snapshots.get(step, (start,))[0], end
        if len(steps := self._snapshots) > MAX_SNAPSHOTS:  # drop the one that leaves the smallest gap
            order = np.array(list(steps))
            del steps[int(order[1 + np.argmin(order[2:] - order[:-2])])]

    def _drop_snapshots_after(self, step: int) -> None:
        while self._snapshots and next(reversed(self._snapshots)) > step:
            self._snapshots.popitem()


class Histories:
    """A cache of the histories of the most recently viewed jobs."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Path, History] = OrderedDict()
        self._lock = threading.Lock()

    @contextmanager
    def of(self, path: Path) -> Iterator[History]:
        """It reads the file, so call it off the event loop."""
        with self._lock:
            history = self._kept[path] = self._kept.get(path) or History(path)
            self._kept.move_to_end(path)
            if len(self._kept) > MAX_JOBS:
                self._kept.popitem(last=False)
        with history.lock:
            history.catch_up()
            yield history
