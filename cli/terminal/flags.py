"""The arguments that several commands take, and how a shell completes them."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Any, get_args

import typer


def complete_job(ctx: typer.Context, incomplete: str) -> list[tuple[str, str]]:
    from fusefleet.client import Client, ClientError

    try:
        with Client(ctx.params.get("server"), timeout=2, retry_seconds=0) as client:
            newest = list(islice(client.jobs(), 100))
    except (ClientError, ValueError):
        return []
    # A shell reads what we print as code, so a job's name has no place in it.
    return [(job.id, job.state) for job in newest if (job.id + job.state).isalnum() and job.id.startswith(incomplete)]


def _complete_key(incomplete: str) -> list[str]:
    from fusefleet.configs.spec import JobSpec

    def keys(hint: Any) -> list[str]:
        if not hasattr(hint, "model_fields"):
            return [] if ... in get_args(hint) else [key for inner in get_args(hint) for key in keys(inner)]
        return [f".{name}{rest}" for name, one in hint.model_fields.items() for rest in keys(one.annotation) or ["="]]

    return sorted({key[1:] for key in keys(JobSpec) if key[1:].startswith(incomplete)})


Spec = Annotated[Path, typer.Argument(metavar="SPEC", help="The job's spec, YAML or JSON.")]
Checkpoint = Annotated[
    Path, typer.Argument(metavar="CHECKPOINT", help="A checkpoint, a `train` folder, or job:ID/best.")
]
JobId = Annotated[str, typer.Argument(metavar="ID", help="As `fusefleet jobs` lists it.", autocompletion=complete_job)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Watch = Annotated[bool, typer.Option("--watch", "-w", help="Show its progress until it stops. Ctrl-C leaves it be.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a key of the spec, as in train.epochs=3. Repeat it for more.",
        autocompletion=_complete_key,
    ),
]
DataKeys = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Say how the data is read, as in 'data.pixel_range=[0, 4095]'."),
]
Tta = Annotated[
    bool | None,
    typer.Option(
        "--tta/--no-tta", help="Average over mirror images. By default as `train.tta` was.", show_default=False
    ),
]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="The coordinator, with its token in FUSEFLEET_TOKEN. By default FUSEFLEET_SERVER, or this machine's.",
    ),
]


AnySize = Annotated[
    bool, typer.Option("--any-size", help="For .onnx: take an image of any size, and resize it as `predict` does.")
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A new or empty folder for the results.", show_default="runs/DATE-TIME"),
]
