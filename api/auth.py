"""The bearer token: where it comes from, and how a request is checked against it."""

import os
import secrets
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from fusefleet.api.problems import Problem
from fusefleet.configs.errors import InputError

TOKEN_VARIABLE = "FUSEFLEET_TOKEN"
TOKEN_FILE = "token"

_bearer = HTTPBearer(auto_error=False)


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


async def require_token(
    request: Request, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> None:
    given = credentials.credentials if credentials else ""
    if not secrets.compare_digest(given.encode(), request.app.state.token.encode()):
        detail = "the token is wrong" if given else "send the token as `Authorization: Bearer TOKEN`"
        raise Problem(401, "unauthorized", detail, headers={"WWW-Authenticate": "Bearer"})
