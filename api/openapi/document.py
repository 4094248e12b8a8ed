"""The OpenAPI document: what FastAPI infers from the routes, and what it cannot see.

Routes read their own bodies, to bound them and to take YAML, and some send JSON that was never a model.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from fusefleet.api.openapi import examples
from fusefleet.api.openapi.errors import refusals
from fusefleet.api.problems import ProblemDocument
from fusefleet.configs import events
from fusefleet.configs.schema import spec_schema, subschemas

Json = dict[str, Any]

_REF = "#/components/schemas/{model}"
_DESCRIPTION = """Submit a spec, watch its events and logs, and download its checkpoints.

Send the token as `Authorization: Bearer TOKEN`. An error is an RFC 9457 problem document, whose `detail` is for people
and whose `code` is for programs. A list has `items` and `next`, which is null on the last page."""
_TAGS = {
    "jobs": "A job's life.",
    "reports": "What a job has done.",
    "checkpoints": "What a job has made.",
    "sweeps": "Searches and cross-validation, as many jobs.",
    "users": "Who may use the coordinator.",
    "sharing": "Who else may read a job, a sweep or an upload.",
    "datasets": "Uploads, which specs can name.",
    "fleet": "Where jobs run.",
    "service": "The coordinator itself.",
}
_OPEN = ("get_health", "get_spec_schema")
_BINARY = {"type": "string", "format": "binary"}
_BODIES = {
    "submit_job": ("The job's spec, up to 1 MiB.", {"$ref": _REF.format(model="JobSpec")}, examples.SPEC),
    "validate_job": ("The job's spec, up to 1 MiB.", {"$ref": _REF.format(model="JobSpec")}, examples.SPEC),
    "submit_sweep": ("A job's spec with a `sweep` section.", {"type": "object"}, examples.SWEEP),
    "resume_job": ("Keys to merge into the spec; null restores a default.", {"type": "object"}, examples.CHANGES),
}
_FILES = {"predict": "The image file itself, up to 64 MiB.", "upload_dataset": "The file itself, not a form."}
_PAGES = {"list_events": "EventPage", "list_blowups": "BlowupPage"}


def describe(app: FastAPI) -> Json:
    document = get_openapi(
        title=app.title,
        version=app.version,
        summary=app.summary,
        description=_DESCRIPTION,
        routes=app.routes,
        tags=[{"name": name, "description": text} for name, text in _TAGS.items()],
    )
    inferred = {name: each for name, each in document["components"]["schemas"].items() if "ValidationError" not in name}
    own = {"JobSpec": spec_schema(_REF), "ProblemDocument": ProblemDocument.model_json_schema(ref_template=_REF)}
    del own["JobSpec"]["$schema"]
    parts = {name: part for schema in own.values() for name, part in schema.pop("$defs").items()}
    document["components"] = {
        "schemas": inferred | _event_schemas() | own | parts,
        "securitySchemes": {
            "token": {"type": "http", "scheme": "bearer", "description": "The coordinator's own token, or a user's."}
        },
    }
    replies = examples.replies()
    for methods in document["paths"].values():
        for operation in methods.values():
            _complete_request(operation)
            _complete_replies(operation, *replies.get(operation["operationId"], ("", None)))
    used = {each["$ref"] for each in subschemas(document) if "$ref" in each}
    schemas = document["components"]["schemas"]
    document["components"]["schemas"] = {name: schemas[name] for name in schemas if _REF.format(model=name) in used}
    return document


def _complete_request(operation: Json) -> None:
    name = operation["operationId"]
    operation["summary"] = name.replace("_", " ").capitalize()
    operation["security"] = [] if name in _OPEN else [{"token": []}]
    for parameter in operation.get("parameters", ()):
        key = parameter["name"]
        if (example := examples.PARAMETERS.get(f"{name}.{key}", examples.PARAMETERS.get(key))) is not None:
            parameter["example"] = example
    if name in _BODIES:
        description, schema, example = _BODIES[name]
        content = {kind: {"schema": schema, "example": example} for kind in ("application/json", "application/yaml")}
        operation["requestBody"] = {"description": description, "required": name != "resume_job", "content": content}
    elif name in examples.BODIES:
        operation["requestBody"]["content"]["application/json"]["example"] = examples.BODIES[name]
        operation["requestBody"]["description"] = "JSON."
    elif name in _FILES:
        content = {"application/octet-stream": {"schema": _BINARY}}
        operation["requestBody"] = {"description": _FILES[name], "required": True, "content": content}


def _complete_replies(operation: Json, description: str, example: Any) -> None:
    replies = {status: reply for status, reply in operation["responses"].items() if int(status) < 400}
    for reply in replies.values():
        if reply["description"] == "Successful Response":
            reply["description"] = description
        for kind, content in reply.get("content", {}).items():
            if kind == "application/json" and (page := _PAGES.get(operation["operationId"])):
                content["schema"] = {"$ref": _REF.format(model=page)}
            if example is not None and (kind == "application/json" or kind.startswith("text/")):
                content.setdefault("example", example)
            content.setdefault("schema", {"type": "string"} if "example" in content else _BINARY)
    operation["responses"] = dict(sorted(replies.items())) | refusals(operation)


def _event_schemas() -> Json:
    schemas = {}
    for kind in events.Event.__subclasses__():
        schema = TypeAdapter(kind).json_schema()
        for part in subschemas(schema):
            if part.get("type") == "number":
                part["type"] = ["number", "null"]
        common = {
            "seq": {"type": "integer", "description": "From 1, and always growing."},
            "time": {"type": "number", "description": "Unix time."},
            "type": {"const": kind.type},
        }
        schemas[f"{kind.__name__}Event"] = schema | {
            "title": f"{kind.__name__}Event",
            "description": f"A `{kind.type}` event. A number that is not finite is null.",
            "properties": common | schema["properties"],
            "required": [*common, *schema.get("required", ())],
        }
    any_event = {"oneOf": [{"$ref": _REF.format(model=name)} for name in schemas]}
    return schemas | {"EventPage": _page(any_event), "BlowupPage": _page({"$ref": _REF.format(model="BlowupEvent")})}


def _page(item: Json) -> Json:
    after = {"type": ["string", "null"], "description": "The `after` of the next page, or null on the last."}
    properties = {"items": {"type": "array", "items": item}, "next": after}
    return {"type": "object", "properties": properties, "required": list(properties)}
