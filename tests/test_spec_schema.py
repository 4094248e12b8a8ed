"""The JSON Schema for editors takes what the spec takes, and refuses what it can tell is wrong."""

import re
from contextlib import nullcontext
from pathlib import Path

import jsonschema_rs
import pytest

from fusefleet.configs.descriptions import DESCRIPTIONS
from fusefleet.configs.document import parse_document
from fusefleet.configs.errors import InputError
from fusefleet.configs.models import builtin_layers
from fusefleet.configs.schema import spec_schema
from fusefleet.configs.spec import validate_spec

ROOT = Path(__file__).parents[1]
SCHEMA = spec_schema()
VALIDATOR = jsonschema_rs.Draft202012Validator(SCHEMA)
LEAST = {"model": {"arch": "resnet20"}, "data": {"builtin": "synthetic"}}


def faults(document):
    return [error.message for error in VALIDATOR.iter_errors(document)]


def test_it_is_a_schema_that_describes_every_key_and_no_other():
    jsonschema_rs.meta.validate(SCHEMA)
    for section in (SCHEMA, *SCHEMA["$defs"].values()):
        assert section["description"], section["title"]
        assert section["additionalProperties"] is False
        assert [key for key, field in section["properties"].items() if not field["description"]] == []
    for section, keys in DESCRIPTIONS.items():
        assert keys.keys() - {""} <= section.model_fields.keys()


def test_it_takes_the_recipes_and_the_docs_specs_as_written_and_as_stored():
    texts = [path.read_text() for path in ROOT.glob("configs/recipes/*.yaml")]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        blocks = re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
        texts += [block for block in blocks if all(re.search(rf"(?m)^{key}:", block) for key in LEAST)]
    documents = list(map(parse_document, texts))
    documents += [LEAST | {"model": {"layers": builtin_layers(arch)}} for arch in ("unet", "mobilenet_v2")]
    assert len(documents) > 7
    assert [fault for document in documents[:-2] for fault in faults(document)] == []
    stored = [validate_spec(document).model_dump(mode="json") for document in documents if "sweep" not in document]
    assert [fault for document in stored for fault in faults(document)] == []


@pytest.mark.parametrize(
    ("text", "is_right"),
    [
        ('{"name": 2024}', True),
        ("train: {optimizer: adamw, schedule: cosine}", True),
        ("train: {optimizer: {lr: 1}, schedule: {warmup_steps: 5}}", True),
        ("train: {schedule: {name: multistep, milestones: 5}}", True),
        ("data: {path: a, augment: flip, image_size: 8, mean: 0.5}", True),
        ("data: {path: a, augment: [vflip, {name: cutout, size: 3}], image_size: [8, 9]}", True),
        ("model: {arch: unet, init: he, freeze: a, multipliers: {layers: a, lr_mult: 2}}", True),
        ("model: {layers: [{name: a, op: max_pool, kernel: 2, inputs: input}]}", True),
        ("model: {layers: [{name: a, op: conv, filters: classes, kernel: 3, padding: [[0, 1], 2]}]}", True),
        ("fleet: {time_limit: '1-12:00:00', hosts: [a, b], ranks: auto}", True),
        ("trian: {}", False),
        ("train: {epoch: 3}", False),
        ("train: {batch_size: 0}", False),
        ("train: {schedule: step}", False),
        ("train: {optimizer: {betas: [0.9, 0.9], momentum: 0.9}}", False),
        ("data: {shuffle: true}", False),
        ("data: {path: a, augment: [flop]}", False),
        ("data: {path: a, augment: [{size: 3}]}", False),
        ("data: {path: a, image_size: 0}", False),
        ("model: {layers: [{name: a}]}", False),
        ("model: {layers: [{name: a, op: relu, kernel: 3}]}", False),
        ("fleet: {time_limit: soon}", False),
        (f"name: {'x' * 201}", False),
    ],
)
def test_it_agrees_with_the_spec(text, is_right):
    document = LEAST | parse_document(text)
    assert VALIDATOR.is_valid(document) == is_right
    with nullcontext() if is_right else pytest.raises(InputError):
        validate_spec(document)
