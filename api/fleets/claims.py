"""How an external fleet claims a job, and gets its files. It shares no disk with us.

A claim gives the fleet the number of its launch. Once the job has stopped or another fleet has claimed it, whatever
comes under that number is refused.
"""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from fusefleet.api.admission.roots import confine, for_workers
from fusefleet.api.fleets.exit_causes import ExitCause
from fusefleet.api.fleets.next_state import decide_state
from fusefleet.api.fleets.observer import with_events, with_statuses
from fusefleet.api.problems import Problem
from fusefleet.api.storage.home import Home, JobFolder
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.versions import held_spec, without_versions
from fusefleet.configs.data_paths import is_table
from fusefleet.configs.data_roots import is_inside, real_path
from fusefleet.configs.replies import State
from fusefleet.configs.spec import JobSpec
from fusefleet.run_folder.folder import RunFolder
from fusefleet.system.atomic import remove_partial_files
from fusefleet.system.strict_json import read_json, write_json

SILENT_S = 10.0  # after this, a fleet may be replaced, and a job that is asked to stop does not wait for it
LOST = ExitCause("fleet_lost", "the fleet has fallen silent")


def claimed(record: Record, ranks: int, folder: JobFolder, inputs: dict[str, list[str]], token_digest: str) -> Record:
    """The job, given to a new fleet. Call it under the scheduler's lock."""
    job = record.job
    if job.stopped or job.stopping:
        raise Problem(
            409, "wrong_state", f"job {job.id} is {'stopping' if job.stopping else job.state}; resume it first"
        )
    record = with_events(record, folder.run)
    if job.state is not State.QUEUED:
        if time.time() - heard_at(folder) < SILENT_S:
            raise Problem(409, "in_use", f"another fleet is running job {job.id}; stop that one first")
        record = decide_state(record, None, replace(LOST, message=f"{LOST.message}, and was replaced"), sys.maxsize)
        if record.job.stopped:  # it had finished, after all
            return record
    RunFolder.create(folder.out, resume=True).clear_for_launch()
    remove_partial_files(folder.out)  # uploads that a killed coordinator left
    (folder.out / "lock").touch()  # marks it as a run's
    write_json(folder.path / "inputs.json", inputs, durable=True)
    record = record.replace(
        launch=record.launch + 1, launcher_kind="external", ranks=ranks, cpus=(), memory=0, last_word=None
    )
    record = record.replace(fleet_tokens=dict([*record.fleet_tokens.items(), (str(record.launch), token_digest)][-4:]))
    started_at = job.started_at or datetime.now(UTC)
    return with_statuses(record.with_job(state=State.STARTING, started_at=started_at, waiting_for=None), [])


def require_current(record: Record, launch: int) -> None:
    if record.launch != launch or record.job.state not in (State.STARTING, State.RUNNING):
        now = record.job.state if record.job.stopped or record.job.state is State.QUEUED else "another fleet's"
        raise Problem(409, "replaced", f"this fleet no longer has job {record.job.id}, which is now {now}")


def ended_mark(folder: JobFolder, launch: int) -> Path:
    return folder.path / f"ended-{launch}"


def heard_at(folder: JobFolder) -> float:
    """When the fleet last reported. The time is by the coordinator's clock, since it writes these files."""
    times = [0.0]
    for path in (folder.path / "inputs.json", *folder.out.glob("ranks/status-*.json")):
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    return max(times)


def describe_inputs(record: Record, home: Home, roots: Sequence[Path]) -> tuple[JobSpec, dict[str, Any]]:
    """The spec, and for each of its inputs: the folder that holds it, its name there, and its files."""
    folder = home.job(record.job.id)
    is_fresh = not folder.run.list_checkpoints()
    spec = for_workers(confine(held_spec(record.job, home), roots, needs_weights=is_fresh), folder)
    inputs = {}
    if spec.data.path:
        data, named = Path(spec.data.path), Path(without_versions(spec, home)[0].data.path or "")
        is_manifest = is_table(data)  # its images lie beside it
        around = (root for root in (*map(real_path, roots), home.datasets) if named.is_relative_to(root))
        in_root = str(named.relative_to(next(around, named.parent)))
        inputs["data"] = _offer(data, [data.parent if is_manifest else data]) | {"in_root": in_root}
    if spec.model.weights and not spec.model.weights.startswith("hf:"):
        weights = Path(spec.model.weights)
        inputs["weights"] = _offer(weights, [weights, weights.with_name("config.json")] if is_fresh else [])
    if spec.model.file:
        inputs["model"] = _offer(Path(spec.model.file), [Path(spec.model.file)] if is_fresh else [])
    return spec, inputs


def input_file(folder: JobFolder, kind: str, quoted: str, roots: Sequence[Path]) -> Path:
    top, *parts = (read_json(folder.path / "inputs.json") or {}).get(kind) or [None]
    name = os.fsdecode(unquote_to_bytes(quoted))
    if top and "\0" not in name and ".." not in Path(name).parts and any(map(Path(top, name).is_relative_to, parts)):
        path = real_path(Path(top, name))
        is_allowed = is_inside(path, map(real_path, roots))
        if (is_allowed or path == real_path(folder.weights)) and os.path.isfile(path):
            return path
    raise Problem(404, "not_found", f"this job's {kind} has no file {quoted}")


def _offer(path: Path, parts: list[Path]) -> dict[str, Any]:
    """The files' names are percent-encoded, since they need not be UTF-8."""
    files = [quote(bytes(file.relative_to(path.parent))) for part in parts for file in _files(part)]
    return {"within": list(map(str, (path.parent, *parts))), "name": path.name, "files": files}


def _files(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Lists a folder once for each link to it, as a local fleet would see it. Only a loop of links is cut."""
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path) and (real := real_path(path)) not in above:
        with suppress(PermissionError):  # such as `lost+found`
            for entry in path.iterdir():
                yield from _files(entry, (*above, real))
