"""`fusefleet init`."""

import io
import json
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
    overrides: Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Only list the recipes.")] = False,
    as_json: Json = False,
) -> None:
    """Write a commented spec from a recipe.

    Beside it goes fusefleet.schema.json, with which an editor completes and checks its keys.

    Examples:
      fusefleet init --list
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
    text = read_recipe(recipe).text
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
        print(json.dumps({"path": str(to), "recipe": recipe}))
    else:
        path = printable(shlex.quote(str(to)))
        print(f"Wrote {path} from the recipe `{recipe}`; `fusefleet init --list` has others.")
        print(f"Edit it, and then: fusefleet check {path} && fusefleet train {path}")


def _edited(text: str, overrides: list[str]) -> str:
    """With its comments."""
    from ruamel.yaml import YAML

    from fusefleet.cli.specs.overrides import apply, checked
    from fusefleet.configs.document import parse_document

    yaml, edited = YAML(), io.StringIO()
    yaml.width = 1 << 16
    apply(document := yaml.load(text), overrides)
    yaml.dump(document, edited)
    checked(parse_document(edited.getvalue()), None)
    return edited.getvalue()
