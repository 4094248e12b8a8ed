"""`fusefleet upload`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import Json, Server
from fusefleet.cli.terminal.printing import local_time
from fusefleet.cli.terminal.progress import open_meter


def upload(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A folder, a table, a zip or tar archive, arrays or weights.")
    ],
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="By default, PATH's own.")] = None,
    replace: Annotated[
        bool | None,
        typer.Option(
            "--replace/--no-replace",
            help="Whether to replace an upload of that name. Jobs that use it keep their version.",
            show_default="ask on a terminal, else replace one that is not in use",
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The code page of a zip whose names are not UTF-8, such as cp850."),
    ] = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Send a data set to a coordinator.

    Example: fusefleet upload photos/ --name insects
    """
    from fusefleet.cli.jobs.connecting import connect, on_ctrl_c, reply_json
    from fusefleet.cli.jobs.uploading import name_for, pack, send
    from fusefleet.configs.errors import InputError

    name = name or name_for(path)
    with on_ctrl_c("Interrupted. The coordinator drops an upload that it has not finished."), connect(server) as client:
        old = next((dataset for dataset in client.datasets() if dataset.name == name), None)
        if old and replace is None and sys.stdin.isatty() and sys.stderr.isatty():
            made = f"{old.files:,} file(s), from {local_time(old.created_at)}"
            replace = typer.confirm(f"There is an upload called {name} already ({made}). Replace it?", err=True)
        if old and replace is False:
            raise InputError(f"there is an upload called {name} already; choose another --name, or give --replace")
        with open_meter("listing") as meter:
            body, inner = pack(path)
            dataset = send(
                client, name, body, meter, replace=old if old and replace else replace is not False, encoding=encoding
            )
    if as_json:
        print(reply_json(dataset, path=dataset.name + inner))
    else:
        size = f"{dataset.files:,} file(s), {dataset.size / 1e6:,.1f} MB"
        instead = ", in place of the earlier upload" if old and old.version != dataset.version else ""
        print(f"Uploaded {size}{instead}. In a spec, its path is {dataset.name}{inner}")
