"""One method for each of the coordinator's routes."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import httpx

from fusefleet.client.connection import Backoff, Document, key_header, segment, wait_until_stopped
from fusefleet.client.downloads import Partial
from fusefleet.client.errors import ApiError, ClientError
from fusefleet.client.packing import Body, Source
from fusefleet.client.parsing import Event, from_reply
from fusefleet.client.sweeps import SweepCalls
from fusefleet.client.users import UserCalls
from fusefleet.configs.replies import Checkpoint, Dataset, Job
from fusefleet.system.text import encodable

_SILENCE_SECONDS = 50.0  # a live stream of events has a keep-alive every 15

Format = Literal["hdf5", "onnx", "onnx_any_size", "safetensors", "text"]
OnProgress = Callable[[int, int], None]  # the bytes that have been moved, and all of them


class Client(SweepCalls, UserCalls):
    """A connection to a coordinator.

    `server` and `token` default to FUSEFLEET_SERVER and FUSEFLEET_TOKEN, then to what `fusefleet login` saved, and then
    to those of a coordinator on this machine with the default home. A call that is cut off is tried again for
    `retry_seconds`, and is never carried out twice. `ca_file`, or else SSL_CERT_FILE, holds the authority that signed a
    private TLS certificate.

    with Client() as client:
        job = client.wait(client.submit(Path("spec.yaml").read_text()).id)
        client.download(job.id, "best", "best.h5")
    """

    def submit(self, spec: Document, *, idempotency_key: str | None = None) -> Job:
        """Queue a job, given as YAML or JSON text, a file's `Path`, a mapping or a `JobSpec`.

        Waits while its data is checked. Called again with the same `idempotency_key`, it returns the same job.
        Without one, each call has its own.
        """
        return from_reply(Job, self._ask("POST", "/v1/jobs", **self._with(spec, key_header(idempotency_key))))

    def validate(self, spec: Document) -> dict[str, Any]:
        """Make every check that `submit` would, and return the job's layers, steps, fleet and memory."""
        return self._ask("POST", "/v1/jobs/validate", **self._with(spec, {}))

    def jobs(self, *states: str) -> Iterator[Job]:
        """Every job, or those in one of `states`, newest first."""
        return self._listed(Job, "/v1/jobs", state=states)

    def job(self, job_id: str) -> Job:
        return from_reply(Job, self._ask("GET", _route(job_id)))

    def cancel(self, job_id: str) -> Job:
        """Ask a job to stop. A running one saves a checkpoint first, so `wait` for it."""
        return from_reply(Job, self._ask("POST", _route(job_id, "cancel")))

    def pause(self, job_id: str) -> Job:
        """Ask a job to save a checkpoint and free its cores; `wait` for it."""
        return from_reply(Job, self._ask("POST", _route(job_id, "pause")))

    def resume(self, job_id: str, changes: "Document | None" = None) -> Job:
        """Queue a stopped job again. `changes` is a part of a spec, such as `{"train": {"epochs": 20}}`."""
        before = self.job(job_id)

        def if_resumed() -> Job | None:
            now = self.job(job_id)
            return now if before.stopped and now.finished_at != before.finished_at else None

        def attempt(is_repeat: bool) -> Job:
            if is_repeat and (job := if_resumed()):
                return job
            try:
                return from_reply(Job, self._json("POST", _route(job_id, "resume"), **self._with(changes or {}, {})))
            except ApiError as error:  # the earlier attempt may have been still under way
                if is_repeat and error.status == 409 and (job := if_resumed()):
                    return job
                raise

        return self._retrying(attempt)

    def delete(self, job_id: str) -> None:
        """Forget a queued or stopped job, and remove its files."""
        self._delete(_route(job_id))

    def wait(self, job_id: str, *, timeout: float | None = None) -> Job:
        """The job once it has stopped, well or badly. Raises `TimeoutError` after `timeout` seconds."""
        return wait_until_stopped(lambda: self.job(job_id), f"job {job_id}", timeout)

    def events(self, job_id: str, *, after: int = 0, limit: int | None = None) -> list[Event]:
        """The events so far whose `seq` is greater than `after`, or the first `limit` of them."""
        items = self._items(_route(job_id, "events"), "after", after=after, limit=min(limit or 1000, 1000))
        return list(itertools.islice(items, limit))

    def stream_events(self, job_id: str, *, after: int = 0) -> Iterator[Event]:
        """Those events and then each new one, once and in order, until the job stops."""
        backoff, timeout = Backoff(self), httpx.Timeout(self._patient.connect, read=_SILENCE_SECONDS)
        while True:
            headers = {"Accept": "text/event-stream", "Last-Event-ID": str(after)}
            with backoff.attempt():
                with self._stream("GET", _route(job_id, "events"), headers=headers, timeout=timeout) as response:
                    if response.status_code == 204:  # only this tells the job's end from the coordinator's
                        return
                    for line in _lines(response.iter_bytes()):
                        backoff.progressed()
                        if line.startswith(b"data:") and line.endswith(b"\n"):
                            after = (event := json.loads(line[5:]))["seq"]
                            yield event
                backoff.pause()

    def blowups(self, job_id: str) -> list[Event]:
        return list(self._items(_route(job_id, "blowups"), "after"))

    def logs(self, job_id: str, *, rank: int = 0, follow: bool = False) -> Iterator[str]:
        """The lines of a rank's log; with `follow`, as they come, until the job stops."""
        return (line.decode(errors="replace").rstrip("\r\n") for line in _lines(self._log(job_id, rank, follow)))

    def checkpoints(self, job_id: str) -> list[Checkpoint]:
        """The checkpoints that are kept, oldest first."""
        return list(self._listed(Checkpoint, _route(job_id, "checkpoints")))

    def download(
        self,
        job_id: str,
        name: str,
        to: str | os.PathLike[str],
        *,
        format: Format | None = None,
        progress: OnProgress | None = None,
    ) -> Path:
        """Save the checkpoint `step-N`, `latest` or `best`. The file appears whole and verified, or not at all.

        A download that is cut goes on from where it was, in this call or in the next one with the same `to`.
        """
        route, partial, backoff = _route(job_id, "checkpoints", name), Partial(Path(to)), Backoff(self)
        options: dict[str, Any] = {"params": {"format": format}, "timeout": self._patient} if format else {}
        most = inherited = partial.size

        def moved(done: int, total: int) -> None:
            nonlocal most
            if done > most:
                most = done
                backoff.progressed()
            if progress:
                progress(done, total)

        while True:
            with backoff.attempt():
                try:
                    with self._stream("GET", route, headers=partial.headers(), **options) as response:
                        partial.receive(response, moved)
                except ApiError as error:
                    if error.status != 416 or not inherited:
                        raise
                if partial.finish():
                    return Path(to)
                if not inherited:  # otherwise an earlier call's partial file may be the damaged part
                    raise ClientError(f"checkpoint {name} of job {job_id} arrived damaged: its SHA-256 is wrong")
                most = inherited = 0

    def predict(
        self,
        job_id: str,
        image: str | os.PathLike[str] | bytes,
        *,
        checkpoint: str = "best",
        top: int | None = None,
        tta: bool | None = None,
        features: bool = False,
        explain: bool = False,
    ) -> dict[str, Any]:
        """What `fusefleet predict --json` says of an image file, or of its bytes. Pictures are PNG files in base64."""
        params: dict[str, Any] = {"checkpoint": checkpoint} | ({} if tta is None else {"tta": tta})
        params |= {name: value for name, value in (("top", top), ("features", features), ("explain", explain)) if value}
        if not isinstance(image, bytes):
            params["path"], image = encodable(os.fspath(image)), Path(image).read_bytes()
        return self._ask("POST", _route(job_id, "predict"), content=image, params=params, timeout=self._patient)

    def upload(
        self,
        name: str,
        source: Source | Body,
        *,
        replace: bool | Dataset = True,
        encoding: str | None = None,
        progress: OnProgress | None = None,
    ) -> Dataset:
        """Stream a folder, an archive, or an HDF5, NPZ or safetensors file. One that is cut starts again.

        With `replace=False` the name must be new. Given a `Dataset`, just that version is replaced, even if in use.
        `encoding` is the code page of a zip archive whose names are not in UTF-8.
        """
        body = source if isinstance(source, Body) else Body(source)
        if (size := body.size) > (limit := self._ask("GET", "/v1/datasets")["max_bytes"]):
            raise ApiError(413, "too_large", f"{name} is {size:,} bytes, but {self.server} takes at most {limit:,}")
        headers = {"Content-Length": str(size)}
        if replace is not True:
            headers |= {"If-Match": f'"{replace.version}"'} if replace else {"If-None-Match": "*"}
        options = {"headers": headers, "params": {"encoding": encoding} if encoding else {}, "timeout": self._patient}
        sent: list[str] = []  # the SHA-256 of each attempt that sent it all

        def chunks() -> Iterator[bytes]:
            digest, done = hashlib.sha256(), 0
            for chunk in filter(None, body):
                digest.update(chunk)
                if (done := done + len(chunk)) == size:
                    sent.append(digest.hexdigest())
                yield chunk
                if progress:
                    progress(done, size)

        def attempt(is_repeat: bool) -> Dataset:
            try:
                reply = self._json("PUT", _dataset(name), content=chunks(), **options)
            except ApiError as error:  # what is in the way may be the earlier attempt
                if is_repeat and error.status == 412 and (dataset := self.dataset(name)).sha256 in sent:
                    return dataset
                raise
            if (dataset := from_reply(Dataset, reply)).sha256 not in sent[-1:]:
                raise ClientError(f"{name} arrived damaged; upload it again")
            return dataset

        return self._retrying(attempt)

    def datasets(self) -> list[Dataset]:
        return list(self._listed(Dataset, "/v1/datasets"))

    def dataset(self, name: str) -> Dataset:
        return from_reply(Dataset, self._ask("GET", _dataset(name)))

    def delete_dataset(self, name: str) -> list[str]:
        """Remove every version of an upload. Gives the ids of the stopped jobs that cannot resume without it."""
        return self._delete(_dataset(name)).get("Fusefleet-Stranded-Jobs", "").replace(",", " ").split()

    def _log(self, job_id: str, rank: int, follow: bool) -> Iterator[bytes]:
        backoff, offset = Backoff(self), 0
        while True:
            follow = follow and not self.job(job_id).stopped  # a reply also ends when the coordinator stops
            params = {"rank": rank, "follow": follow, "offset": offset}
            timeout = self._patient if follow else self._http.timeout
            with backoff.attempt():
                with self._stream("GET", _route(job_id, "logs"), params=params, timeout=timeout) as response:
                    if follow:  # a log may be silent for hours, and a proxy then cuts the line now and again
                        backoff.progressed()
                    for chunk in response.iter_bytes():
                        backoff.progressed()
                        offset += len(chunk)
                        yield chunk
                if not follow:
                    return
                backoff.pause()


def _route(*parts: str) -> str:
    return "/v1/jobs/" + "/".join(map(segment, parts))


def _dataset(name: str) -> str:
    return f"/v1/datasets/{segment(name)}"


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Splits at line feeds only, and keeps them. httpx would also split at U+2028 and the like."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from (line + b"\n" for line in whole)
    if rest:
        yield rest
