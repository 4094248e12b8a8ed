"""Requests to a coordinator: where it is, what its refusals become, and when to try again."""

import os
import random
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import httpx

from fusefleet.client.errors import ApiError, ClientError, UnreachableError
from fusefleet.client.local import LOOPBACK, local_coordinator

T = TypeVar("T")

DEFAULT_SERVER = "http://127.0.0.1:8470"
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 5.0


def is_transient(error: ClientError) -> bool:
    """Whether the same request may fare better later. The coordinator's own 504 says that a check takes too long."""
    if isinstance(error, ApiError):
        return error.status in (429, 502, 503) or (error.status, error.code) == (504, "unknown")
    return isinstance(error, UnreachableError)


class Backoff:
    """Pauses that double, for as long as failures follow each other with no progress between them."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self.progressed()

    def progressed(self) -> None:
        self._since: float | None = None
        self._pause = FIRST_PAUSE_S

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallows an error that is worth another attempt, and pauses."""
        try:
            yield
        except ClientError as error:
            self._since = self._since or time.monotonic()
            left = self._since + self._connection.retry_seconds - time.monotonic()
            if left <= 0 or not is_transient(error) or not self._connection._was_reached:
                raise
            self.pause(left)

    def pause(self, at_most: float = LONGEST_PAUSE_S) -> None:
        time.sleep(min(self._pause * random.uniform(0.5, 1), at_most))  # so that clients do not return all at once
        self._pause = min(2 * self._pause, LONGEST_PAUSE_S)


class Connection:
    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        timeout: float = 60.0,
        retry_seconds: float = 30.0,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        server, token = server or os.environ.get("FUSEFLEET_SERVER"), token or os.environ.get("FUSEFLEET_TOKEN")
        if not (server and token) and (local := local_coordinator(server)):
            server, token = local[0], token or local[1]
        self.server, self.retry_seconds = server or DEFAULT_SERVER, retry_seconds
        url, token = _parse_server(self.server), (token or "").strip()
        if not (token.isascii() and token.isprintable()):  # httpx's own complaint would quote the token
            raise ValueError("the token must be printable ASCII")
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=timeout,
            verify=_trusting(url, ca_file),
            # A site's HTTP_PROXY cannot reach this machine's loopback, and has no business with the token.
            trust_env=url.host not in LOOPBACK,
        )
        self._patient = httpx.Timeout(timeout, read=None)
        self._was_reached = False  # until then a failure is likely a wrong address, which waiting will not mend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def _retrying(self, call: Callable[[bool], T]) -> T:
        """`call` is told whether an earlier attempt may have been carried out."""
        backoff, is_repeat = Backoff(self), False
        while True:
            with backoff.attempt():
                return call(is_repeat)
            is_repeat = True

    def _ask(self, method: str, route: str, **options: Any) -> Any:
        """For a request that is harmless to repeat."""
        return self._retrying(lambda _: self._json(method, route, **options))

    def _json(self, method: str, route: str, **options: Any) -> Any:
        with self._stream(method, route, **options) as response:
            response.read()
        try:
            return None if response.status_code == 204 else response.json()
        except ValueError:
            raise ClientError(f"{self.server} is not a fusefleet coordinator: its reply is not JSON") from None

    @contextmanager
    def _stream(self, method: str, route: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, route, **options) as response:
                self._was_reached = True
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except httpx.RequestError as error:
            self._was_reached |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
            raise UnreachableError(f"no answer from the coordinator at {self.server}: {error}") from error


def sign_in_link(connection: Connection) -> tuple[str, int]:
    """And the seconds that it lasts. No method of the client, since the dashboard's routes are private."""
    reply = connection._ask("POST", "/v1/dashboard/codes")
    return f"{connection.server.rstrip('/')}/#code={reply['code']}", reply["seconds"]


def _parse_server(server: str) -> httpx.URL:
    try:
        url = httpx.URL(server)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(f"{server!r} is not a coordinator's address, which looks like {DEFAULT_SERVER}")
    return url


def _trusting(url: httpx.URL, ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext | bool:
    if url.scheme == "http":  # trust nobody, and save loading the authorities
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not (ca_file := ca_file or os.environ.get("SSL_CERT_FILE")):
        return True
    try:
        return ssl.create_default_context(cafile=os.fspath(ca_file))
    except OSError as error:
        raise ValueError(f"cannot read certificates from {ca_file}: {error.strerror}") from None


def _refusal(response: httpx.Response) -> ApiError:
    response.read()
    try:
        problem = response.json()
        return ApiError(response.status_code, problem["code"], problem["detail"], problem.get("errors") or ())
    except (ValueError, KeyError, TypeError):  # a proxy's own error page, say
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
        return ApiError(response.status_code, "unknown", detail)
