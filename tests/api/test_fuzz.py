"""Whatever is sent, the answer is a clear refusal or a success, and never a crash."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fusefleet.api.admission.subprocesses import Subprocesses
from fusefleet.api.scheduling.placer import Placer
from fusefleet.configs.document import parse_document
from fusefleet.configs.errors import InputError
from fusefleet.configs.layers import build_graph
from fusefleet.configs.places import locate
from fusefleet.configs.spec import dump_spec, parse_spec, validate_spec
from fusefleet.configs.yaml12 import to_yaml
from tests.api.harness import PATIENCE_S, TOKEN, service, stopped, tiny_spec
from tests.configs.capped import run_capped

fuzzing = settings(
    max_examples=250, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

TEXT = dump_spec(validate_spec(tiny_spec()))
PIECES = st.sampled_from(
    [
        *"[]{},:-?#|>'\"\\%@`\t\n\r \0\x85\ufeff\u2028\ud800é",
        *(": ", "- ", "&a ", "*a ", "<<: ", "---\n", "...\n", "%YAML 1.1\n", "%TAG ! x\n", "! ", "!x ", "!%ff "),
        *(
            f"!!{tag} "
            for tag in ("int", "float", "bool", "null", "str", "map", "seq", "set", "binary", "python/object")
        ),
        *("0x", "0o", "_", "1e999", ".nan", "-.inf", "~", "2024-13-45", "9" * 5000, "0x" + "f" * 5000, '"\\U99999999"'),
    ]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
WORDS = st.sampled_from(sorted({word.strip("{}[],:") for word in TEXT.split()}))
VALUES = st.recursive(
    SCALARS | WORDS | st.integers(-1, 4) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)
# Requests go to jobs that exist, to get past the 404. The log of a queued job could be followed for ever.
SCHEMATHESIS = """
parameters = {{ job_id = "{finished}", follow = false }}
generation = {{ max-examples = 8 }}
[[operations]]
include-method = "DELETE"
parameters = {{ job_id = "{doomed}" }}
[[operations]]
include-path-regex = "/checkpoints/|/predict$"
parameters = {{ job_id = "{finished}", name = "best", checkpoint = "best" }}
[[operations]]  # to cover each key of a spec would take minutes, and the tests above do it
include-operation-id = ["submit_job", "validate_job"]
phases.coverage.enabled = false
"""


def read(text):
    try:
        spec = parse_spec(text)
        assert parse_spec(dump_spec(spec)) == spec
        build_graph(spec.model, (1, 8, 8), 2)
    except InputError as error:
        assert 0 < len(str(error).encode()) < 20_000
        assert json.dumps([vars(mistake) for mistake in locate(error, text)], ensure_ascii=False).encode() != b"[]"


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@fuzzing
@given(st.lists(st.tuples(st.integers(0, len(TEXT)), st.integers(0, 6), PIECES), min_size=1, max_size=4))
def test_a_spec_with_damaged_text(edits):
    text = TEXT
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    read(text)
    read(text.encode(errors="surrogatepass"))


@fuzzing
@given(st.binary(max_size=40) | st.lists(PIECES | WORDS, max_size=10).map("".join))
def test_a_spec_of_noise(text):
    read(text)


@fuzzing
@given(st.data())
def test_a_spec_with_any_value_anywhere(data):
    document = validate_spec(tiny_spec()).model_dump(mode="json")
    slots = list(places(document))
    holder, key = slots[data.draw(st.integers(0, len(slots) - 1))]
    holder[key] = data.draw(VALUES)
    read(json.dumps(document))


SCALARS = {"007": 7, "1e3": 1e3, "-.5": -0.5, "1.": 1.0, "+7": 7, "0o17": 15, "0xfF": 255, "1_000": 1000, "no": "no"}
SCALARS |= {"TRUE": True, "~": None, "-.inf": -float("inf"), "1:30": "1:30", "'1'": "1", "2027-01-01": "2027-01-01"}
SCALARS |= {"[hf:a/b]": ["hf:a/b"], "\t1\t# tabs": 1, "[&x 1, &x 2, *x]": [1, 2, 2], "=": "="}


@pytest.mark.parametrize("text", SCALARS)
def test_scalars_are_read_as_yaml_1_2_has_them_and_text_that_looks_like_one_stays_text(text):
    assert repr(parse_document(f"a: {text}")) == repr({"a": SCALARS[text]})
    assert repr(parse_document(to_yaml(document := {"a": text, "b": SCALARS[text]}))) == repr(document)


def test_floods_are_refused_under_a_cap_on_memory_and_time():
    code = r"""
        from fusefleet.configs.spec import InputError, parse_spec
        floods = [
            "{" * 500_000, "- " * 500_000, "? " * 500_000, "".join(f"{' ' * n}a:\n" for n in range(1400)),
            "- a\n" * 250_000, "[" + "[]," * 300_000 + "1]", "[" * 500 + "]" * 500, "---\na\n" * 150_000,
            "- &a " + "x" * 500_000 + "\n" + "- *a\n" * 40_000,
        ]
        for text in floods:
            try:
                parse_spec(text)
            except InputError as error:
                print(error)
    """
    refusals = run_capped(code).splitlines()
    assert ["a spec may" in refusal for refusal in refusals] == [True] * 9, refusals


def test_schemathesis_finds_no_500_and_no_reply_that_openapi_does_not_describe(tmp_path, monkeypatch):
    async def refuse(*_):
        raise InputError("each of these would start a process; test_datasets and test_models let them")

    async def as_before(*_):
        return facts | {"data": {}}

    with service(tmp_path) as server:
        finished = stopped(server.client, server.client.submit(tiny_spec(steps=2)))
        facts = {key: value for key, value in server.client.validate(tiny_spec()).items() if key != "spec"}
        monkeypatch.setattr(Subprocesses, "run", refuse)
        monkeypatch.setattr(Subprocesses, "check", as_before)
        monkeypatch.setattr(Placer, "place", lambda *_: "memory")  # no job that it makes up is ever started
        doomed = server.client.submit(tiny_spec())
        (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS.format(finished=finished.id, doomed=doomed.id))
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {TOKEN}", "--phases", "examples,coverage,fuzzing"),
            *("--checks", checks, "--request-timeout", str(PATIENCE_S), "--seed", "0", "--generation-database", "none"),
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=3 * PATIENCE_S)
        print(result.stdout)
        assert result.returncode == 0, result.stderr
        routes = sum(map(len, server.http.get("/openapi.json").json()["paths"].values()))
        assert f"Tested: {routes}\n" in result.stdout
        assert doomed.id not in [job.id for job in server.client.jobs()]  # so it did get past the door
