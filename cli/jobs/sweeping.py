"""What `fusefleet sweep` and `train --folds` do: find a coordinator, submit, watch, and collect the results."""

import csv
import io
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fusefleet.cli.jobs.connecting import refusals_as_input_errors, reply_json
from fusefleet.cli.jobs.own_coordinator import HOME, client_for_run, pausing_on_interrupt
from fusefleet.cli.jobs.uploading import with_uploads
from fusefleet.cli.jobs.watching import POLL_S, SILENCE_S, job_meter
from fusefleet.cli.specs.overrides import read
from fusefleet.cli.terminal.printing import complain, printable_lines, table
from fusefleet.cli.terminal.progress import ProgressDisplay
from fusefleet.client import Client, ClientError, Sweep
from fusefleet.configs.data_paths import resolve_path
from fusefleet.configs.document import PATHS
from fusefleet.configs.errors import InputError
from fusefleet.configs.overrides import Document
from fusefleet.configs.spreadsheets import as_text
from fusefleet.configs.tasks import METRICS
from fusefleet.configs.yaml12 import to_yaml
from fusefleet.system.atomic import replacing

ID_FILE = "sweep-id"
COLUMNS = ("trial", "job", "state", "steps", "score")
_ENDED = ("succeeded", "failed", "pruned", "cancelled")

Collect = Callable[[Client, Sweep, Path, ProgressDisplay], str]  # saves the results, and says what they are


def read_sweep(path: Path, overrides: list[str] | None, *, remote: bool) -> Document:
    """Reads a sweep's spec and checks all but its data. Paths among its choices start from the spec's folder too."""
    from fusefleet.configs.sweep import split_sweep, valid_trials

    document = read(path, overrides, remote=remote)
    try:
        base, search = split_sweep(document)
        valid_trials(base, search)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for key in set(PATHS) & search.parameters.keys():
        for values in filter(None, document["sweep"]["parameters"][key].values()):
            found = [resolve_path(one, path.absolute().parent) if isinstance(one, str) else "" for one in values]
            values[:] = [own if os.path.exists(own) else given for given, own in zip(values, found, strict=True)]
    return document


def run_sweep(
    choose: Callable[[], Document], out: Path, server: str | None, resume: bool, as_json: bool, collect: Collect
) -> int:
    """`choose` makes the spec of a new sweep. Returns the exit status."""
    sweep, is_old = None, resume and os.path.exists(out / (HOME if server is None else ID_FILE))

    def keep() -> bool:
        return is_old or sweep is not None

    try:
        with client_for_run(out, server, is_old, keep) as client:
            with refusals_as_input_errors(client):
                sweep = _resumed(client, out, local=server is None) if is_old else None
            document = None if sweep else choose()
            with job_meter("checking", as_json) as meter:
                with refusals_as_input_errors(client):
                    sweep = sweep or with_uploads(client, document or {}, meter, client.submit_sweep)
                (out / ID_FILE).write_text(f"{sweep.id}\n")
                sweep = _watch(client, sweep, meter)
                write_csv(
                    out / "trials.csv",
                    [_columns(sweep), *([row[key] for key in _columns(sweep)] for row in sweep.trials)],
                )
                results = collect(client, sweep, out, meter) if sweep.best else "No setting has a score yet."
            with suppress(BrokenPipeError):
                print(
                    reply_json(sweep, out=str(out))
                    if as_json
                    else f"{trials_table(sweep)}\n\n{printable_lines(results)}"
                )
            if sweep.error:
                complain(f"error: sweep {sweep.id} failed: {sweep.error.message}")
            elif sweep.state != "succeeded":
                complain(f"{sweep.state.capitalize()}. To go on, run the same command with --resume and --out {out}")
            return int(sweep.state != "succeeded")
    except KeyboardInterrupt:
        message = "Stopped at once. --resume goes on with the sweep" if keep() else "Interrupted; nothing was kept."
    except (ClientError, OSError) as error:
        message = f"error: {error}" + (f"\nSweep {sweep.id} is still with {server}" if sweep and server else "")
    complain(message)
    return 1


def collect_search(client: Client, sweep: Sweep, out: Path, meter: ProgressDisplay) -> str:
    assert sweep.best
    job = client.job(sweep.best["job"])
    client.download(job.id, "best", out / "best.h5", progress=meter.transfer("saving"))
    save_spec(job.spec, out)
    values = ", ".join(
        f"{key}={_cell(sweep.best[key])}" for key in _columns(sweep)[len(COLUMNS) :] if key != "data.split.fold"
    )
    found = f"Best: trial {sweep.best['trial']}, with {metric_title(sweep)} {score_text(sweep, sweep.best)}: {values}"
    saved = f"Saved best.h5, spec.yaml and trials.csv in {out}"
    if len(sweep.best["jobs"]) == 1:
        return f"{found}\n{saved}"
    download_folds(client, sweep, out / "folds", meter)
    return f"{found}\n{saved}. best.h5 is its first fold's; {out / 'folds'} has them all, as an ensemble"


def download_folds(client: Client, sweep: Sweep, folder: Path, meter: ProgressDisplay) -> dict[int, Path]:
    """The best setting's checkpoints, by fold."""
    files = {}
    for row in (row for row in sweep.trials if sweep.best and row["job"] in sweep.best["jobs"]):
        (own := folder / f"fold-{row['data.split.fold']}").mkdir(parents=True, exist_ok=True)
        files[row["data.split.fold"]] = client.download(
            row["job"], "best", own / "best.h5", progress=meter.transfer("saving")
        )
    return files


def save_spec(spec: Document, out: Path) -> None:
    with replacing(out / "spec.yaml") as file:
        file.write(to_yaml(spec).encode())


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        value = json.dumps(value) if isinstance(value, list | dict | bool) else value
        return as_text(value) if isinstance(value, str) else value

    with replacing(path) as file:
        csv.writer(text := io.TextIOWrapper(file, "utf-8", newline="")).writerows(map(cell, row) for row in rows)
        text.detach()


def trials_table(sweep: Sweep) -> str:
    columns = _columns(sweep)
    rows = [[score_text(sweep, row) if key == "score" else _cell(row[key]) for key in columns] for row in sweep.trials]
    return table([sweep.metric if key == "score" else key for key in columns], rows, left=3)


def metric_title(sweep: Sweep) -> str:
    return METRICS[sweep.metric].title if sweep.metric in METRICS else "validation loss"


def score_text(sweep: Sweep, row: dict[str, Any] | None) -> str:
    """With the standard deviation over the folds, if there is one."""
    show = METRICS[sweep.metric].show if sweep.metric in METRICS else "{:.4g}".format
    if row is None or row["score"] is None:
        return "-"
    return show(row["score"]) + ("" if row.get("spread") is None else f" ± {show(row['spread'])}")


def _resumed(client: Client, out: Path, *, local: bool) -> Sweep | None:
    sweep = next(client.sweeps(), None) if local else client.sweep((out / ID_FILE).read_text().strip())
    if sweep and sweep.stopping:
        sweep = client.wait_for_sweep(sweep.id)
    return client.resume_sweep(sweep.id) if sweep and sweep.state not in ("succeeded", "failed") else sweep


def _watch(client: Client, sweep: Sweep, meter: ProgressDisplay) -> Sweep:
    client.retry_seconds = SILENCE_S  # a coordinator can be restarted while its trials go on
    told = {row["trial"] for row in sweep.trials if row["state"] in _ENDED}
    meter.say(f"Sweep {sweep.id} ({sweep.name}): {sweep.total_trials} trials")
    with pausing_on_interrupt(lambda: client.pause_sweep(sweep.id), meter) as pause_if_interrupted:
        while not sweep.stopped:
            time.sleep(POLL_S)
            pause_if_interrupted()
            sweep = client.sweep(sweep.id)
            for row in (row for row in sweep.trials if row["state"] in _ENDED and row["trial"] not in told):
                told.add(row["trial"])
                result = sweep.failures.get(str(row["trial"])) or f"{metric_title(sweep)} {score_text(sweep, row)}"
                meter.say(f"trial {row['trial']} {row['state']} at step {row['steps']}: {result}")
            meter.show(
                "trials",
                len(told),
                sweep.total_trials,
                f"{len(told)}/{sweep.total_trials}  best {score_text(sweep, sweep.best)}",
            )
    return sweep


def _columns(sweep: Sweep) -> list[str]:
    return [*COLUMNS, *sweep.spec["sweep"]["parameters"]]


def _cell(value: Any) -> str:
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)
