"""Links that sign in, sessions, and tickets for downloads."""

import socket
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, Query, Request
from starlette.concurrency import run_in_threadpool

from fusefleet.api.auth import bearer
from fusefleet.api.dashboard.sessions import CODE_S, Sessions
from fusefleet.api.host_check import host_name
from fusefleet.api.routes.context import Me, TheCoordinator
from fusefleet.api.settings import Settings
from fusefleet.api.users.gate import forbidden, require_token_itself, require_user

_DOWNLOAD = r"^/v1/jobs/\w+/(checkpoints/[\w-]+|metrics|logs)\?\w+=\w+$"

router = APIRouter()


async def _sessions(request: Request) -> Sessions:
    return request.app.state.sessions


_Sessions = Annotated[Sessions, Depends(_sessions)]


def first_link(url: str, settings: Settings) -> str:
    """The dashboard's URL. Any sign-in code goes in the fragment, which browsers never send, so no proxy logs it."""
    parts = urlsplit(url)
    if parts.hostname in ("0.0.0.0", "::"):  # a wildcard address, which a browser cannot open
        names = [name for name in map(host_name, settings.allowed_hosts) if not set(name) & set("*?[:")]
        host = (names[0] if names else socket.gethostname()) if settings.tls_cert else "localhost"
        url = f"{parts.scheme}://{host}:{parts.port}"
    return f"{url}{settings.root_path}/" + (f"#code={settings.sign_in_code}" if settings.sign_in_code else "")


@router.post("/codes", dependencies=[Depends(require_token_itself)])
def new_code(me: Me, sessions: _Sessions) -> dict[str, str | int]:
    return {"code": sessions.new_code(me.token_id), "seconds": CODE_S}


@router.post("/session")
async def sign_in(request: Request, sessions: _Sessions, coordinator: TheCoordinator) -> dict[str, str]:
    """The bearer is a token or a code. A session cannot make another, or signing out would not end it."""
    gate, given = request.app.state.gate, bearer(request)
    who = gate.admit(
        request,
        given,
        lambda: coordinator.access.accounts.authenticate(given) or gate.holder(sessions.redeem(given)),
        "this is neither the token nor a code that is still good",
    )
    if who.job:
        raise forbidden(f"this token can only give job {who.job} to an external fleet")
    return {"session": await run_in_threadpool(sessions.new_session, who.token_id)}


@router.delete("/session", status_code=204, dependencies=[Depends(require_user)])
def sign_out(request: Request, sessions: _Sessions) -> None:
    sessions.end_session(bearer(request))


@router.post("/tickets", dependencies=[Depends(require_user)])
def new_ticket(
    target: Annotated[str, Query(pattern=_DOWNLOAD)], request: Request, me: Me, sessions: _Sessions
) -> dict[str, str]:
    """A browser streams a file to disk only from a plain link, which can carry no header."""
    return {"url": f"{target}&ticket={sessions.new_ticket(bearer(request), me.token_id, target)}"}
