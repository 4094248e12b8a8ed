"""Stands around every request: counts it, logs it, and sees it off at shutdown."""

import asyncio
import logging
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fusefleet.api.monitoring.prometheus import PrometheusMetrics
from fusefleet.api.problems import Problem, problem_response

DRAIN_S = 2  # what replies under way get at shutdown

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Exchange:
    deadline: asyncio.Timeout
    head: Message | None = None

    @property
    def is_event_stream(self) -> bool:
        headers = Headers(raw=self.head["headers"] if self.head else [])
        return headers.get("Content-Type", "").startswith("text/event-stream")


class RequestMiddleware:
    def __init__(self, app: ASGIApp, meters: PrometheusMetrics, token: str) -> None:
        self._app, self._meters, self._token = app, meters, token
        self._open: set[_Exchange] = set()

    def drain(self) -> None:
        """Event streams end now, since their clients know how to go on. Other replies get a moment."""
        now = asyncio.get_running_loop().time()
        for exchange in self._open:
            exchange.deadline.reschedule(now if exchange.is_event_stream else now + DRAIN_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, start = _Exchange(asyncio.timeout(None)), time.perf_counter()

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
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
            if exchange.head is None:
                detail = "the coordinator is shutting down; try again when it is back"
                headers = {"Retry-After": "5", "Connection": "close"}
                await problem_response(Problem(503, "shutting_down", detail, headers))(scope, receive, noting)
            elif exchange.is_event_stream:
                await send({"type": "http.response.body"})
            # Any other is left without its end, so that no client takes half a file or log for the whole.
        finally:
            self._open.discard(exchange)

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "name", "none")
        self._meters.observe(route, status, seconds)
        is_polling = status < 400 and (scope["method"] in ("GET", "HEAD") or route == "take_report")
        level = logging.ERROR if status == 500 else logging.DEBUG if is_polling else logging.INFO
        if log.isEnabledFor(level):
            # Never the query or a header, which can hold a secret; nor a token that was pasted in the wrong place.
            path = quote(scope["path"].replace(self._token, "TOKEN")[:500])
            fields = {"method": scope["method"], "path": path, "route": route, "status": status}
            fields |= {"ms": round(1000 * seconds, 1), "client": (scope.get("client") or [None])[0]}
            log.log(level, "%s %s %d", scope["method"], path, status, extra=fields)
