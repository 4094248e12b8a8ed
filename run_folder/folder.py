"""The run folder: all that a fleet and its coordinator say to each other. `docs/files.md` describes it."""

import secrets
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from fusefleet.configs.errors import InputError
from fusefleet.configs.events import Event, Failed
from fusefleet.configs.replies import Stop
from fusefleet.run_folder.checkpoint_store import CheckpointStore
from fusefleet.run_folder.event_log import Record, append_event, lines_after
from fusefleet.system.strict_json import read_json, write_json

_STOPS: tuple[Stop, ...] = ("cancel", "pause")  # the stronger first
_FOLDERS = ("checkpoints", "logs", "ranks")
_RESERVE_BYTES = 1 << 15


@dataclass(frozen=True, kw_only=True)
class RankStatus:
    """A rank's heartbeat. `done` of `total` is its progress within `phase`."""

    rank: int
    host: str
    pid: int
    phase: str
    done: int = 0
    total: int = 0
    step: int = 0
    total_steps: int = 0
    beat: int = 0  # grows while the process runs at all
    work: int = 0  # grows while it gets anything done
    waiting: bool = False  # for the other ranks
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class Failure:
    rank: int
    code: str
    message: str
    repeats: bool = False  # a restart would fail in the same way
    time: float = field(default_factory=time.time)


_Report = TypeVar("_Report", RankStatus, Failure)


class RunFolder(CheckpointStore):
    """Holds no state but the path, so any number of processes can have one. Reading a missing folder finds nothing."""

    @classmethod
    def create(cls, path: Path, *, resume: bool = False) -> Self:
        """The folder must be new or empty; with `resume`, it may be an earlier run's."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in path.iterdir()} - set(_STOPS)
            run = cls(path)
            is_run = {"events.jsonl", "lock"} & names or run.stored_steps() or names <= set(_FOLDERS)
            if names and not (resume and is_run):
                advice = "add --resume to go on with the run in it, or " if is_run else "it holds no run, so "
                raise InputError(f"{path} is not empty; {advice}choose a new or empty folder")
            for name in _FOLDERS:
                (path / name).mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the run folder {path}: {error.strerror}") from None
        return run

    def discard(self, *, keep_folder: bool) -> None:
        """Take back what was made for a run that then did not start."""
        for path in (*self.path.glob("logs/rank-*.log"), *self._rank_files(), self.path / "lock", self.splits_path):
            path.unlink(missing_ok=True)
        for name in _FOLDERS:
            (self.path / name).rmdir()
        if not keep_folder:
            self.path.rmdir()

    # Events and logs

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    def append_event(self, event: Event) -> int:
        return append_event(self.events, event)

    def read_events(self, after: int = 0, limit: int | None = None) -> list[Record]:
        return [line.event for line in lines_after(self.events, after, limit)]

    def log_path(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    @property
    def splits_path(self) -> Path:
        return self.path / "splits.csv"

    def write_timeline(self, trace: dict[str, Any]) -> None:
        write_json(self.path / "timeline.json", trace, durable=False)

    # From the coordinator to the fleet

    def request_stop(self, how: Stop) -> None:
        """It may come before the fleet has made the folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / how).touch()

    def stop_request(self) -> Stop | None:
        return next((how for how in _STOPS if (self.path / how).exists()), None)

    def clear_for_launch(self, *, keep_requests: bool = False) -> None:
        """Forget the last fleet's requests, failures and heartbeats. Call it only while no fleet runs here."""
        requests = [] if keep_requests else [self.path / how for how in _STOPS]
        for path in (*requests, *self._rank_files()):
            path.unlink(missing_ok=True)

    # From each rank to the coordinator, and to the other ranks

    def register_process(self, rank: int) -> Path:
        """A file of this process's own. Once it has gone, the folder has been cleared for a later launch."""
        (path := self.path / "ranks" / f"member-{rank}-{secrets.token_hex(4)}").touch()
        return path

    def write_status(self, status: RankStatus) -> None:
        write_json(self.path / "ranks" / f"status-{status.rank}.json", asdict(status), durable=False)

    def read_statuses(self) -> list[RankStatus]:
        """In order of rank."""
        return sorted(self._from_ranks("status", RankStatus), key=lambda status: status.rank)

    def reserve_disk_space(self) -> None:
        """Set some space aside, so that a full disk can still be reported."""
        (self.path / "ranks" / "reserve").write_bytes(b"\xff" * _RESERVE_BYTES)

    def release_disk_space(self) -> bool:
        """True for the first caller alone."""
        try:
            (self.path / "ranks" / "reserve").unlink()
        except OSError:
            return False
        return True

    def write_failure(self, failure: Failure) -> None:
        write_json(self.path / "ranks" / f"failure-{failure.rank}.json", asdict(failure), durable=True)

    def record_failure(self, failure: Failure, step: int) -> None:
        """Any rank may call this, or several at once. Only the first appends the `failed` event."""
        is_first = self.release_disk_space()
        self.write_failure(failure)
        if is_first:
            self.append_event(Failed(step=step, message=failure.message))

    def read_failure(self) -> Failure | None:
        """The earliest, since the other ranks' failures tend to follow from it."""
        return min(self._from_ranks("failure", Failure), key=lambda failure: (failure.time, failure.rank), default=None)

    def _rank_files(self) -> list[Path]:
        patterns = ("status-*.json", "failure-*.json", "member-*", "reserve", ".*.partial")
        return [path for pattern in patterns for path in (self.path / "ranks").glob(pattern)]

    def _from_ranks(self, name: str, kind: type[_Report]) -> list[_Report]:
        return [kind(**entry) for path in self.path.glob(f"ranks/{name}-*.json") if (entry := read_json(path))]
