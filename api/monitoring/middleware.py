"""Counts, logs and audits every request, and ends it at shutdown or once its user's access has ended."""

import asyncio
import logging
import re
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fusefleet.api.auth import unauthorized
from fusefleet.api.monitoring.prometheus import PrometheusMetrics
from fusefleet.api.problems import Problem, problem_response
from fusefleet.api.storage.store import Store
from fusefleet.api.users.accounts import TOKEN_PREFIX
from fusefleet.api.users.audit import add_entry
from fusefleet.api.users.gate import is_change

DRAIN_S = 2  # how long unfinished replies may go on at shutdown
REVOKE_S = 0.25
_UNAUDITED = ("validate_job", "take_report", "take_file", "sign_in")
_PERSONAL_TOKEN = re.compile(rf"{TOKEN_PREFIX}[\w-]{{43}}")

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Exchange:
    scope: Scope
    deadline: asyncio.Timeout
    head: Message | None = None
    is_revoked: bool = False

    @property
    def is_event_stream(self) -> bool:
        headers = Headers(raw=self.head["headers"] if self.head else [])
        return headers.get("Content-Type", "").startswith("text/event-stream")


class RequestMiddleware:
    def __init__(self, app: ASGIApp, meters: PrometheusMetrics, store: Store, token: str) -> None:
        self._app, self._meters, self._store, self._token = app, meters, store, token
        self._open: set[_Exchange] = set()

    def drain(self) -> None:
        """Event streams end now, since their clients know how to go on. Other replies get a moment."""
        now = asyncio.get_running_loop().time()
        for exchange in self._open:
            if not exchange.deadline.expired():
                exchange.deadline.reschedule(now if exchange.is_event_stream else now + DRAIN_S)

    async def end_revoked(self) -> None:
        """Runs for as long as the server does. The gate leaves `is_allowed` in each request's scope."""
        while True:
            await asyncio.sleep(REVOKE_S)
            for exchange in self._open:
                if not exchange.deadline.expired() and not exchange.scope.get("is_allowed", lambda: True)():
                    exchange.is_revoked = True
                    exchange.deadline.reschedule(asyncio.get_running_loop().time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, start = _Exchange(scope, asyncio.timeout(None)), time.perf_counter()

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                await self._audit(scope, message["status"])
                exchange.head = message
                self._note(scope, message["status"], time.perf_counter() - start)
            await send(message)

        try:
            async with exchange.deadline:
                self._open.add(exchange)
                await self._app(scope, receive, noting)
        except TimeoutError:
            if not exchange.deadline.expired():
                raise
            if exchange.head is None and exchange.is_revoked:
                await problem_response(unauthorized("your access has just ended"))(scope, receive, noting)
            elif exchange.head is None:
                detail = "the coordinator is shutting down; try again when it is back"
                headers = {"Retry-After": "5", "Connection": "close"}
                await problem_response(Problem(503, "shutting_down", detail, headers))(scope, receive, noting)
            elif exchange.is_event_stream:
                await send({"type": "http.response.body"})
            # Any other reply is left unterminated, so that no client takes half a file or log for the whole.
        finally:
            self._open.discard(exchange)

    async def _audit(self, scope: Scope, status: int) -> None:
        """A route may leave its subject and a detail in the scope's `audit`. By default the subject is in the path."""
        route = getattr(scope.get("route"), "name", "none")
        if status < 300 and is_change(scope["method"], route) and route not in _UNAUDITED and "principal" in scope:
            subject, detail = scope.get("audit") or (next(iter(scope["path_params"].values()), ""), "")
            await run_in_threadpool(add_entry, self._store, scope["principal"].name, route, subject, detail)

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "name", "none")
        self._meters.observe(route, status, seconds)
        is_polling = status < 400 and (scope["method"] in ("GET", "HEAD") or route == "take_report")
        level = logging.ERROR if status == 500 else logging.DEBUG if is_polling else logging.INFO
        if log.isEnabledFor(level):
            # Never the query or a header, which can hold a secret; nor a token that was pasted in the wrong place.
            path = quote(_PERSONAL_TOKEN.sub("TOKEN", scope["path"].replace(self._token, "TOKEN"))[:500])
            fields = {"method": scope["method"], "path": path, "route": route, "status": status}
            fields |= {"ms": round(1000 * seconds, 1), "client": (scope.get("client") or [None])[0]}
            log.log(level, "%s %s %d", scope["method"], path, status, extra=fields)
