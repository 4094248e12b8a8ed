"""Pictures that a subprocess draws: an evaluation's worst mistakes, which the job caches, and a predicted mask."""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from fusefleet.api.admission.roots import confine
from fusefleet.api.routes.checkpoints import link_checkpoint
from fusefleet.api.routes.context import TheCoordinator, TheRecord, TheRun
from fusefleet.api.routes.evaluations import read_evaluation
from fusefleet.api.routes.predict import model_and_image
from fusefleet.api.storage.versions import trained_spec
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import dump_spec
from fusefleet.system.atomic import replacing

KEPT_BATCHES = 4  # for each job

_DRAW = (sys.executable, "-P", "-m", "fusefleet.trainer.scoring.thumbnails")

router = APIRouter()


@router.get("/jobs/{job_id}/pictures/{name}")
async def pictures(record: TheRecord, run: TheRun, coordinator: TheCoordinator, name: str) -> Response:
    """For each of `worst` in turn, a data URL, or for segmentation an overlay; null if it can no longer be read."""
    evaluation = await run_in_threadpool(read_evaluation, run, name)
    samples = json.dumps([mistake.sample for mistake in evaluation.worst]).encode()
    spec = await run_in_threadpool(trained_spec, record, coordinator.home)
    # Predicted masks depend on the model. If a step is trained again its losses differ, so they are part of the key.
    subject = evaluation.model_dump_json(include={"step", "worst"}).encode() if spec.data.per_pixel else samples
    kept = coordinator.home.job(record.job.id).pictures / f"{hashlib.sha256(subject).hexdigest()}.json"
    with suppress(FileNotFoundError):
        return Response(await run_in_threadpool(kept.read_bytes), media_type="application/json")
    roots = coordinator.access.roots_of(record)
    spec = await run_in_threadpool(lambda: confine(spec, roots, needs_weights=False))
    async with coordinator.subprocesses.folder() as folder:
        (folder / "spec.yaml").write_text(dump_spec(spec), encoding="utf-8")
        (folder / "samples.json").write_bytes(samples)
        if spec.data.per_pixel:
            await run_in_threadpool(link_checkpoint, run, f"step-{evaluation.step}", folder / "model.h5")
        command = *_DRAW, "overlays" if spec.data.per_pixel else "samples", folder
        drawn = await coordinator.subprocesses.run("drawing the samples", command, folder, roots)
    await run_in_threadpool(_keep, kept, drawn)
    return Response(drawn, media_type="application/json")


@router.post("/jobs/{job_id}/overlay")
async def overlay(
    request: Request, record: TheRecord, run: TheRun, coordinator: TheCoordinator, checkpoint: str = "best"
) -> Response:
    """The mask that is predicted for the image in the body."""
    if not record.task.per_pixel:
        raise InputError(f"job {record.job.id} predicts no masks")
    async with model_and_image(request, record, run, coordinator, checkpoint) as image:
        drawn = await coordinator.subprocesses.run("predicting", (*_DRAW, "overlay", image.parent), image.parent)
    return Response(drawn, media_type="application/json")


def _keep(path: Path, drawn: bytes) -> None:
    with suppress(OSError):  # the disk is full, or the job has just been deleted
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(drawn)
        for old in sorted(path.parent.glob("*.json"), key=lambda one: one.stat().st_mtime)[:-KEPT_BATCHES]:
            old.unlink()
