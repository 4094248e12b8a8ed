"""The OpenAPI document leaves nothing out, and its examples are true to its schemas."""

import ast
import re
from pathlib import Path

import jsonschema_rs
import pytest
import schemathesis

from fusefleet.api.openapi import errors, examples
from fusefleet.api.storage import history
from fusefleet.configs.schema import spec_schema, subschemas
from fusefleet.configs.spec import validate_spec
from tests.api.harness import service

ROOT = Path(__file__).parents[2]
ANONYMOUS = {"Authorization": ""}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("openapi")) as running:
        yield running


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json", headers=ANONYMOUS).json()


def operations(document):
    return [(verb, path, each) for path, verbs in document["paths"].items() for verb, each in verbs.items()]


def test_it_is_valid_openapi(document):
    schemathesis.openapi.from_dict(document).validate()
    named = {each["$ref"].rpartition("/")[2] for each in subschemas(document) if "$ref" in each}
    assert named == document["components"]["schemas"].keys()


def test_every_part_of_every_route_is_described_with_a_valid_example(document):
    def check(example, schema, where):
        validator = jsonschema_rs.Draft202012Validator(schema | {"components": document["components"]})
        assert [fault.message for fault in validator.iter_errors(example)] == [], where

    assert {each["operationId"] for *_, each in operations(document)} == examples.replies().keys()
    for verb, path, operation in operations(document):
        assert operation["description"] and operation["tags"], path
        assert ("requestBody" in operation) == (
            verb in ("post", "put") and not path.endswith(("pause", "cancel", "{sweep_id}/resume"))
        )
        for parameter in operation.get("parameters", ()):
            assert {"description", "example"} <= parameter.keys(), (path, parameter)
            check(parameter["example"], parameter["schema"], path)
        for status, message in [*operation["responses"].items(), ("body", operation.get("requestBody"))]:
            assert message is None or (message["description"] and ("content" in message or status in ("204", "304")))
            for content in (message or {}).get("content", {}).values():
                if content["schema"].get("format") != "binary":
                    for each in content.get("examples", {"": {"value": content.get("example")}}).values():
                        check(each["value"], content["schema"], (path, status))
    validate_spec(examples.SPEC)
    assert examples.replies()["download_metrics"][1].encode().startswith(next(history.as_csv(())))


def test_it_says_truly_which_routes_need_the_token(server, document):
    for verb, path, operation in operations(document):
        response = server.http.request(verb, re.sub(r"{\w+}", "x", path), headers=ANONYMOUS)
        assert response.status_code == (401 if operation["security"] else 200), path


def test_every_code_that_a_public_route_can_raise_is_in_it_and_in_the_manual(document):
    raised = {"disconnected"}
    for path in ROOT.glob("api/**/*.py"):
        if path.stem not in ("worker", "claims") and path.parent.name != "dashboard":  # whose routes are private
            calls = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
            codes = (call.args[1] for call in calls if getattr(call.func, "id", "") == "Problem")
            raised |= {code.value for code in codes if isinstance(code, ast.Constant)}
    described = {each["code"] for each in subschemas(document["paths"]) if "code" in each and "detail" in each}
    assert raised - {"disconnected"} == described == errors.CODES.keys()  # nobody is there to read that one
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [code for code in described if f"`{code}`" not in manual] == []


def test_the_submit_body_is_the_specs_own_schema(server, document):
    body = document["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/yaml"]["schema"]
    validator = jsonschema_rs.Draft202012Validator(body | {"components": document["components"]})
    assert not validator.is_valid(examples.SPEC | {"train": {"epoch": 1}})
    assert server.http.get("/spec.schema.json").json() == spec_schema()


def test_the_reference_page_shows_every_route_and_loads_nothing(server, document):
    response = server.http.get("/docs", headers=ANONYMOUS)
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert all(f"{verb.upper()} {path}<" in response.text for verb, path, _ in operations(document))
    anchors = {f"#{name}" for name in re.findall(r' id="([^"]+)"', response.text)}
    assert set(re.findall(r'(?:href|src)="([^"]*)"', response.text)) - anchors == {"/openapi.json"}
    assert "<script" not in response.text
