"""The routes, put together as one application."""

import functools
import socket
from importlib.metadata import version

from fastapi import Depends, FastAPI

from fusefleet.api import problems
from fusefleet.api.auth import require_token, require_token_itself
from fusefleet.api.dashboard.site import add_dashboard
from fusefleet.api.host_check import LOOPBACK, HostCheck
from fusefleet.api.openapi.document import describe
from fusefleet.api.routes import checkpoints, datasets, evaluations, hosts, jobs, metrics, predict, reports, service
from fusefleet.api.routes import worker as external_worker
from fusefleet.api.routes.context import Coordinator
from fusefleet.api.settings import Settings


def create_app(coordinator: Coordinator, settings: Settings, token: str) -> FastAPI:
    app = FastAPI(
        title="fusefleet",
        summary="Train convolutional networks on CPUs.",
        version=version("fusefleet"),
        redirect_slashes=False,  # behind a proxy, we could only guess where to
        docs_url=None,  # FastAPI's own pages run scripts from another site
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.openapi = functools.cache(lambda: describe(app))  # type: ignore[method-assign]
    app.root_path = settings.root_path  # not uvicorn's, which works only if the proxy strips it
    app.state.coordinator, app.state.token = coordinator, token
    own_names = () if settings.host in LOOPBACK else (settings.host, socket.gethostname())
    app.add_middleware(HostCheck, allowed=(*own_names, *settings.allowed_hosts))
    problems.install_handlers(app)
    for module in (jobs, hosts, reports, metrics, checkpoints, evaluations, predict, datasets):
        app.include_router(module.router, prefix="/v1", dependencies=[Depends(require_token)])
    app.include_router(service.router)

    app.state.settings = settings
    app.include_router(external_worker.router, prefix="/v1", dependencies=[Depends(require_token_itself)])
    add_dashboard(app, settings, token)

    return app
