"""Which refusals each route can give."""

from collections import defaultdict
from http import HTTPStatus
from typing import Any

from fusefleet.api.problems import MEDIA_TYPE

# A code's statuses, and an example of its `detail`.
CODES: dict[str, tuple[tuple[int, ...], str]] = {
    "unknown_host": ((400,), "this coordinator does not answer to the host `example.org`"),
    "bad_range": ((400, 416), "`Range` should be like `bytes=100-` or `bytes=0-99`, within the file's 2316512 bytes"),
    "unauthorized": ((401,), "send the token as `Authorization: Bearer TOKEN`"),
    "forbidden": ((403,), "this is ada's, and is shared with you only for reading"),
    "over_quota": ((403,), "ada's jobs and uploads fill their 100.0 GiB; delete some"),
    "not_found": ((404,), "there is no job 5f2c9a1be7d0"),
    "wrong_state": ((409,), "cannot pause job 5f2c9a1be7d0, which has succeeded"),
    "stopped_early": ((409,), "job 5f2c9a1be7d0 stopped early, and would stop again at once; raise its patience"),
    "damaged": ((409,), "checkpoint step-94 is damaged; take another"),
    "in_use": ((409,), "job 5f2c9a1be7d0 still needs photos; cancel it first, or wait until it has ended"),
    "name_taken": ((409,), "a data root has something called photos; choose another name"),
    "precondition_failed": ((412,), "there is an upload called photos already"),
    "too_large": ((413,), "a spec may be at most 1 MiB"),
    "invalid_input": ((422,), "limit: Input should be less than or equal to 1000"),
    "key_reused": ((422,), "this Idempotency-Key was used for job 5f2c9a1be7d0, whose spec differs; use a new key"),
    "too_many": ((429,), "there have been too many requests with this token; try again in a moment"),
    "crashed": ((422, 500), "checking the job failed: Killed"),
    "internal_error": ((500,), "the coordinator met an error of its own; its log has the details"),
    "shutting_down": ((503,), "the coordinator is shutting down; try again when it is back"),
    "overloaded": ((503,), "the coordinator has too many files open; try again"),
    "timed_out": ((504,), "checking the job took more than 1800 s"),
    "disk_full": ((507,), "the coordinator cannot write to its disk: No space left on device"),
}
_SUBPROCESS = ("invalid_input", "crashed", "timed_out", "disk_full")
_BODY = ("too_large", *_SUBPROCESS)
_OWN = {  # beside those that follow from a route's token and parameters
    "submit_job": (*_BODY, "key_reused", "over_quota"),
    "submit_sweep": (*_BODY, "key_reused", "over_quota"),
    "validate_job": _BODY,
    "resume_job": (*_BODY, "wrong_state", "stopped_early", "over_quota"),
    **dict.fromkeys(("pause_job", "cancel_job", "delete_job"), ("wrong_state",)),
    "download_checkpoint": (*_SUBPROCESS, "bad_range", "damaged", "precondition_failed"),
    "predict": (*_BODY, "wrong_state", "damaged"),
    "upload_dataset": (*_BODY, "in_use", "name_taken", "precondition_failed", "over_quota"),
    **dict.fromkeys(("pause_sweep", "cancel_sweep", "delete_sweep"), ("wrong_state", "disk_full")),
    "resume_sweep": ("wrong_state", "disk_full", "over_quota"),
    **dict.fromkeys(("delete_user", "revoke_this_token", "revoke_token"), ("wrong_state", "disk_full")),
    **dict.fromkeys(("share_job", "share_sweep", "share_dataset"), ("invalid_input", "disk_full")),
    "create_user": ("invalid_input", "name_taken", "disk_full"),
    "create_token": ("invalid_input", "not_found", "disk_full"),
    "delete_dataset": ("in_use", "precondition_failed"),
}
_MISTAKE = {"path": "train.epoch", "line": 4, "message": "unknown key; did you mean `epochs`?", "code": "invalid"}


def refusals(operation: dict[str, Any]) -> dict[str, Any]:
    """Its error responses, by status."""
    codes = {"unknown_host", "internal_error", "shutting_down", "overloaded", *_OWN.get(operation["operationId"], ())}
    codes |= {"unauthorized", "forbidden", "too_many"} if operation["security"] else set()
    for parameter in operation.get("parameters", ()):
        codes |= {"not_found"} if parameter["in"] == "path" else set()
        codes |= {"invalid_input"} if parameter["name"] != "job_id" else set()
    takes_spec = "application/yaml" in operation.get("requestBody", {}).get("content", ())
    examples: dict[int, dict[str, Any]] = defaultdict(dict)
    for code, (statuses, detail) in CODES.items():
        for status in statuses if code in codes else ():
            value = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "code": code}
            value["detail"] = detail
            if takes_spec and code == "invalid_input":
                value |= {"detail": f"{_MISTAKE['path']}: {_MISTAKE['message']}", "errors": [_MISTAKE]}
            examples[status][code] = {"value": value}
    schema = {"$ref": "#/components/schemas/ProblemDocument"}
    return {
        str(status): {
            "description": f"{HTTPStatus(status).phrase}: {', '.join(f'`{code}`' for code in named)}.",
            "content": {MEDIA_TYPE: {"schema": schema, "examples": named}},
        }
        for status, named in sorted(examples.items())
    }
