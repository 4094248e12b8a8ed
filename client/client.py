"""One method for each of the coordinator's routes."""

import hashlib
import os
import secrets
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from fusefleet.client.errors import ApiError, ClientError
from fusefleet.client.packing import Body, Source
from fusefleet.client.types import Checkpoint, Dataset, Job

DEFAULT_SERVER = "http://127.0.0.1:8470"
_POLL_SECONDS = 0.25

Document = str | Mapping[str, Any] | BaseModel


class Client:
    """A connection to a coordinator. `server` and `token` default to FUSEFLEET_SERVER and FUSEFLEET_TOKEN.

    `ca_file`, or else SSL_CERT_FILE, holds the authority that signed a private coordinator's TLS certificate.

    with Client() as client:
        job = client.wait(client.submit(Path("spec.yaml").read_text()).id)
        client.download(job.id, "best", "best.h5")
    """

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        timeout: float = 60.0,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self.server = server or os.environ.get("FUSEFLEET_SERVER") or DEFAULT_SERVER
        url = _parse_server(self.server)
        token = (token or os.environ.get("FUSEFLEET_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):  # httpx's own complaint would quote the token
            raise ValueError("the token must be printable ASCII")
        ca_file = ca_file or (os.environ.get("SSL_CERT_FILE") if url.scheme == "https" else None)
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=timeout,
            verify=_trusting(ca_file) if ca_file else True,
            # A site's HTTP_PROXY cannot reach this machine's loopback, and has no business with the token.
            trust_env=url.host not in ("127.0.0.1", "::1", "localhost"),
        )
        self._patient = httpx.Timeout(timeout, read=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(self, spec: Document, *, idempotency_key: str | None = None) -> Job:
        """Queue a job, given as YAML or JSON text, a mapping or a `JobSpec`. Waits while its data is checked.

        Sent again with the same `idempotency_key`, it returns the same job.
        """
        headers = {} if idempotency_key is None else {"Idempotency-Key": idempotency_key}
        return Job.model_validate(self._send("/v1/jobs", spec, headers))

    def validate(self, spec: Document) -> dict[str, Any]:
        """Make every check that `submit` would, and return the job's layers, steps, fleet and memory."""
        return self._send("/v1/jobs/validate", spec, {})

    def jobs(self) -> Iterator[Job]:
        """Every job, newest first."""
        return map(Job.model_validate, self._items("/v1/jobs", "cursor"))

    def job(self, job_id: str) -> Job:
        return Job.model_validate(self._json("GET", _route(job_id)))

    def cancel(self, job_id: str) -> Job:
        """Ask a job to stop. A running one saves a checkpoint first, so `wait` for it."""
        return Job.model_validate(self._json("POST", _route(job_id, "cancel")))

    def pause(self, job_id: str) -> Job:
        """Ask a job to save a checkpoint and free its cores; `wait` for it."""
        return Job.model_validate(self._json("POST", _route(job_id, "pause")))

    def resume(self, job_id: str, changes: Document | None = None) -> Job:
        """Queue a stopped job again. `changes` is a part of a spec, such as `{"train": {"epochs": 20}}`."""
        return Job.model_validate(self._send(_route(job_id, "resume"), changes or {}, {}))

    def delete(self, job_id: str) -> None:
        """Forget a queued or stopped job, and remove its files."""
        with self._stream("DELETE", _route(job_id), timeout=self._patient):
            pass

    def wait(self, job_id: str, *, timeout: float | None = None) -> Job:
        """The job once it has stopped, well or badly. Raises `TimeoutError` after `timeout` seconds."""
        start = time.monotonic()
        while not (job := self.job(job_id)).stopped:
            if timeout is not None and time.monotonic() - start >= timeout:
                raise TimeoutError(f"job {job_id} is still {job.state} after {timeout:g} s")
            time.sleep(_POLL_SECONDS)
        return job

    def events(self, job_id: str, *, after: int = 0) -> list[dict[str, Any]]:
        """The events so far whose `seq` is greater than `after`."""
        return list(self._items(_route(job_id, "events"), "after", str(after)))

    def blowups(self, job_id: str) -> list[dict[str, Any]]:
        return list(self._items(_route(job_id, "blowups"), "after"))

    def logs(self, job_id: str, *, rank: int = 0, follow: bool = False) -> Iterator[str]:
        """The lines of a rank's log; with `follow`, as they come, until the job stops."""
        params = {"rank": rank, "follow": follow}
        timeout = self._patient if follow else self._http.timeout
        with self._stream("GET", _route(job_id, "logs"), params=params, timeout=timeout) as response:
            yield from response.iter_lines()

    def checkpoints(self, job_id: str) -> list[Checkpoint]:
        """The checkpoints that are kept, oldest first."""
        return [Checkpoint.model_validate(item) for item in self._items(_route(job_id, "checkpoints"), "cursor")]

    def download(self, job_id: str, name: str, to: str | os.PathLike[str], *, format: str | None = None) -> Path:
        """Save the checkpoint `step-N`, `latest` or `best`. The file appears whole and verified, or not at all.

        `format` may be `onnx`, `safetensors` or `text`.
        """
        options: dict[str, Any] = {"params": {"format": format}, "timeout": self._patient} if format else {}
        path = Path(to)
        partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        digest = hashlib.sha256()
        try:
            with (
                self._stream("GET", _route(job_id, "checkpoints", name), **options) as response,
                partial.open("xb") as file,
            ):
                for chunk in response.iter_bytes():
                    digest.update(chunk)
                    file.write(chunk)
                file.flush()
                os.fsync(file.fileno())
            # The ETag is the SHA-256 of the very file that was sent, wherever `latest` has moved to since.
            expected = response.headers.get("ETag", "").removeprefix("W/").strip('"')
            if digest.hexdigest() != expected:
                raise ClientError(
                    f"checkpoint {name} of job {job_id} arrived damaged: "
                    f"its SHA-256 is {digest.hexdigest()}, not {expected}"
                )
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return path

    def predict(
        self, job_id: str, image: str | os.PathLike[str] | bytes, *, checkpoint: str = "best", top: int | None = None
    ) -> dict[str, Any]:
        """The `label` and `scores` of an image file, or of its bytes; for segmentation, also its `mask`."""
        params: dict[str, Any] = {"checkpoint": checkpoint} | ({"top": top} if top else {})
        if not isinstance(image, bytes):
            params["path"], image = os.fsencode(image).decode(errors="replace"), Path(image).read_bytes()
        return self._json("POST", _route(job_id, "predict"), content=image, params=params, timeout=self._patient)

    def upload(
        self, name: str, source: Source | Body, *, progress: Callable[[int, int], None] | None = None
    ) -> Dataset:
        """Stream a folder, an archive, or an HDF5, NPZ or safetensors file. `progress` gets the bytes sent, and all."""
        body = source if isinstance(source, Body) else Body(source)
        if (size := body.size) > (limit := self._json("GET", "/v1/datasets")["max_bytes"]):
            raise ApiError(413, "too_large", f"{name} is {size:,} bytes, but {self.server} takes at most {limit:,}")
        digest = hashlib.sha256()

        def chunks() -> Iterator[bytes]:
            sent = 0
            for chunk in filter(None, body):
                digest.update(chunk)
                yield chunk
                if progress:
                    progress(sent := sent + len(chunk), size)

        options = {"content": chunks(), "headers": {"Content-Length": str(size)}, "timeout": self._patient}
        dataset = Dataset.model_validate(self._json("PUT", f"/v1/datasets/{quote(name, safe='')}", **options))
        if dataset.sha256 != digest.hexdigest():
            raise ClientError(f"{name} arrived damaged; upload it again")
        return dataset

    def datasets(self) -> list[Dataset]:
        return [Dataset.model_validate(item) for item in self._items("/v1/datasets", "cursor")]

    def delete_dataset(self, name: str) -> None:
        with self._stream("DELETE", f"/v1/datasets/{quote(name, safe='')}", timeout=self._patient):
            pass

    def _send(self, route: str, document: Document, headers: dict[str, str]) -> Any:
        if isinstance(document, BaseModel):
            document = document.model_dump(mode="json", exclude_none=True)
        if isinstance(document, str):
            headers = headers | {"Content-Type": "application/yaml"}
            return self._json("POST", route, content=document, headers=headers, timeout=self._patient)
        return self._json("POST", route, json=dict(document), headers=headers, timeout=self._patient)

    def _items(self, route: str, cursor_name: str, cursor: str | None = None) -> Iterator[dict[str, Any]]:
        while True:
            page = self._json("GET", route, params={cursor_name: cursor} if cursor else {})
            yield from page["items"]
            if (cursor := page["next"]) is None:
                return

    def _json(self, method: str, route: str, **options: Any) -> Any:
        with self._stream(method, route, **options) as response:
            response.read()
        try:
            return response.json()
        except ValueError:
            raise ClientError(f"{self.server} is not a fusefleet coordinator: its reply is not JSON") from None

    @contextmanager
    def _stream(self, method: str, route: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, route, **options) as response:
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except httpx.RequestError as error:
            raise ClientError(f"no answer from the coordinator at {self.server}: {error}") from error


def _parse_server(server: str) -> httpx.URL:
    try:
        url = httpx.URL(server)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(f"{server!r} is not a coordinator's address, which looks like {DEFAULT_SERVER}")
    return url


def _trusting(ca_file: str | os.PathLike[str]) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=os.fspath(ca_file))
    except OSError as error:
        raise ValueError(f"cannot read certificates from {ca_file}: {error.strerror}") from None


def _route(*parts: str) -> str:
    return "/v1/jobs/" + "/".join(quote(part, safe="") for part in parts)


def _refusal(response: httpx.Response) -> ApiError:
    response.read()
    try:
        problem = response.json()
        return ApiError(response.status_code, problem["code"], problem["detail"])
    except (ValueError, KeyError, TypeError):  # a proxy's own error page, say
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
        return ApiError(response.status_code, "unknown", detail)
