"""`fusefleet upload`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.configs.errors import InputError


def upload(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A folder, a manifest, a zip or tar archive, arrays or weights.")
    ],
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="By default, PATH's own.")] = None,
    server: Annotated[str | None, typer.Option(metavar="URL", help="By default, FUSEFLEET_SERVER.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Send a data set to a coordinator, with the token in FUSEFLEET_TOKEN. It replaces one of the same name.

    Example: fusefleet upload photos/
    """
    import json

    from fusefleet.cli.uploading import name_for, pack, send
    from fusefleet.client import ApiError, Client, ClientError

    body, inner = pack(path)
    try:
        with Client(server) as client:
            dataset = send(client, name or name_for(path), body, lambda line: print(line, file=sys.stderr))
    except ValueError as error:
        raise InputError(str(error)) from None
    except (ClientError, OSError) as error:
        if isinstance(error, ApiError) and error.status < 500:
            raise InputError(error.detail + ("; set FUSEFLEET_TOKEN" if error.status == 401 else "")) from None
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    if as_json:
        print(json.dumps(dataset.model_dump(mode="json") | {"path": dataset.name + inner}))
    else:
        size = f"{dataset.files:,} file(s), {dataset.size / 1e6:,.1f} MB"
        print(f"Uploaded {size}. In a spec, its path is {dataset.name}{inner}")
