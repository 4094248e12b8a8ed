"""The bearer token: where it comes from, and how a request is checked against it."""

import os
import secrets
from pathlib import Path

from fastapi import Request

from fusefleet.api.children import TOKEN_VARIABLE
from fusefleet.api.problems import Problem
from fusefleet.configs.errors import InputError

TOKEN_FILE = "token"


def load_token(home: Path) -> str:
    """The environment's token, else the one kept in `home`, which is made on first use."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        if not (token.isascii() and token.isprintable()):
            raise InputError(f"{TOKEN_VARIABLE} must be printable ASCII, since it travels in an HTTP header")
        return token
    path = home / TOKEN_FILE
    # The mode is set as the file is made, so there is no moment at which others can open it.
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        path.chmod(0o600)
        if not (token := file.read().strip()):
            token = secrets.token_hex(32)
            file.write(token + "\n")
    return token


def bearer(request: Request) -> str:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""


def is_token(request: Request, given: str) -> bool:
    return secrets.compare_digest(given.encode(), request.app.state.token.encode())


def unauthorized(detail: str) -> Problem:
    return Problem(401, "unauthorized", detail, headers={"WWW-Authenticate": "Bearer"})


async def require_token_itself(request: Request) -> None:
    """For what a browser has no business with: a fleet's routes, and making links that sign in."""
    if not is_token(request, given := bearer(request)):
        raise unauthorized("the token is wrong" if given else "send the token as `Authorization: Bearer TOKEN`")


async def require_token(request: Request) -> None:
    """A dashboard's session will do as well, and so will a ticket for this very download."""
    given, sessions = bearer(request), request.app.state.sessions
    if is_token(request, given) or sessions.is_session(given):
        return
    query, has_ticket, ticket = request.url.query.rpartition("&ticket=")
    if given or not has_ticket:
        return await require_token_itself(request)
    path = request.url.path.removeprefix(f"{request.app.root_path}/").removeprefix("/")  # or a proxy has done so
    if request.method not in ("GET", "HEAD") or not sessions.is_ticket(ticket, f"/{path}?{query}"):
        raise unauthorized("this download's link has expired; start it again from the dashboard")
