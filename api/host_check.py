"""Refuses requests that are meant for another host, as a web page's are after it has rebound its name to ours."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fusefleet.api.problems import Problem, problem_response

LOOPBACK = ("localhost", "127.0.0.1", "::1")


class HostCheck:
    """Starlette's own check cannot allow the address that a request came in on, and answers in plain text."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app, self._allowed = app, [host_name(name) for name in (*LOOPBACK, *allowed)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        host, app = host_name(Headers(scope=scope).get("host", "")), self._app
        if host != scope["server"][0] and not any(fnmatchcase(host, pattern) for pattern in self._allowed):
            detail = (
                f"this coordinator does not answer to the host `{host[:255]}`; start it with `--allow-host` for that"
            )
            app = problem_response(Problem(400, "unknown_host", detail))
        await app(scope, receive, send)


def host_name(authority: str) -> str:
    """`Example.org.:8470` is `example.org`, and `[::1]:8470` is `::1`."""
    found = re.fullmatch(r"\[([^\]]+)\](?::\d*)?|([^:]+?)\.?(?::\d*)?", authority)
    return (found[1] or found[2] if found else authority).lower()
