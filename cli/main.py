"""The `fusefleet` command. A command's module imports what it needs inside its function, to keep `--help` quick."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from fusefleet.cli import cache, check, doctor, evaluate, export, model, predict, profile, serve, train, upload, worker
from fusefleet.configs.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(train.train)
app.command()(serve.serve)
app.command()(worker.worker)
app.command()(check.check)
app.command()(evaluate.evaluate)
app.command()(predict.predict)
app.command()(export.export)
app.command()(upload.upload)
app.command()(cache.cache)
app.command()(profile.profile)
app.command()(model.model)
app.command()(doctor.doctor)
app.command("_check", hidden=True)(worker.check_for_coordinator)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fusefleet {version('fusefleet')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train convolutional networks on CPUs.

    Exit status: 0 done, 1 the job failed, 2 bad input.
    """


def main() -> None:
    gc.set_threshold(50_000)  # imports and the compiler make many objects that last, and little garbage
    atexit.register(gc.freeze)  # which spares the exit a last search among them
    try:
        app(prog_name="fusefleet")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
