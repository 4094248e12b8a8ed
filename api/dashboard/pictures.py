"""Pictures of an evaluation's worst mistakes. An errand draws them all at once, and the job keeps them."""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from fusefleet.api.admission.roots import confine
from fusefleet.api.routes.context import TheCoordinator, TheRecord, TheRun
from fusefleet.api.routes.evaluations import read_evaluation
from fusefleet.api.storage.versions import trained_spec
from fusefleet.checkpoints.atomic import replacing
from fusefleet.configs.spec import dump_spec

KEPT_BATCHES = 4  # for each job

router = APIRouter()


@router.get("/jobs/{job_id}/pictures/{name}")
async def pictures(
    request: Request, record: TheRecord, run: TheRun, coordinator: TheCoordinator, name: str
) -> Response:
    """For each of `worst` in turn, a data URL, or null if it can no longer be read."""
    evaluation = await run_in_threadpool(read_evaluation, run, name)
    samples = json.dumps([mistake.sample for mistake in evaluation.worst]).encode()
    spec = await run_in_threadpool(trained_spec, record, coordinator.home)
    kept = coordinator.home.job(record.job.id).pictures / f"{hashlib.sha256(samples).hexdigest()}.json"
    with suppress(FileNotFoundError):
        return Response(await run_in_threadpool(kept.read_bytes), media_type="application/json")
    roots = request.app.state.settings.data_roots
    spec = await run_in_threadpool(lambda: confine(spec, roots, needs_weights=False))
    async with coordinator.errands.folder() as folder:
        (folder / "spec.yaml").write_text(dump_spec(spec), encoding="utf-8")
        (folder / "samples.json").write_bytes(samples)
        command = sys.executable, "-P", "-m", "fusefleet.trainer.scoring.thumbnails", folder
        drawn = await coordinator.errands.run("drawing the samples", command, folder)
    await run_in_threadpool(_keep, kept, drawn)
    return Response(drawn, media_type="application/json")


def _keep(path: Path, drawn: bytes) -> None:
    with suppress(OSError):  # the disk is full, or the job has just been deleted
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(drawn)
        for old in sorted(path.parent.glob("*.json"), key=lambda one: one.stat().st_mtime)[:-KEPT_BATCHES]:
            old.unlink()
