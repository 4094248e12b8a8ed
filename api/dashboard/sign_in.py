"""Links that sign in, sessions, and tickets for downloads."""

import socket
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, Query, Request

from fusefleet.api.auth import bearer, is_token, require_token, require_token_itself, unauthorized
from fusefleet.api.dashboard.sessions import CODE_S, Sessions
from fusefleet.api.host_check import host_name
from fusefleet.api.settings import Settings

_DOWNLOAD = r"^/v1/jobs/\w+/(checkpoints/[\w-]+|metrics|logs)\?\w+=\w+$"

router = APIRouter()


async def _passes(request: Request) -> Sessions:
    return request.app.state.sessions


_Passes = Annotated[Sessions, Depends(_passes)]


def first_link(url: str, settings: Settings) -> str:
    """With `settings.sign_in_code`, if any. Browsers send no fragment, so the code reaches no proxy's log."""
    parts = urlsplit(url)
    if parts.hostname in ("0.0.0.0", "::"):  # an address to listen on, and none to go to
        names = [name for name in map(host_name, settings.allowed_hosts) if not set(name) & set("*?[:")]
        host = (names[0] if names else socket.gethostname()) if settings.tls_cert else "localhost"
        url = f"{parts.scheme}://{host}:{parts.port}"
    return f"{url}{settings.root_path}/" + (f"#code={settings.sign_in_code}" if settings.sign_in_code else "")


@router.post("/codes", dependencies=[Depends(require_token_itself)])
def new_code(sessions: _Passes) -> dict[str, str | int]:
    return {"code": sessions.new_code(), "seconds": CODE_S}


@router.post("/session")
def sign_in(request: Request, sessions: _Passes) -> dict[str, str]:
    """The bearer is the token or a code. A session cannot make another, or signing out would not end it."""
    if not (is_token(request, given := bearer(request)) or sessions.redeem(given)):
        raise unauthorized("this is neither the token nor a code that is still good")
    return {"session": sessions.new_session()}


@router.delete("/session", status_code=204, dependencies=[Depends(require_token)])
def sign_out(request: Request, sessions: _Passes) -> None:
    sessions.end_session(bearer(request))


@router.post("/tickets", dependencies=[Depends(require_token)])
def new_ticket(target: Annotated[str, Query(pattern=_DOWNLOAD)], request: Request, sessions: _Passes) -> dict[str, str]:
    """A browser streams a file to disk only from a plain link, which can carry no header."""
    return {"url": f"{target}&ticket={sessions.new_ticket(bearer(request), target)}"}
