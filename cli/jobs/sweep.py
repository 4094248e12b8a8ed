"""`fusefleet sweep` and `sweeps`."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from fusefleet.cli.terminal.flags import Json, Out, Overrides, Server, Spec
from fusefleet.cli.terminal.printing import printable_lines, table
from fusefleet.configs.errors import InputError


def sweep(
    spec: Spec,
    out: Out = None,
    overrides: Overrides = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Run it on this coordinator, uploading data that it lacks.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the sweep in DIR, or start it if there is none.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print only the sweep and `out`, as JSON, at the end.")
    ] = False,
) -> None:
    """Search for the best settings, as the spec's `sweep` section says.

    Leaves best.h5, the winner's spec.yaml and trials.csv in DIR. Ctrl-C pauses it.

    Example: fusefleet sweep spec.yaml --out runs/search --set sweep.trials=24
    """
    from fusefleet.cli.jobs.sweeping import collect_search, read_sweep, run_sweep

    if out is None and resume:
        raise InputError("--resume needs --out, with the folder of the sweep to go on with")
    document = read_sweep(spec, overrides, remote=server is not None)
    out = out or Path("runs", time.strftime("%Y%m%d-%H%M%S"))
    raise typer.Exit(run_sweep(lambda: document, out, server, resume, as_json, collect_search))


def sweeps(
    action: Annotated[
        Literal["list", "show", "pause", "resume", "cancel", "delete"],
        typer.Argument(metavar="[list|show|pause|resume|cancel|delete]"),
    ] = "list",
    sweep_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """List a coordinator's sweeps, or show or control one.

    Example: fusefleet sweeps show 3f9a1c0b7d2e
    """
    from fusefleet.cli.jobs.connecting import connect, reply_json
    from fusefleet.cli.jobs.sweeping import score_text, trials_table

    if (action == "list") != (sweep_id is None):
        raise InputError("`list` takes no ID, and the others take one")
    with connect(server) as client:
        if sweep_id is None:
            found = list(client.sweeps())
            rows = [
                (one.id, one.name, one.state, f"{len(one.trials)}/{one.total_trials}", score_text(one, one.best))
                for one in found
            ]
            columns = "id", "name", "state", "trials", "best"
            print(f"[{', '.join(map(reply_json, found))}]" if as_json else table(columns, rows, left=3))
        elif action == "delete":
            client.delete_sweep(sweep_id)
            print('{"deleted": true}' if as_json else f"Sweep {sweep_id} is deleted")
        else:
            one = getattr(client, "sweep" if action == "show" else f"{action}_sweep")(sweep_id)
            state = printable_lines(f"Sweep {one.id} is {'stopping' if one.stopping else one.state}")
            print(reply_json(one) if as_json else f"{trials_table(one)}\n\n{state}" if action == "show" else state)
