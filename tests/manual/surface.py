"""The public surface, read from the code: one line for each thing that a user's program can depend on."""

import ast
import dataclasses
import inspect
import json
import re
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from pydantic import BaseModel

from fusefleet import client, inference, kernels
from fusefleet.api.settings import Config
from fusefleet.cli.main import COMMANDS, build_app
from fusefleet.configs import replies
from fusefleet.configs.events import Event
from fusefleet.configs.ops import LayerKeys
from fusefleet.configs.schema import spec_schema
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.sweep import SweepSpec
from tests.api.harness import service
from tests.manual.pages import ROOT

PRIVATE_VARIABLES = {"FUSEFLEET_DATA_ROOTS", "FUSEFLEET_RANK_MEMORY"}  # from a coordinator to its workers


def surface():
    return sorted(
        {
            *_python(),
            *_keys("spec ", JobSpec),
            *_keys("spec model.layers[any].", LayerKeys),
            *_keys("config ", Config),
            *_keys("spec sweep.", SweepSpec),
            *_flags(),
            *_routes(),
            *_rest(),
        }
    )


def commands():
    app = typer.main.get_command(build_app(COMMANDS))
    return {"": app} | {name: command for name, command in app.commands.items() if not command.hidden}


def _python():
    for module in (client, inference, kernels):
        for name in module.__all__:
            yield from _described(f"python {module.__name__}.{name}", getattr(module, name))
    yield from _converter()
    for name in ("Rank", "Progress", "JobError", "Crash", "Holder"):  # the parts of a job or an upload
        yield from _described(f"python fusefleet.client.Job: {name}", getattr(replies, name))


def _converter():
    """From its source, since it cannot be imported without PyTorch."""
    yield "python fusefleet.pytorch.InputError"
    for file, name in ("conversion.py", "convert"), ("state.py", "load"):
        body = ast.parse((ROOT / "pytorch" / file).read_text()).body
        (arguments,) = (node.args for node in body if getattr(node, "name", None) == name)
        yield from (
            f"python fusefleet.pytorch.{name}({place}: {one.arg})" for place, one in enumerate(arguments.args, 1)
        )
        yield from (f"python fusefleet.pytorch.{name}({one.arg})" for one in arguments.kwonlyargs)


def _described(title, thing):
    yield title
    if dataclasses.is_dataclass(thing):  # users read these, and never make one
        yield from (f"{title}.{field.name}" for field in dataclasses.fields(thing) if field.name[0] != "_")
    elif inspect.isfunction(function := thing.__init__ if inspect.isclass(thing) else thing):
        parameters = (each for name, each in inspect.signature(function).parameters.items() if name != "self")
        for place, each in enumerate(parameters, 1):
            where = "" if each.kind is each.KEYWORD_ONLY else f"{place}: "
            yield f"{title}({where}{each.replace(annotation=each.empty)})"
    for name, member in inspect.getmembers(thing) if inspect.isclass(thing) else ():
        if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)):
            yield from _described(f"{title}.{name}", member)


def _keys(prefix, section):
    for name, field in section.model_fields.items():
        if name in LayerKeys.model_fields and LayerKeys in section.__mro__[1:]:  # they are listed once, for all layers
            continue
        default = field.get_default(call_default_factory=True)
        is_plain = isinstance(default, str | int | float)
        yield f"{prefix}{field.alias or name}" + (f" = {json.dumps(default)}" if is_plain else "")
        kinds = list(_alternatives(field.annotation))
        sections = [kind for kind in kinds if isinstance(kind, type)]
        yield from (f"{prefix}{name}: {word}" for word in kinds if isinstance(word, str))
        for inner in sections:
            yield from _keys(f"{prefix}{name}{_tag(inner) if len(sections) > 1 else ''}.", inner)


def _alternatives(hint):
    """The words and the sections that a key may be, or hold."""
    if get_origin(hint) is Literal:
        yield from get_args(hint)
    elif isinstance(hint, type) and issubclass(hint, BaseModel):
        yield hint
    else:
        for inner in get_args(hint):
            yield from _alternatives(inner)


def _tag(section):
    fields = section.model_fields
    return f"[{next(_alternatives(fields[next(key for key in ('op', 'kind', 'name') if key in fields)].annotation))}]"


def _flags():
    for name, command in commands().items():
        yield f"command {name}".strip()
        for each in command.params:
            if each.param_type_name == "argument":
                yield f"command {name} {each.metavar or each.name.upper()}"
            elif not each.hidden:
                yield from (" ".join(filter(None, ("command", name, flag))) for flag in each.opts + each.secondary_opts)


def _routes():
    with tempfile.TemporaryDirectory() as folder, service(Path(folder)) as server:
        document = server.http.get("/openapi.json").json()
    for path, verbs in document["paths"].items():
        for verb, operation in verbs.items():
            yield (title := f"route {verb.upper()} {path}")
            yield from (f"{title} {each['name']}" for each in operation.get("parameters", ()) if each["in"] != "path")
    of_specs = {"JobSpec", *spec_schema()["$defs"]}
    for name, schema in document["components"]["schemas"].items():
        if name not in of_specs and not name.endswith("Event"):
            yield from (f"reply {name}.{key}" for key in (*schema.get("properties", ()), *schema.get("enum", ())))


def _rest():
    for event in Event.__subclasses__():
        yield from (f"event {event.type}.{field.name}" for field in dataclasses.fields(event))
    source = "".join(path.read_text() for top in ROOT.glob("*/py.typed") for path in top.parent.rglob("*.py"))
    yield from (f"variable {name}" for name in set(re.findall(r"FUSEFLEET_[A-Z_]+", source)) - PRIVATE_VARIABLES)


if __name__ == "__main__":
    print("\n".join(surface()))
