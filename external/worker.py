"""A rank of an external fleet: claim the job, fetch what it needs, and run it in a folder that is mirrored."""

from fusefleet.trainer import worker  # isort: skip  (first, since it must precede numpy)

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from fusefleet.client.errors import ClientError
from fusefleet.comms.fleet import Fleet
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import dump_spec, validate_spec, with_paths
from fusefleet.external.mirror import Mirror
from fusefleet.external.relay import Relay
from fusefleet.run_folder.folder import Failure, RunFolder
from fusefleet.system.cache_root import cache_root
from fusefleet.trainer.safety.agreement import Refused, all_or_none, refuse_unlike_programs
from fusefleet.trainer.safety.failures import BAD_INPUT, FAILED

_INPUT_KEYS = {"data": "data.path", "weights": "model.weights", "model": "model.file"}


def run_external(server: str, job_id: str, data_root: Path | None) -> int:
    if (fleet := worker.join_fleet()) is None:
        return BAD_INPUT
    try:
        refuse_unlike_programs(fleet)
        with all_or_none(fleet), _as_input_error():
            relay = Relay(server, job_id)
            claim = relay.claim(version("fusefleet"), fleet.size) if fleet.rank == 0 else None
    except Refused as error:
        return _refuse(error, fleet)
    claim = fleet.all_gather(claim)[0]
    relay.join(claim, fleet.rank)

    # Hosts may share a home folder, so each has its own place in it.
    cache = cache_root().absolute()
    place = cache / "external" / f"{job_id}-{fleet.host}"
    folder = place / str(relay.launch)
    run = RunFolder(folder / "run")
    mirror = Mirror(relay, run, fleet, claim["seq"], claim["log_sizes"][fleet.rank])
    try:
        try:
            with all_or_none(fleet), _as_input_error():
                if fleet.local_rank == 0:
                    shutil.rmtree(place, ignore_errors=True)  # what a killed fleet left
                    place.mkdir(mode=0o700, parents=True, exist_ok=True)  # it will hold a copy of the data
                    RunFolder.create(run.path)
            mirror.start_heartbeat()
            with all_or_none(fleet), _as_input_error():
                if fleet.local_rank == 0:
                    _fetch_inputs(folder, claim, relay, data_root, with_run=fleet.rank == 0)
        except Refused as error:
            if fleet.rank == 0:  # another fleet may fare better, so the job goes back to the queue
                failure = Failure(rank=0, code="fleet_unfit", message=str(error))
                relay.report(rank=0, failure=vars(failure))
            status = _refuse(error, fleet)
        else:
            mirror.start_sync()
            status = worker.run_worker(
                folder / "spec.yaml", run.path, resume=True, reason=claim["reason"], on_failure=mirror.end_after_failure
            )
        end = mirror.end_after_failure if status else mirror.end
        mirror.flush() if fleet.rank == 0 else end(for_the_fleet=False)
        fleet.all_gather(None)
        end(for_the_fleet=True)
    except ClientError as error:
        print(f"error: rank {fleet.rank}: {error}", file=sys.stderr)
        if fleet.size > 1:
            fleet.abort(FAILED)
        return FAILED
    fleet.all_gather(None)
    if fleet.local_rank == 0:
        shutil.rmtree(place, ignore_errors=True)
    return status


def _fetch_inputs(folder: Path, claim: dict[str, Any], relay: Relay, data_root: Path | None, *, with_run: bool) -> None:
    inputs, spec = dict(claim["inputs"]), validate_spec(claim["spec"])
    paths = {kind: str(folder / kind / offer["name"]) for kind, offer in inputs.items() if kind != "run"}
    if data_root and (data := inputs.pop("data", None)):
        paths["data"] = str(data_root.absolute() / data["in_root"])
        if not os.path.exists(paths["data"]):
            raise InputError(f"{paths['data']} does not exist; check --data-root, or leave it out to fetch the data")
    if with_run:  # numbering goes on from the coordinator's last event
        (folder / "run" / "events.jsonl").write_text(json.dumps({"seq": claim["seq"]}) + "\n")
    else:
        del inputs["run"]
    for kind, offer in inputs.items():
        for quoted in offer["files"]:
            name = os.fsdecode(unquote_to_bytes(quoted))
            if os.path.isabs(name) or ".." in Path(name).parts:
                raise InputError(f"the coordinator offers the file {quoted}, which lies outside the job's")
            relay.fetch(kind, quoted, folder / kind / name)
    spec = with_paths(spec, {key: paths[kind] for kind, key in _INPUT_KEYS.items() if kind in paths})
    (folder / "spec.yaml").write_text(dump_spec(spec), encoding="utf-8")


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except (ClientError, OSError, ValueError) as error:
        raise InputError(str(error)) from None


def _refuse(error: InputError, fleet: Fleet) -> int:
    if fleet.rank == 0:
        print(f"error: {error}", file=sys.stderr)
    fleet.all_gather(None)
    return BAD_INPUT
