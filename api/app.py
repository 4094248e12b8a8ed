"""The routes, put together as one application."""

import socket
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI

from fusefleet.api import problems
from fusefleet.api.auth import require_token, require_token_itself
from fusefleet.api.dashboard.site import add_dashboard
from fusefleet.api.hosts import LOOPBACK, HostCheck
from fusefleet.api.routes import checkpoints, datasets, evaluations, hosts, jobs, metrics, predict, reports
from fusefleet.api.routes import worker as external_worker
from fusefleet.api.routes.context import Coordinator
from fusefleet.api.settings import Settings

_ERRORS: dict[int | str, dict[str, Any]] = {
    statuses: {
        "description": "A problem document (RFC 9457).",
        "content": {problems.MEDIA_TYPE: {"schema": problems.ProblemDocument.model_json_schema()}},
    }
    for statuses in ("4XX", "5XX")
}


def create_app(coordinator: Coordinator, settings: Settings, token: str) -> FastAPI:
    app = FastAPI(
        title="fusefleet",
        summary="Train convolutional networks on CPUs.",
        version=version("fusefleet"),
        redirect_slashes=False,  # behind a proxy, we could only guess where to
    )
    app.root_path = settings.root_path  # not uvicorn's, which works only if the proxy strips it
    app.state.coordinator, app.state.token = coordinator, token
    own_names = () if settings.host in LOOPBACK else (settings.host, socket.gethostname())
    app.add_middleware(HostCheck, allowed=(*own_names, *settings.allowed_hosts))
    problems.install_handlers(app)
    for module in (jobs, hosts, reports, metrics, checkpoints, evaluations, predict, datasets):
        app.include_router(module.router, prefix="/v1", dependencies=[Depends(require_token)], responses=_ERRORS)

    app.state.settings = settings
    app.include_router(external_worker.router, prefix="/v1", dependencies=[Depends(require_token_itself)])
    add_dashboard(app, settings, token)

    @app.get("/healthz", tags=["health"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app
