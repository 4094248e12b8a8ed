"""What the client raises."""

from collections.abc import Sequence
from typing import Any


class ClientError(Exception):
    """A call failed. Unless it is one of the kinds below, a file or a reply was not what it should be."""


class UnreachableError(ClientError):
    """No whole answer came, so a request that changes something may or may not have been carried out."""


class ApiError(ClientError):
    """The coordinator refused, with this HTTP status and problem document.

    For a refused spec, `errors` has the `path`, `line` and `message` of each mistake.
    """

    retry_after = 0  # the seconds that the coordinator asked for before another attempt

    def __init__(self, status: int, code: str, detail: str, errors: Sequence[dict[str, Any]] = ()) -> None:
        super().__init__(status, code, detail, errors)
        self.status, self.code, self.detail, self.errors = status, code, detail, list(errors)

    def __str__(self) -> str:
        return self.detail
