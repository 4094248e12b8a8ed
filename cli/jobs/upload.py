"""`fusefleet upload`."""

from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import Json, Server
from fusefleet.cli.terminal.progress import open_meter


def upload(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A folder, a manifest, a zip or tar archive, arrays or weights.")
    ],
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="By default, PATH's own.")] = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Send a data set to a coordinator.

    It replaces one of the same name.

    Example: fusefleet upload photos/ --name insects
    """
    from fusefleet.cli.jobs.connecting import connect, on_ctrl_c, reply_json
    from fusefleet.cli.jobs.uploading import name_for, pack, send

    with (
        on_ctrl_c("Interrupted. Unless all had been sent, the coordinator keeps none of it."),
        connect(server) as client,
        open_meter("listing") as meter,
    ):
        body, inner = pack(path)
        dataset = send(client, name or name_for(path), body, meter)
    if as_json:
        print(reply_json(dataset, path=dataset.name + inner))
    else:
        size = f"{dataset.files:,} file(s), {dataset.size / 1e6:,.1f} MB"
        print(f"Uploaded {size}. In a spec, its path is {dataset.name}{inner}")
