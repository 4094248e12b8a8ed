"""The job spec as a JSON Schema, for editors and for the OpenAPI document.

It has each key's type, bounds and short forms. It lacks the rules that involve several keys or need the data.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import Field
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from fusefleet.configs.descriptions import DESCRIPTIONS
from fusefleet.configs.fields import NameAlone, NumberAsText, OneOrMore
from fusefleet.configs.ops import PoolLayer
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.model import ModelSpec
from fusefleet.configs.sections.train import AdamW, Cosine, Sgd
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.sweep import SweepSpec

_ONE_OF_THESE: dict[type, tuple[str, ...]] = {
    ModelSpec: ("arch", "layers", "file"),
    DataSpec: ("path", "images", "builtin"),
}
# Keys that validators fill in. pydantic cannot see that, and would list them as required.
_FILLED_IN: dict[type, str] = {PoolLayer: "stride", Sgd: "name", AdamW: "name", Cosine: "name"}
_NAMES_PENDING = "names to come"


class SpecFile(JobSpec):
    """A job's spec, which a `sweep` section turns into that of a search."""

    sweep: SweepSpec | None = Field(default=None, description="Makes this a search, for `fusefleet sweep`.")


def spec_schema(ref_template: str = "#/$defs/{model}") -> dict[str, Any]:
    schema = SpecFile.model_json_schema(ref_template=ref_template, schema_generator=_Generator)
    for part in list(subschemas(schema)):
        if part.pop(_NAMES_PENDING, False):
            refs = [each["$ref"] for each in subschemas(part) if "$ref" in each]
            part["anyOf"].insert(0, _names_alone([schema["$defs"][ref.rpartition("/")[2]] for ref in refs]))
    return {"$schema": _Generator.schema_dialect, **schema, "title": "fusefleet job spec"}


def subschemas(value: Any) -> Iterator[dict[str, Any]]:
    """Every mapping in `value`, at any depth."""
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from subschemas(item)


def _names_alone(choices: list[dict[str, Any]]) -> dict[str, Any]:
    tags = [choice["properties"]["name"] for choice in choices if set(choice.get("required", ())) <= {"name"}]
    return {"enum": [name for tag in tags for name in tag.get("enum") or [tag["const"]]]}


class _Generator(GenerateJsonSchema):
    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        full, widen = super().function_before_schema(schema), schema["function"]["function"]
        if widen is OneOrMore.func:
            return {"anyOf": [full, full["items"]]}
        if widen is NameAlone.func:  # its definitions may not exist yet, so `spec_schema` adds the names
            return {"anyOf": full.get("anyOf", [full]), _NAMES_PENDING: True}
        return full | {"type": ["string", "integer"]} if widen is NumberAsText.func else full

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made, section = super().model_schema(schema), schema["cls"]
        said = {key: text for base in reversed(section.__mro__) for key, text in DESCRIPTIONS.get(base, {}).items()}
        made["description"] = said.get("") or made.get("description", "")
        required = made.pop("required", [])
        for key, field in made["properties"].items():
            is_tag = key in ("name", "op") and key not in said
            field["description"] = made["description"] if is_tag else said.get(key) or field.get("description", "")
            required += [key] if is_tag and key not in required else []
            if is_tag or isinstance(field.get("default"), dict | None):  # a section's own keys show their defaults
                field.pop("default", None)
        if required := [key for key in required if key != _FILLED_IN.get(section)]:
            made["required"] = required
        if section in _ONE_OF_THESE:
            made["anyOf"] = [{"required": [key]} for key in _ONE_OF_THESE[section]]
        return made

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value
