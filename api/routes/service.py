"""The routes outside `/v1`, which are about the coordinator itself."""

import functools
import json
from typing import Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from fusefleet.api.openapi.page import POLICY, reference_page
from fusefleet.api.routes.context import Me, TheCoordinator
from fusefleet.api.users.gate import require_user
from fusefleet.configs.schema import spec_schema

router = APIRouter(tags=["service"])


class Health(BaseModel):
    status: Literal["ok"]


@router.get("/healthz")
async def get_health() -> Health:
    """Answers for as long as the coordinator does."""
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse, dependencies=[Depends(require_user)])
def get_metrics(me: Me, coordinator: TheCoordinator) -> Response:
    """Jobs, hosts and requests, in Prometheus's text format."""
    return Response(coordinator.meters.text(me), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/spec.schema.json", response_model=dict[str, Any])
def get_spec_schema() -> Response:
    """The JSON Schema of a job's spec, for editors."""
    return Response(_schema_text(), media_type="application/json")


@functools.cache
def _schema_text() -> str:
    return json.dumps(spec_schema())


@router.get("/docs", include_in_schema=False)
def get_docs(request: Request) -> Response:
    page = reference_page(request.app.openapi(), request.app.root_path)
    return HTMLResponse(page, headers={"Content-Security-Policy": POLICY})
