"""Metrics for other tools."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from fusefleet.api.routes.context import TheRecord, TheRun
from fusefleet.api.storage import history

router = APIRouter(tags=["reports"])


@router.get(
    "/jobs/{job_id}/metrics",
    response_class=Response,
    responses={200: {"content": {"text/csv": {}, "application/octet-stream": {}}}},
)
async def download_metrics(
    record: TheRecord,
    run: TheRun,
    format: Annotated[Literal["csv", "tensorboard"], Query(description="A table, or an event file.")] = "csv",
) -> StreamingResponse:
    """The loss, rate, speed and scores of each logged step, without the steps that a restart or a rollback undid."""
    job, table = record.job, history.rows(run.events)
    if format == "csv":
        chunks, media_type, name = history.as_csv(table), "text/csv", f"{job.id}-metrics.csv"
    else:
        start = job.created_at.timestamp()
        chunks, media_type = history.as_tensorboard(table, start), "application/octet-stream"
        name = f"events.out.tfevents.{int(start)}.{job.id}"  # TensorBoard reads only files so named
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(chunks, media_type=media_type, headers=headers)
