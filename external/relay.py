"""An external fleet's line to its coordinator: the private `/v1/worker/` routes."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

from fusefleet.client.connection import Connection
from fusefleet.client.errors import ApiError, ClientError

T = TypeVar("T")

CLAIM_S = 15.0  # longer than the silence after which a coordinator lets a fleet be replaced
RETRY_S = 0.5
CHUNK_BYTES = 1 << 20


class Relay(Connection):
    """All but the claim is tried again for `patience_s`, so that a fleet outlives its coordinator's restart."""

    def __init__(self, server: str, job_id: str) -> None:
        super().__init__(server)
        self._job = f"/v1/worker/{quote(job_id, safe='')}"
        self.launch, self.patience_s = 0, 0.0
        self.bytes_moved = 0

    def claim(self, release: str, ranks: int) -> dict[str, Any]:
        deadline, body = time.monotonic() + CLAIM_S, {"release": release, "ranks": ranks}
        while True:
            try:
                return self._json("POST", f"{self._job}/claim", json=body, timeout=self._patient)
            except ApiError as error:
                if error.code != "in_use" or time.monotonic() > deadline:  # the other fleet may have just died
                    raise
            time.sleep(RETRY_S)

    def join(self, claim: dict[str, Any], rank: int) -> None:
        """From here on it uses the launch's own token, which is good for this job's files alone."""
        self.launch, self.patience_s = claim["launch"], claim["spec"]["guard"]["stall_seconds"]
        self._http.headers["Authorization"] = f"Bearer {claim['token']}"
        self._http.params = self._http.params.set("rank", rank)

    def report(self, **fields: Any) -> dict[str, Any]:
        return self._retry(partial(self._json, "POST", f"{self._job}/{self.launch}/report", json=fields))

    def fetch(self, kind: str, name: str, to: Path) -> None:
        def attempt() -> None:
            with self._stream("GET", self._file(kind, name)) as response, to.open("wb") as file:
                for chunk in response.iter_bytes():
                    self.bytes_moved += file.write(chunk)

        to.parent.mkdir(parents=True, exist_ok=True)
        self._retry(attempt)

    def put(self, name: str, file: BinaryIO, sha256: str) -> None:
        def chunks() -> Iterator[bytes]:
            file.seek(0)
            while chunk := file.read(CHUNK_BYTES):
                self.bytes_moved += len(chunk)
                yield chunk

        def attempt() -> None:
            with self._stream("PUT", self._file("run", name), params={"sha256": sha256}, content=chunks()):
                pass

        self._retry(attempt)

    def _file(self, kind: str, name: str) -> str:
        return f"{self._job}/{self.launch}/{kind}/{quote(name)}"

    def _retry(self, call: Callable[[], T]) -> T:
        deadline = None
        while True:
            try:
                return call()
            except ClientError as error:
                deadline = deadline or time.monotonic() + self.patience_s
                if (
                    isinstance(error, ApiError) and error.status < 500 and error.status != 429
                ) or time.monotonic() >= deadline:
                    raise
            time.sleep(RETRY_S)
