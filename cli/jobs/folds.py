"""`fusefleet train --folds`: a sweep over the folds, and its out-of-fold predictions."""

import os
from collections.abc import Callable
from pathlib import Path

from fusefleet.cli.jobs.converting import Conversion
from fusefleet.cli.jobs.sweeping import (
    ID_FILE,
    download_folds,
    metric_title,
    run_sweep,
    save_spec,
    score_text,
    write_csv,
)
from fusefleet.cli.terminal.progress import ProgressDisplay
from fusefleet.client import Client, Sweep
from fusefleet.configs.overrides import Document, put
from fusefleet.configs.spec import JobSpec, paths_of
from fusefleet.configs.sweep import FOLD

PREDICTIONS = "out_of_fold.csv"


def run_folds(
    choose: Callable[[JobSpec | None], JobSpec],
    folds: int,
    out: Path,
    server: str | None,
    resume: bool,
    as_json: bool,
    conversion: Conversion | None,
) -> int:
    chosen: list[JobSpec] = []

    def document() -> Document:
        chosen.append(spec := conversion.run(choose(None)) if conversion else choose(None))
        base = spec.model_dump(mode="json", exclude_none=True)
        put(base, "data.split.folds", folds)
        return base | {"sweep": {"parameters": {FOLD: {"grid": list(range(folds))}}}}

    def collect(client: Client, sweep: Sweep, out: Path, meter: ProgressDisplay) -> str:
        from fusefleet.checkpoints.format import read_checkpoint
        from fusefleet.trainer.scoring.out_of_fold import out_of_fold_rows

        assert sweep.best
        files = download_folds(client, sweep, out, meter)
        save_spec(spec := client.job(sweep.best["job"]).spec, out)
        mean = f"Mean {metric_title(sweep)} over {len(files)} folds: {score_text(sweep, sweep.best)}"
        ensemble = f"`fusefleet predict {out} ...` averages the models."
        # A server's paths may be those of uploads, whose files lie here under the names that the user gave.
        local = paths_of((chosen or [choose(None)])[0]) if server else {}
        if (path := local.get("data.path") or spec["data"].get("path")) and not os.path.exists(path):
            return f"{mean}\n{ensemble} The data is only on the server, so there is no {PREDICTIONS}"
        checkpoints = (read_checkpoint(file) for file in files.values())
        write_csv(out / PREDICTIONS, out_of_fold_rows(checkpoints, local, meter.show))
        return f"{mean}\nSaved {out / PREDICTIONS}. {ensemble}"

    try:
        return run_sweep(document, out, server, resume, as_json, collect)
    finally:
        if conversion and chosen and not (out / ID_FILE).exists():  # so that the same command can be tried again
            conversion.path.unlink(missing_ok=True)
