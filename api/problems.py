"""Every error leaves the coordinator as an RFC 9457 problem document."""

import errno
import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fusefleet.api.storage.store import CannotStoreError
from fusefleet.configs.errors import InputError, Mistake
from fusefleet.configs.places import locate
from fusefleet.system.text import encodable

MEDIA_TYPE = "application/problem+json"

log = logging.getLogger(__name__)


class ProblemDocument(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="What went wrong, for people.")
    code: str = Field(description="What went wrong, for programs.")
    errors: list[Mistake] = Field(default=[], description="Only for a refused spec: each mistake, and its place.")


class Problem(Exception):
    def __init__(self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail, self.headers = status, code, detail, headers


def install_handlers(app: FastAPI) -> None:
    expected = (Problem, InputError, CannotStoreError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, OSError, Exception):
        app.add_exception_handler(kind, _respond)


def _as_problem(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case InputError():
            return Problem(422, "invalid_input", str(error))
        case CannotStoreError():
            detail = f"the coordinator cannot write to its disk ({error}), so nothing was changed; free some space"
            return Problem(507, "disk_full", detail)
        case RequestValidationError():
            faults = (f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
            return Problem(422, "invalid_input", "; ".join(faults))
        case HTTPException():
            return Problem(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail, error.headers)
        case ClientDisconnect():
            return Problem(400, "disconnected", "the client went away")
        case OSError(errno=errno.EMFILE | errno.ENFILE):
            headers = {"Retry-After": "5", "Connection": "close"}
            return Problem(503, "overloaded", "the coordinator has too many files open; try again", headers)
        case _:
            return Problem(500, "internal_error", "the coordinator met an error of its own; its log has the details")


async def _respond(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, OSError) and _as_problem(error).status == 500:  # having a handler keeps it from uvicorn's log
        log.error("a request failed", exc_info=error)
    if isinstance(error, InputError) and (text := getattr(request.state, "spec_text", None)) is not None:
        return problem_response(_as_problem(error), await run_in_threadpool(locate, error, text))
    return problem_response(_as_problem(error))


def problem_response(problem: Problem, mistakes: Sequence[Mistake] = ()) -> JSONResponse:
    document = ProblemDocument(
        title=HTTPStatus(problem.status).phrase,
        status=problem.status,
        detail=encodable(problem.detail),
        code=problem.code,
        errors=list(mistakes),
    )
    content = document.model_dump(exclude=None if mistakes else {"errors"})
    return JSONResponse(content, problem.status, problem.headers, MEDIA_TYPE)


def no_such(kind: str, name: str) -> Problem:
    """Also the answer for something that belongs to another user, so that the reply does not reveal its existence."""
    return Problem(404, "not_found", f"there is no {kind} {name}")
