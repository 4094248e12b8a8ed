"""The run folder: all that a fleet and its coordinator say to each other. `docs/files.md` describes it."""

import hashlib
import json
import re
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from fusefleet.checkpoints.atomic import remove_partial_files, replacing
from fusefleet.checkpoints.event_log import Record, append_event, read_events
from fusefleet.checkpoints.format import Checkpoint, write_checkpoint
from fusefleet.checkpoints.strict_json import to_json
from fusefleet.configs.errors import InputError
from fusefleet.configs.events import Event

Stop = Literal["pause", "cancel"]
_STOPS: tuple[Stop, ...] = ("cancel", "pause")  # the stronger first


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    name: str  # step-N
    step: int
    size: int
    sha256: str
    score: float | None  # by the spec's `best_by`, higher being better; None without an evaluation
    path: Path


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
    repeats: bool = False  # a restart would only meet the same mistake
    time: float = field(default_factory=time.time)


@dataclass(frozen=True)
class RunFolder:
    """Holds no state but the path, so any number of processes can have one. Reading a missing folder finds nothing."""

    path: Path

    @classmethod
    def create(cls, path: Path) -> Self:
        try:
            path.mkdir(parents=True, exist_ok=True)
            if any(entry.name not in _STOPS for entry in path.iterdir()):
                raise InputError(f"{path} is not empty; choose a new or empty folder for this run")
            for name in ("checkpoints", "logs", "ranks"):
                (path / name).mkdir()
        except OSError as error:
            raise InputError(f"cannot make the run folder {path}: {error.strerror}") from None
        return cls(path)

    # Events and logs

    def append_event(self, event: Event) -> int:
        return append_event(self.path / "events.jsonl", event)

    def read_events(self, after: int = 0, limit: int | None = None) -> list[Record]:
        return read_events(self.path / "events.jsonl", after, limit)

    def log_path(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    # Checkpoints

    def save_checkpoint(self, checkpoint: Checkpoint) -> CheckpointInfo:
        """Write it, then drop all but the best and the last `keep_last`. The caller reports the event."""
        policy, name = checkpoint.spec.checkpoint, f"step-{checkpoint.step}"
        path = self._checkpoint_path(name)
        remove_partial_files(path.parent)
        write_checkpoint(path, checkpoint)
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        score = checkpoint.metrics.get(policy.best_by)
        if score is not None and policy.best_by == "loss":
            score = -score
        size = path.stat().st_size
        saved = CheckpointInfo(name=name, step=checkpoint.step, size=size, sha256=sha256, score=score, path=path)
        self._write_index([*(info for info in self.list_checkpoints() if info.step != saved.step), saved])
        self._prune(policy.keep_last)
        return saved

    def list_checkpoints(self) -> list[CheckpointInfo]:
        """The whole ones, oldest first."""
        entries = _read_json(self.path / "checkpoints.json") or []
        listed = (CheckpointInfo(**entry, path=self._checkpoint_path(entry["name"])) for entry in entries)
        return sorted((info for info in listed if info.path.exists()), key=lambda info: info.step)

    def find_checkpoint(self, name: str) -> CheckpointInfo | None:
        """`name` is `latest`, `best` or `step-N`."""
        listed = self.list_checkpoints()
        if listed and name in ("latest", "best"):
            return _best(listed) if name == "best" else listed[-1]
        numbered = re.fullmatch(r"step-([0-9]{1,18})", name)
        return next((info for info in listed if numbered and info.step == int(numbered[1])), None)

    def _prune(self, keep_last: int) -> None:
        listed = self.list_checkpoints()
        dropped = [info for info in listed[:-keep_last] if info != _best(listed)]
        if dropped:
            self._write_index([info for info in listed if info not in dropped])
        for info in dropped:
            info.path.unlink(missing_ok=True)  # whoever has it open can still read it to the end

    def _write_index(self, listed: list[CheckpointInfo]) -> None:
        entries = [{key: value for key, value in asdict(info).items() if key != "path"} for info in listed]
        _write_json(self.path / "checkpoints.json", entries, durable=True)

    def _checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.h5"

    # From the coordinator to rank 0

    def request_stop(self, how: Stop) -> None:
        """It may come before the fleet has made the folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / how).touch()

    def stop_request(self) -> Stop | None:
        return next((how for how in _STOPS if (self.path / how).exists()), None)

    def clear_for_launch(self) -> None:
        """Forget the last fleet's requests, failures and heartbeats. Call it only while no fleet runs here."""
        for path in (*(self.path / how for how in _STOPS), *(self.path / "ranks").glob("*")):
            path.unlink(missing_ok=True)

    def request_cancel(self) -> None:
        self.request_stop("cancel")

    def cancel_requested(self) -> bool:
        return self.stop_request() == "cancel"

    # From each rank to the coordinator

    def write_status(self, status: RankStatus) -> None:
        _write_json(self.path / "ranks" / f"status-{status.rank}.json", asdict(status), durable=False)

    def read_statuses(self) -> list[RankStatus]:
        """In order of rank."""
        return sorted((RankStatus(**entry) for entry in self._from_ranks("status")), key=lambda status: status.rank)

    def write_failure(self, failure: Failure) -> None:
        _write_json(self.path / "ranks" / f"failure-{failure.rank}.json", asdict(failure), durable=True)

    def read_failure(self) -> Failure | None:
        """The earliest, since the other ranks' failures tend to follow from it."""
        failures = [Failure(**entry) for entry in self._from_ranks("failure")]
        return min(failures, key=lambda failure: (failure.time, failure.rank), default=None)

    def _from_ranks(self, kind: str) -> list[dict[str, Any]]:
        return [entry for path in (self.path / "ranks").glob(f"{kind}-*.json") if (entry := _read_json(path))]


def _best(listed: list[CheckpointInfo]) -> CheckpointInfo:
    """A tie goes to the earlier. With no evaluation, the latest is the best guess."""
    scored = [info for info in listed if info.score is not None]
    return max(scored, key=lambda info: info.score or 0.0, default=listed[-1])


def _write_json(path: Path, value: Any, *, durable: bool) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path, durable=durable) as file:
        file.write(to_json(value).encode())


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):  # a power cut can leave a status file empty
        return None
