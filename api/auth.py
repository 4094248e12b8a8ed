"""The coordinator's own token, and the bearer of a request. `users/gate.py` checks it."""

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


def unauthorized(detail: str) -> Problem:
    return Problem(401, "unauthorized", detail, headers={"WWW-Authenticate": "Bearer"})
