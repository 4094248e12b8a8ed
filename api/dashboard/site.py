"""Adds the dashboard to an application: its files, which need no token, and its private routes."""

import functools
import hashlib
import json
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from fusefleet.api.dashboard import job_list, pictures, routes, sign_in
from fusefleet.api.dashboard.history import Histories
from fusefleet.api.problems import Problem
from fusefleet.api.settings import Settings
from fusefleet.api.users.gate import require_user
from fusefleet.configs.tasks import METRICS, TASKS

STATIC = Path(__file__).with_name("static")

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-cache",  # so that no page mixes the files of two releases
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def add_dashboard(app: FastAPI, settings: Settings) -> None:
    app.state.histories = Histories()
    app.include_router(sign_in.router, prefix="/v1/dashboard", include_in_schema=False)
    for module in (routes, job_list, pictures):
        guard = [Depends(require_user)]
        app.include_router(module.router, prefix="/v1/dashboard", dependencies=guard, include_in_schema=False)
    # StaticFiles is not used, since it resolves paths wrongly behind a proxy that strips the root path.
    for path in ("/", "/assets/{name:path}"):
        app.add_api_route(path, _file, methods=["GET", "HEAD"], include_in_schema=False)
    if settings.root_path:  # the page's links are relative, so its own address must end in a slash
        with_slash = f"./{settings.root_path.rpartition('/')[2]}/"
        app.add_api_route("", lambda: RedirectResponse(with_slash), include_in_schema=False)


@functools.cache
def _files() -> dict[str, bytes]:
    tables = {"TASKS": TASKS, "METRICS": METRICS}
    module = "".join(f"export const {name} = {json.dumps(table, default=vars)};\n" for name, table in tables.items())
    stored = {str(path.relative_to(STATIC)): path.read_bytes() for path in STATIC.rglob("*") if path.is_file()}
    return stored | {"tasks.js": module.encode()}


def _file(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if (content := _files().get(name)) is None:
        raise Problem(404, "not_found", "the dashboard has no such file")
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if headers["ETag"] in request.headers.get("If-None-Match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES.get(Path(name).suffix, "text/plain"))
