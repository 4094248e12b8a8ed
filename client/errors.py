"""What the client raises."""


class ClientError(Exception):
    """A call failed: the coordinator was out of reach, a download was damaged, or it refused (`ApiError`)."""


class ApiError(ClientError):
    """The coordinator refused, with this HTTP status and problem document."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(status, code, detail)
        self.status, self.code, self.detail = status, code, detail

    def __str__(self) -> str:
        return self.detail
