"""The routes, put together as one application."""

import functools
import socket
from importlib.metadata import version

from fastapi import Depends, FastAPI

from fusefleet.api import problems
from fusefleet.api.dashboard.sessions import Sessions
from fusefleet.api.dashboard.site import add_dashboard
from fusefleet.api.host_check import LOOPBACK, HostCheck
from fusefleet.api.openapi.document import describe
from fusefleet.api.routes import (
    checkpoints,
    datasets,
    evaluations,
    hosts,
    jobs,
    metrics,
    predict,
    reports,
    service,
    sharing,
    sweeps,
    users,
)
from fusefleet.api.routes import worker as external_worker
from fusefleet.api.routes.context import Coordinator
from fusefleet.api.settings import Settings
from fusefleet.api.users.gate import Gate, require_user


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
    app.state.coordinator = coordinator
    app.state.sessions = Sessions(token, settings.home / "sessions.json", settings.sign_in_code)
    app.state.gate = Gate(coordinator.access.accounts, app.state.sessions, settings.limits)
    own_names = () if settings.host in LOOPBACK else (settings.host, socket.gethostname())
    app.add_middleware(HostCheck, allowed=(*own_names, *settings.allowed_hosts))
    problems.install_handlers(app)
    for module in (jobs, hosts, reports, metrics, checkpoints, evaluations, predict, datasets, sweeps, sharing):
        app.include_router(module.router, prefix="/v1", dependencies=[Depends(require_user)])
    for module in (users, external_worker):  # each of their routes names its own guard
        app.include_router(module.router, prefix="/v1")
    app.include_router(service.router)
    add_dashboard(app, settings)
    return app
