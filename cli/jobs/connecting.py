"""The coordinator of a command, and what the command says when that refuses or is away."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NoReturn

import typer

from fusefleet.cli.terminal.printing import complain
from fusefleet.client import ApiError, Client, ClientError, UnreachableError
from fusefleet.configs.errors import InputError

INTERRUPTED = 130  # as a shell reports Ctrl-C


@contextmanager
def connect(server: str | None, token: str | None = None) -> Iterator[Client]:
    try:
        with open_client(server, token) as client, refusals_as_input_errors(client):
            yield client
    except UnreachableError as error:
        leave(f"error: {error}\nStart one with `fusefleet serve`, or name another with --server or FUSEFLEET_SERVER.")
    except ClientError as error:
        leave(f"error: {error}")


def open_client(server: str | None, token: str | None = None) -> Client:
    try:
        return Client(server, token)
    except ValueError as error:
        raise InputError(str(error)) from None


@contextmanager
def refusals_as_input_errors(client: Client) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status == 401:
            raise InputError(
                f"{client.server} needs its token in FUSEFLEET_TOKEN, or from `fusefleet login`; it is unset or wrong"
            ) from None
        if error.status < 500:
            raise InputError(error.detail) from None
        raise


@contextmanager
def on_ctrl_c(message: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        leave(message, INTERRUPTED)


def leave(message: str, status: int = 1) -> NoReturn:
    complain(message)
    raise typer.Exit(status)


def reply_json(reply: Any, **more: Any) -> str:
    """One of the client's types, as the REST API has it."""
    return json.dumps(asdict(reply) | more, default=lambda time: time.isoformat().replace("+00:00", "Z"))
