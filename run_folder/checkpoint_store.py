"""A run folder's checkpoints and their index: saving, listing, verifying and pruning.

The files are the truth. The index lists those that readers may rely on, so an entry is made after its file and removed
before it; a resume mends whatever a crash left between the two.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fusefleet.checkpoints.format import CheckpointData, read_checkpoint, read_spec, write_checkpoint
from fusefleet.checkpoints.run_state import Rollbacks
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.safety import CheckpointSpec, ranking_key
from fusefleet.configs.spec import JobSpec
from fusefleet.system.atomic import remove_partial_files, sync_folder
from fusefleet.system.strict_json import read_json, write_json

_NAME = re.compile(r"step-([0-9]{1,18})")


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    name: str  # step-N
    step: int
    size: int
    sha256: str
    score: float | None  # by `best_by`, higher being better; None without an evaluation
    path: Path
    best_by: str = "accuracy"
    epoch: int | None = None  # the one that it ends
    loss: float | None = None  # of the evaluation that gave the score
    tie_break: str = "earlier"


_INDEX = TypeAdapter(list[CheckpointInfo])


@dataclass(frozen=True)
class CheckpointStore:
    path: Path  # the run folder

    # For any reader

    def list_checkpoints(self) -> list[CheckpointInfo]:
        """The completely written checkpoints, oldest first."""
        try:
            entries = read_json(self.path / "checkpoints.json")
            listed = _INDEX.validate_python([entry | {"path": self._file(entry["step"])} for entry in entries])
        except (ValidationError, TypeError, KeyError):  # missing or damaged; a resume makes it again
            return []
        return sorted((info for info in listed if info.path.exists()), key=lambda info: info.step)

    def find_checkpoint(self, name: str) -> CheckpointInfo | None:
        """`name` is `latest`, `best` or `step-N`."""
        listed = self.list_checkpoints()
        if listed and name in ("latest", "best"):
            return _best(listed) if name == "best" else listed[-1]
        numbered = _NAME.fullmatch(name)
        return next((info for info in listed if numbered and info.step == int(numbered[1])), None)

    def stored_steps(self) -> list[int]:
        """The steps of the checkpoint files on disk, whether the index lists them or not."""
        found = (_NAME.fullmatch(path.stem) for path in (self.path / "checkpoints").glob("step-*.h5"))
        return sorted({int(name[1]) for name in found if name and self._file(int(name[1])).exists()})

    def load_checkpoint(self, step: int) -> CheckpointData:
        """Read and verify it. A damaged one is an InputError that names it."""
        path, listed = self._file(step), self.find_checkpoint(f"step-{step}")
        sha256 = _sha256(path) if listed else None  # first, so that a failed read is an OSError and not damage
        checkpoint = read_checkpoint(path)
        if checkpoint.step != step or (listed and listed.sha256 != sha256):
            raise InputError(f"{path} is damaged: it is not the file that was saved")
        return checkpoint

    def stored_spec(self) -> JobSpec | None:
        """The spec of the latest readable checkpoint. Damage is ignored here, since loading a checkpoint reports it."""
        for step in reversed(self.stored_steps()):
            with suppress(InputError, OSError):
                return read_spec(self._file(step))
        return None

    def evaluation_path(self, step: int) -> Path:
        return self.path / "evaluations" / f"step-{step}.json"

    def read_rollbacks(self) -> Rollbacks:
        try:
            return TypeAdapter(Rollbacks).validate_python(read_json(self.path / "rollback.json"))
        except ValidationError:
            return Rollbacks()

    # For the one writer

    def save_checkpoint(
        self, checkpoint: CheckpointData, progress: Callable[[], None] = lambda: None
    ) -> CheckpointInfo:
        """Write it, then prune. The caller reports the event."""
        policy, path, listed = checkpoint.spec.checkpoint, self._file(checkpoint.step), self.list_checkpoints()
        others = [info for info in listed if info.step != checkpoint.step]
        if others != listed:
            self._write_index(others)
        remove_partial_files(path.parent)
        try:
            write_checkpoint(path, checkpoint, progress)
        except OSError:
            if others != listed:
                self._write_index(listed)  # the step's earlier file is untouched
            raise
        progress()
        saved = self._describe(checkpoint, policy)
        listed = sorted([*others, saved], key=lambda info: info.step)
        kept = _to_keep(listed, policy, checkpoint.run_state.last_safe_step(checkpoint.step))
        self._write_index([info for info in listed if info in kept])
        for info in listed:
            if info not in kept:
                self._delete(info.step)
        return saved

    def save_evaluation(self, step: int, details: Mapping[str, Any]) -> None:
        """Saves an evaluation, which is kept for as long as that step's checkpoint."""
        write_json(self.evaluation_path(step), details, durable=True)

    def install(self, source: Path, name: str) -> None:
        """Take in a file of a run folder that this one mirrors. An index prunes what it does not list."""
        target = self.path / name
        target.parent.mkdir(exist_ok=True)
        source.replace(target)
        sync_folder(target.parent)
        if name == "checkpoints.json" and (listed := {info.step for info in self.list_checkpoints()}):
            for step in set(self.stored_steps()) - listed:
                self._delete(step)

    def roll_back(self, rollbacks: Rollbacks, policy: CheckpointSpec) -> None:
        """The record comes first, so that a resume can finish what a crash interrupts."""
        write_json(self.path / "rollback.json", asdict(rollbacks), durable=True)
        self.resume_from(rollbacks.target, policy)

    def resume_from(self, step: int | None, policy: CheckpointSpec) -> None:
        """Leave exactly the whole checkpoints up to `step` listed. None is for a run that starts afresh."""
        for folder in (self.path, self.path / "checkpoints", self.path / "evaluations"):
            remove_partial_files(folder)
        if step is None:
            (self.path / "rollback.json").unlink(missing_ok=True)
            return
        judged_by = policy.best_by, policy.tie_break
        known = {info.step: info for info in self.list_checkpoints() if (info.best_by, info.tie_break) == judged_by}
        if known:
            del known[_best(list(known.values())).step]  # verify the best again, as it is never pruned
        listed, undone, damaged = [], [], []
        for stored in self.stored_steps():
            try:
                if stored > step:
                    undone.append(self.load_checkpoint(stored).step)
                else:
                    listed.append(known.get(stored) or self._describe(self.load_checkpoint(stored), policy))
            except InputError:
                damaged.append(self._file(stored))
        for path in damaged:  # before the new index is written, as only the old one may reveal the damage
            path.replace(path.with_suffix(".damaged"))
        self._write_index(listed)
        for stored in undone:
            self._delete(stored)

    def delete_checkpoints(self) -> None:
        if steps := self.stored_steps():
            self._write_index([])
        for step in steps:
            self._delete(step)

    def _delete(self, step: int) -> None:
        self.evaluation_path(step).unlink(missing_ok=True)
        self._file(step).unlink(missing_ok=True)  # whoever has it open can still read it to the end

    def _describe(self, checkpoint: CheckpointData, policy: CheckpointSpec) -> CheckpointInfo:
        path, score = self._file(checkpoint.step), policy.score(checkpoint.metrics)
        return CheckpointInfo(
            name=path.stem,
            step=checkpoint.step,
            size=path.stat().st_size,
            sha256=_sha256(path),
            score=score,
            path=path,
            best_by=policy.best_by,
            epoch=checkpoint.run_state.epoch,
            loss=None if score is None else checkpoint.metrics.get("loss"),
            tie_break=policy.tie_break,
        )

    def _write_index(self, listed: list[CheckpointInfo]) -> None:
        entries = [{key: value for key, value in asdict(info).items() if key != "path"} for info in listed]
        write_json(self.path / "checkpoints.json", entries, durable=True)

    def _file(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}.h5"


def _to_keep(listed: list[CheckpointInfo], policy: CheckpointSpec, last_safe_step: int | None) -> set[CheckpointInfo]:
    kept = {*listed[-policy.keep_last :], _best(listed)}
    if policy.keep_every:
        kept.update(info for info in listed if info.epoch and info.epoch % policy.keep_every == 0)
    if last_safe_step is not None:  # one to roll back to, and one for a repeat
        kept.update([info for info in listed if info.step <= last_safe_step][-2:])
    return kept


def _best(listed: list[CheckpointInfo]) -> CheckpointInfo:
    """With no evaluation, the latest is the best guess."""
    scored = [info for info in listed if info.score is not None]
    return max(scored, key=lambda info: ranking_key(info.score or 0.0, info.loss, info.tie_break), default=listed[-1])


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
