"""A job's model, tried on one image."""

import base64
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from fusefleet.api.children import FUSEFLEET
from fusefleet.api.problems import Problem
from fusefleet.api.routes.bodies import save_body
from fusefleet.api.routes.checkpoints import link_checkpoint
from fusefleet.api.routes.context import Coordinator, TheCoordinator, TheRecord, TheRun
from fusefleet.api.storage.record import Record
from fusefleet.checkpoints.format import read_spec
from fusefleet.configs.errors import InputError
from fusefleet.run_folder.folder import RunFolder

MAX_IMAGE_BYTES, MAX_SCAN_BYTES = 64 << 20, 1 << 30
_SCANS = {b"\x1f\x8b": ".nii.gz", b"NRRD": ".nrrd", b"II": ".tif", b"MM": ".tif"}
_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"II", b"MM", b"BM", b"RIFF", b"GIF8", b"P4", b"P5", b"P6")

router = APIRouter(tags=["checkpoints"])


class Prediction(BaseModel):
    path: str = Field(description="The `path` of the query.")
    label: str | None = Field(default=None, description="The likeliest class, or a mask's commonest.")
    labels: list[str] | None = Field(default=None, description="For multilabel: those that reach their thresholds.")
    scores: dict[str, float] | None = Field(
        default=None, description="Probabilities, highest first; for a mask, shares of its pixels."
    )
    values: dict[str, float] | None = Field(default=None, description="For regression: each target, in its own unit.")
    features: list[float] | None = Field(default=None, description="If asked for: the input of the last layer.")
    explanation: str | None = Field(default=None, description="If asked for: a PNG of the activation map, in base64.")
    mask: str | None = Field(
        default=None, description="In base64: a PNG with the masks' values; of a scan, a file of its own format."
    )


@router.post("/jobs/{job_id}/predict", response_model_exclude_none=True)
async def predict(
    request: Request,
    record: TheRecord,
    run: TheRun,
    coordinator: TheCoordinator,
    checkpoint: Annotated[str, Query(description="`step-N`, `latest` or `best`.")] = "best",
    top: Annotated[int | None, Query(ge=1, lt=2**31, description="Give only the highest scores.")] = None,
    path: Annotated[str, Query(max_length=4096, description="What to call the image in the answer.")] = "image",
    tta: Annotated[bool | None, Query(description="Average over mirror images. By default as `train.tta`.")] = None,
    features: Annotated[bool, Query(description="Also give the input of the last layer.")] = False,
    explain: Annotated[bool, Query(description="Also draw what the model looks at.")] = False,
) -> Prediction:
    """The body is a JPEG, PNG, TIFF, BMP, WebP, GIF or PNM file. Each request starts a process, which takes seconds.

    For a model of volumes, it is a scan in NIfTI, NRRD, MetaImage or TIFF.
    """
    async with model_and_image(request, record, run, coordinator, checkpoint) as image:
        folder = image.parent
        command: list[str | Path] = [*FUSEFLEET, "predict", folder / "model.h5", image, "--json"]
        command += ["--top", str(top)] if top else []
        command += ["--out", folder / "out"] if record.task.per_pixel or explain else []
        flags = {"--tta": tta, "--no-tta": tta is False, "--features": features, "--explain": explain}
        command += [flag for flag, is_on in flags.items() if is_on]
        line = json.loads(await coordinator.subprocesses.run("predicting", command, folder)) | {"path": path}
        for picture in line.keys() & {"mask", "explanation"}:
            file = folder / "out" / (image.name if image.suffix else "image.png")
            line[picture] = base64.b64encode(file.read_bytes()).decode()
    return Prediction(**line)


@asynccontextmanager
async def model_and_image(
    request: Request, record: Record, run: RunFolder, coordinator: Coordinator, checkpoint: str
) -> AsyncIterator[Path]:
    """Saves the request's body as a file in a scratch folder, beside the checkpoint as `model.h5`."""
    if not await run_in_threadpool(run.list_checkpoints):
        raise Problem(409, "wrong_state", f"job {record.job.id} is {record.job.state}, and has no checkpoint yet")
    async with coordinator.subprocesses.folder() as folder:
        await run_in_threadpool(link_checkpoint, run, checkpoint, folder / "model.h5")
        takes_scans = (await run_in_threadpool(read_spec, folder / "model.h5")).data.volumes
        what, most = ("a scan", MAX_SCAN_BYTES) if takes_scans else ("an image", MAX_IMAGE_BYTES)
        await save_body(request, image := folder / "image", most, f"{what} may be at most {most >> 20} MiB")
        with image.open("rb") as file:
            start = file.read(4096)
        if takes_scans:
            image = image.rename(image.with_name(f"image{_ending_of_scan(start)}"))
        elif not start.startswith(_SIGNATURES):  # which saves starting a process
            raise InputError("the file should be a JPEG, PNG, TIFF, BMP, WebP, GIF or PNM image")
        yield image


def _ending_of_scan(start: bytes) -> str:
    """The file ending for a scan. None of these endings lets the scan's header refer to another file."""
    if ending := next((ending for magic, ending in _SCANS.items() if start.startswith(magic)), None):
        return ending
    if start[344:347] == b"n+1" or start[4:7] == b"n+2":
        return ".nii"
    if b"NDims" in start:
        return ".mha"
    raise InputError("the file should be a whole scan in NIfTI, NRRD, MetaImage or TIFF")
