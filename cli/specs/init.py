"""`fusefleet init`."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import Json, Overrides
from fusefleet.cli.terminal.printing import printable, table
from fusefleet.configs.errors import InputError
from fusefleet.configs.recipes import NAMES, list_recipes, read_recipe

SCHEMA = "fusefleet.schema.json"


def init(
    recipe: Annotated[
        str, typer.Argument(metavar="[RECIPE]", help=f"One of {', '.join(NAMES)}.", autocompletion=lambda: NAMES)
    ] = "demo",
    to: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it; - prints it.")] = Path("spec.yaml"),
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="In place of RECIPE: choose all settings to suit this data.")
    ] = None,
    arch: Annotated[str | None, typer.Option(metavar="NAME", help="With --data: a built-in model, or a file.")] = None,
    overrides: Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Only list the recipes.")] = False,
    as_json: Json = False,
) -> None:
    """Write a commented spec from a recipe, or for your data.

    Beside it goes fusefleet.schema.json, with which an editor completes and checks its keys.

    Examples:
      fusefleet init --list
      fusefleet init --data insects --set train.time_budget=10m
      fusefleet init photos --set data.path=insects --set train.epochs=3
    """
    if listing:
        recipes = list_recipes()
        rows = [(one.name, one.summary) for one in recipes]
        print(json.dumps(list(map(vars, recipes))) if as_json else table(("recipe", "what it is"), rows, left=2))
        return
    from fusefleet.configs.schema import spec_schema

    if recipe.endswith((".yaml", ".yml")):
        raise InputError(f"the argument is a recipe's name; for a file, write --to {recipe}")
    if arch and not data:
        raise InputError("--arch goes with --data; with a recipe, write --set model.arch=NAME")
    text = _chosen(data, arch, overrides) if data else read_recipe(recipe).text
    text = _edited(text, overrides) if overrides else text
    if str(to) == "-":
        print(text, end="")
        return
    try:
        with to.open("w" if force else "x", encoding="utf-8") as file:
            file.write(f"# yaml-language-server: $schema={SCHEMA}\n{text}")
        to.with_name(SCHEMA).write_text(json.dumps(spec_schema(), indent=2), "utf-8")
    except FileExistsError:
        raise InputError(f"{to} exists; give another file with --to, or replace it with --force") from None
    except OSError as error:
        raise InputError(f"cannot write {error.filename or to}: {error.strerror}") from None
    if as_json:
        print(json.dumps({"path": str(to), "recipe": None if data else recipe}))
    else:
        path = printable(shlex.quote(str(to)))
        source = "for your data." if data else f"from the recipe `{recipe}`; `fusefleet init --list` has others."
        print(f"Wrote {path} {source}")
        print(f"Edit it, and then: fusefleet check {path} && fusefleet train {path}")


def _chosen(data: Path, arch: str | None, overrides: list[str] | None) -> str:
    """A spec chosen to suit the data, headed by comments that give the reasons for its settings."""
    from fusefleet.cli.specs.starting import first_document
    from fusefleet.configs.yaml12 import to_yaml

    if not data.exists():
        raise InputError(f"--data: {data} does not exist")
    document, reasons = first_document(
        data.absolute(), os.path.abspath(arch) if arch and "." in arch else arch, None, overrides, remote=False
    )
    document["model"] = {key: value for key, value in document["model"].items() if value is not None}
    return "".join(f"# {printable(line)}\n" for line in reasons) + to_yaml(document)


def _edited(text: str, overrides: list[str]) -> str:
    from fusefleet.cli.specs.overrides import apply, checked
    from fusefleet.configs.document import parse_document
    from fusefleet.configs.yaml_comments import to_yaml_like

    apply(document := parse_document(text), overrides)
    checked(document, None)
    return to_yaml_like(document, text)
