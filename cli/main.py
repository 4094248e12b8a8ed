"""The `fusefleet` command. A command's module imports what it needs inside its function, to keep `--help` quick."""

import atexit
import errno
import gc
import importlib
import inspect
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from fusefleet.cli.terminal.printing import complain
from fusefleet.configs.errors import InputError

# Each command, in the order of `--help`, and the module that has a function of its name.
COMMANDS = {
    "init": "specs.init",
    "check": "specs.check",
    "convert": "models.convert",
    "train": "jobs.train",
    "sweep": "jobs.sweep",
    "evaluate": "models.evaluate",
    "predict": "models.predict",
    "export": "models.export",
    "serve": "serve",
    "dashboard": "jobs.dashboard",
    "submit": "jobs.submit",
    "jobs": "jobs.status",
    "status": "jobs.status",
    "logs": "jobs.logs",
    "pause": "jobs.control",
    "resume": "jobs.submit",
    "cancel": "jobs.control",
    "delete": "jobs.control",
    "sweeps": "jobs.sweep",
    "upload": "jobs.upload",
    "download": "jobs.download",
    **dict.fromkeys(("login", "users", "tokens", "share", "audit"), "users.commands"),
    "worker": "machine.worker",
    "profile": "specs.profile",
    "bench": "bench.command",
    "model": "specs.model",
    "schema": "specs.schema",
    "doctor": "machine.doctor",
    "cache": "machine.cache",
    "_check": "machine.worker",
    "_convert": "models.convert",
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fusefleet {version('fusefleet')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train convolutional networks on CPUs.

    Exit status: 0 done, 1 the job failed, 2 bad input.

    Examples:
      fusefleet train --data photos/ --arch resnet18 --weights hf:timm/resnet18.a1_in1k
      fusefleet init && fusefleet train spec.yaml
      fusefleet submit --help
    """


def _help(function: object) -> str:
    return (inspect.getdoc(function) or "").replace("\nExample", "\n\b\nExample")  # \b: keep this paragraph's lines


def build_app(names: Iterable[str]) -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 120}
    app = typer.Typer(
        no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, context_settings=settings
    )
    app.callback(help=_help(_root))(_root)
    for name in names:
        function = getattr(importlib.import_module(f"fusefleet.cli.{COMMANDS[name]}"), name)
        app.command(name, help=_help(function), hidden=name.startswith("_"))(function)
    return app


def main() -> None:
    gc.set_threshold(50_000)  # imports and the compiler make many objects that last, and little garbage
    atexit.register(gc.freeze)  # so that no garbage collection walks them at exit
    # httpx would load a command line of its own, with click, rich and pygments: half of a client command's start.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        build_app(COMMANDS.keys() & sys.argv[1:2] or COMMANDS)(prog_name="fusefleet")
    except InputError as error:
        complain(f"error: {error}")
        sys.exit(2)
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        complain("error: this needs more memory than a process may have here; use a smaller model, batch or image size")
        sys.exit(2)
