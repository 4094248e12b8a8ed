"""The routes, put together as one application."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI

from fusefleet.api import problems
from fusefleet.api.auth import require_token
from fusefleet.api.routes import checkpoints, jobs, reports
from fusefleet.api.routes.context import Coordinator

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "description": "A problem document (RFC 9457).",
        "content": {problems.MEDIA_TYPE: {"schema": problems.ProblemDocument.model_json_schema()}},
    }
}


def create_app(coordinator: Coordinator, token: str) -> FastAPI:
    app = FastAPI(title="fusefleet", summary="Train convolutional networks on CPUs.", version=version("fusefleet"))
    app.state.coordinator, app.state.token = coordinator, token
    problems.install_handlers(app)
    for module in (jobs, reports, checkpoints):
        app.include_router(module.router, prefix="/v1", dependencies=[Depends(require_token)], responses=_ERRORS)

    @app.get("/healthz", tags=["health"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app
