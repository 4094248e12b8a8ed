"""The OpenAPI document as one page of HTML. It has no script, since the dashboard keeps its session on this origin."""

import json
import re
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

Json = dict[str, Any]

POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 3rem; border-bottom: 1px solid #8886 }
h3 { margin: 2.5rem 0 .5rem; font: 600 1.1rem ui-monospace, monospace; overflow-wrap: anywhere }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: .75rem 0 }
th, td { padding: .25rem 1.25rem .25rem 0; border-bottom: 1px solid #8883; text-align: left; vertical-align: top }
code, pre { font: .875rem ui-monospace, monospace }
pre { padding: .75rem; overflow: auto; max-height: 24rem; background: #8882; border-radius: .375rem }
summary { cursor: pointer }
"""


def reference_page(document: Json, root_path: str) -> str:
    info = document["info"]
    routes = [(f"{verb.upper()} {path}", it) for path, verbs in document["paths"].items() for verb, it in verbs.items()]
    index = ((f'<a href="#{it["operationId"]}"><code>{escape(name)}</code></a>', it["summary"]) for name, it in routes)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>fusefleet API</title><style>{_STYLE}</style><main><h1>fusefleet {escape(info['version'])} API</h1>",
        _prose(info["description"]),
        f'<p>Programs can read <a href="{escape(root_path)}/openapi.json">the OpenAPI document</a>.',
        _table(("route", "does"), index),
        "<h2>Routes</h2>",
        *(part for name, operation in routes for part in _route(name, operation)),
        "<h2>Schemas</h2>",
    ]
    for name, schema in document["components"]["schemas"].items():
        parts += [f'<h3 id="{escape(name)}">{escape(name)}</h3>', _prose(schema.get("description", ""))]
        fields = schema.get("properties", {}).items()
        rows = [_field(key, field, field, key in schema.get("required", ())) for key, field in fields]
        parts.append(_table(("key", "type", "meaning"), rows) or _type(schema))
    return "\n".join([*parts, "</main></html>"])


def _route(name: str, operation: Json) -> Iterator[str]:
    yield f'<h3 id="{operation["operationId"]}">{escape(name)}</h3>'
    yield _prose(operation.get("description", "") + ("" if operation["security"] else " It needs no token."))
    rows = [(it["in"], *_field(it["name"], it["schema"], it, it["required"])) for it in operation.get("parameters", ())]
    yield _table(("in", "parameter", "type", "meaning"), rows)
    messages = {"body": operation["requestBody"]} if "requestBody" in operation else {}
    for label, message in (messages | operation["responses"]).items():
        yield f"<details{' open' * (label == 'body')}><summary><b>{label}</b> {_line(message['description'])}</summary>"
        for kind, content in message.get("content", {}).items():
            yield f"<p><code>{escape(kind)}</code>: {_type(content['schema'])}</p>"
            shown = [each["value"] for each in content.get("examples", {}).values()] or [content.get("example")]
            for example in filter(None, shown if kind != "application/yaml" else ()):
                yield f"<pre>{escape(example if isinstance(example, str) else json.dumps(example, indent=2))}</pre>"
        yield "</details>"


def _field(name: str, schema: Json, described: Json, is_required: bool) -> tuple[str, str, str]:
    default = f" Default: `{json.dumps(schema['default'])}`." if schema.get("default") is not None else ""
    meaning = ("Required. " if is_required else "") + described.get("description", "") + default
    return f"<code>{escape(name)}</code>", _type(schema), _line(meaning)


def _type(schema: Json) -> str:
    if name := escape(schema.get("$ref", "").rpartition("/")[2]):
        return f'<a href="#{name}">{name}</a>'
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(dict.fromkeys(map(_type, choices)))
    if "enum" in schema or "const" in schema:
        return " | ".join(f"<code>{escape(str(value))}</code>" for value in schema.get("enum") or [schema["const"]])
    if items := schema.get("prefixItems") or ([schema["items"]] if "items" in schema else []):
        return f"[{', '.join(map(_type, items))}{', …' * ('items' in schema)}]"
    kind = schema.get("format") or schema.get("type", "any")
    return kind if isinstance(kind, str) else " | ".join(kind)


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows)
    return body and f"<table><tr>{''.join(f'<th>{head}' for head in heads)}{body}</table>"


def _prose(text: str) -> str:
    return "".join(f"<p>{_line(paragraph)}</p>" for paragraph in text.split("\n\n") if paragraph)


def _line(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
