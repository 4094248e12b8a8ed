"""Requests to a coordinator: where it is, what its refusals become, and when to try again."""

import os
import random
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar
from urllib.parse import quote

import httpx

from fusefleet.client.errors import ApiError, ClientError, UnreachableError
from fusefleet.client.local import LOOPBACK, local_certificate, local_coordinator
from fusefleet.client.logins import saved_login
from fusefleet.client.parsing import from_reply
from fusefleet.client.specs import spec_body
from fusefleet.configs.replies import Job, Sweep

if TYPE_CHECKING:
    from fusefleet.configs.spec import JobSpec

T = TypeVar("T")
Stoppable = TypeVar("Stoppable", Job, Sweep)
Document: TypeAlias = "str | bytes | os.PathLike[str] | Mapping[str, Any] | JobSpec"

DEFAULT_SERVER = "http://127.0.0.1:8470"
POLL_S = 0.25
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 5.0


def is_transient(error: ClientError) -> bool:
    """Whether the same request may fare better later. The coordinator's own 504 says that a check takes too long."""
    if isinstance(error, ApiError):
        return error.status in (429, 502, 503) or (error.status, error.code) == (504, "unknown")
    return isinstance(error, UnreachableError)


class Backoff:
    """Pauses that double, for as long as failures follow each other with no progress between them."""

    def __init__(self, connection: "Connection", *, only_if_refused: bool = False) -> None:
        self._connection, self._only_if_refused = connection, only_if_refused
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
            is_refused, asked = isinstance(error, ApiError) and error.status == 429, getattr(error, "retry_after", 0)
            if left <= 0 or not is_transient(error) or not self._connection._was_reached:
                raise
            if (is_refused and asked > left) or (self._only_if_refused and not is_refused):
                raise
            if is_refused:
                time.sleep(asked)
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
        if not (server and token) and (local := saved_login(server) or local_coordinator(server)):
            server, token = local[0], token or local[1]
        self.server, self.retry_seconds = server or DEFAULT_SERVER, retry_seconds
        url, token = _parse_server(self.server), (token or "").strip()
        if not (token.isascii() and token.isprintable()):  # httpx's own complaint would quote the token
            raise ValueError("the token must be printable ASCII")
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=timeout,
            verify=_tls_context(url, ca_file),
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

    def _once(self, method: str, route: str, **options: Any) -> Any:
        """For a request that is unsafe to repeat. It is retried only after a 429, which says that nothing was done."""
        backoff = Backoff(self, only_if_refused=True)
        while True:
            with backoff.attempt():
                return self._json(method, route, **options)

    def _delete(self, route: str) -> Mapping[str, str]:
        """The reply's headers."""

        def attempt(is_repeat: bool) -> Mapping[str, str]:
            try:
                with self._stream("DELETE", route, timeout=self._patient) as response:
                    return response.headers
            except ApiError as error:
                if is_repeat and error.code == "not_found":
                    return {}
                raise

        return self._retrying(attempt)

    def _with(self, document: Document, headers: dict[str, str]) -> dict[str, Any]:
        """The options of a request whose body is a spec, or a part of one."""
        kind, text = spec_body(document)
        return {"content": text, "headers": headers | {"Content-Type": f"application/{kind}"}, "timeout": self._patient}

    def _items(self, route: str, cursor_name: str, **params: Any) -> Iterator[dict[str, Any]]:
        while True:
            page = self._ask("GET", route, params=params)
            yield from page["items"]
            if page["next"] is None:
                return
            params[cursor_name] = page["next"]

    def _listed(self, kind: type[T], route: str, **params: Any) -> Iterator[T]:
        return (from_reply(kind, item) for item in self._items(route, "cursor", **params))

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


def wait_until_stopped(fetch: Callable[[], Stoppable], what: str, timeout: float | None) -> Stoppable:
    start = time.monotonic()
    while not (now := fetch()).stopped:
        if timeout is not None and time.monotonic() - start >= timeout:
            raise TimeoutError(f"{what} is still {now.state} after {timeout:g} s")
        time.sleep(POLL_S)
    return now


def segment(text: str) -> str:
    """Quotes text as one segment of a URL's path, so that even `..` cannot lead to another route."""
    return quote(os.fsencode(text), safe="").replace(".", "%2E")


def key_header(idempotency_key: str | None) -> dict[str, str]:
    key = os.urandom(16).hex() if idempotency_key is None else idempotency_key
    if not (key.isascii() and key.isprintable() and key == key.strip()):
        raise ValueError("an idempotency key must be printable ASCII, with no space at either end")
    return {"Idempotency-Key": key}


def sign_in_link(connection: Connection) -> tuple[str, int]:
    """The link, and the seconds that it lasts. It is no method of `Client`, as the dashboard's routes are private."""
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


def _tls_context(url: httpx.URL, ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext | bool:
    if url.scheme == "https" and ca_file is None and (own := local_certificate(str(url))):
        # It is issued for the machine's public name, and not for loopback. So it is trusted as that very certificate.
        context = ssl.create_default_context(cafile=own)
        context.check_hostname, context.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
        return context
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
        error = ApiError(response.status_code, problem["code"], problem["detail"], problem.get("errors") or ())
    except (ValueError, KeyError, TypeError):  # a proxy's own error page, say
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
        error = ApiError(response.status_code, "unknown", detail)
    if (seconds := response.headers.get("Retry-After", "")).isdecimal():
        error.retry_after = int(seconds[:9])
    return error
