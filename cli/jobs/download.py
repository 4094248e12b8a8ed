"""`fusefleet download`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fusefleet.cli.terminal.flags import AnySize, JobId, Json, Server
from fusefleet.cli.terminal.printing import printable
from fusefleet.cli.terminal.progress import open_meter
from fusefleet.configs.errors import InputError

if TYPE_CHECKING:
    from fusefleet.client.client import Format

_FORMATS: "dict[str, Format]" = {
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".onnx": "onnx",
    ".safetensors": "safetensors",
    ".txt": "text",
}


def download(
    job_id: JobId,
    name: Annotated[
        str,
        typer.Argument(
            metavar="[CHECKPOINT]", help="best, latest or step-N.", autocompletion=lambda: ["best", "latest"]
        ),
    ] = "best",
    to: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Its ending picks .h5, .onnx, .safetensors or .txt. By default, or in a folder, ID-CHECKPOINT.h5.",
        ),
    ] = None,
    any_size: AnySize = False,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Fetch a job's checkpoint, or an export of it.

    The file appears once it is whole and its SHA-256 is right. After a cut, the same command fetches only the rest.

    Examples:
      fusefleet download 3f9a1c0b7d2e
      fusefleet download 3f9a1c0b7d2e latest --to model.onnx
    """
    from fusefleet.cli.jobs.connecting import connect, on_ctrl_c

    if to is None or to.is_dir():
        to = (to or Path()) / f"{job_id}-{name}.h5".replace("/", "-")
    if (kind := _FORMATS.get(to.suffix.lower())) is None:
        raise InputError(f"--to: {to} must be a folder, or end in one of {', '.join(_FORMATS)}")
    if any_size and kind != "onnx":
        raise InputError(f"--any-size goes only with an ONNX file, but {to} does not end in .onnx")
    kind = "onnx_any_size" if any_size else kind
    with (
        on_ctrl_c("Interrupted. The same command goes on from here."),
        connect(server) as client,
        open_meter("asking" if kind == "hdf5" else "exporting") as meter,
    ):
        client.job(job_id)  # before any folder is made
        try:
            to.parent.mkdir(parents=True, exist_ok=True)
            client.download(job_id, name, to, format=kind, progress=meter.transfer("downloading"))
        except OSError as error:
            raise InputError(f"cannot write {to}: {error.strerror}") from None
    size = to.stat().st_size
    facts = {"path": str(to), "format": kind, "size": size}
    print(json.dumps(facts) if as_json else f"Saved {printable(str(to))} ({size / 1e6:,.1f} MB)")
