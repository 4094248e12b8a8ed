"""`fusefleet evaluate`: a checkpoint's results on a test set."""

import csv
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fusefleet.cli.models.finding import data_keys, load_checkpoints
from fusefleet.cli.terminal.flags import Checkpoint, DataKeys, Json, Server, Tta
from fusefleet.cli.terminal.printing import printable, table, warn
from fusefleet.cli.terminal.progress import progress_line
from fusefleet.configs.errors import InputError
from fusefleet.configs.spreadsheets import as_text

_MAX_CLASSES, _MAX_MATRIX_CLASSES, _MAX_LISTED = 100, 12, 10  # in the tables
_CASE_COLUMNS = ("case", "class", "dice", "hd95")


class SplitName(StrEnum):
    test = "test"
    val = "val"
    train = "train"


def evaluate(
    checkpoint: Checkpoint,
    data: Annotated[
        list[Path],
        typer.Argument(metavar="DATA", help="Any more checkpoints, for an ensemble; then data, as `data.path` is."),
    ],
    split: Annotated[SplitName | None, typer.Option(help="By default the first of these that DATA has.")] = None,
    tta: Tta = None,
    overrides: DataKeys = None,
    server: Server = None,
    as_json: Json = False,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="For masks of volumes: print Dice and HD95 for each case and class as CSV.")
    ] = False,
) -> None:
    """Measure a model on labelled data.

    It gives the task's scores, those of each class, and the worst mistakes.

    Example: fusefleet evaluate run/best.h5 photos/test
    """
    from fusefleet.system.strict_json import to_json
    from fusefleet.trainer.data.scored import open_test_set
    from fusefleet.trainer.scoring import evaluation
    from fusefleet.trainer.scoring.models import Models

    model, *_ = checkpoints = load_checkpoints([checkpoint, *data[:-1]], server)
    if as_csv and (as_json or not (model.preprocessing.is_for_volumes and model.spec.data.per_pixel)):
        raise InputError("--csv goes with a model that makes masks of volumes, and not with --json; try --json alone")
    with progress_line() as progress:
        scored = open_test_set(data[-1], split and str(split), model, data_keys(model, overrides), progress)
        dataset = scored.data
        assert dataset.val
        with Models(checkpoints, len(dataset.val), progress, tta=tta) as models:
            result = evaluation.evaluate(models.scorer, models.outputs, dataset, dataset.val, None, progress)
    notes = [*dataset.notes, *filter(None, [result.remark])]
    for note in notes:
        warn(note)
    if as_csv:
        rows = [
            [as_text(printable(cell)) if isinstance(cell, str) else cell for cell in row]
            for row in _cases(result.details)
        ]
        csv.writer(sys.stdout).writerows([_CASE_COLUMNS, *rows])
    elif as_json:
        place: dict[str, Any] = {"step": model.step, "epoch": model.run_state.epoch, "samples": len(dataset.val)}
        place |= {"split": scored.split, "trained_on": scored.trained_on, "notes": notes}
        print(to_json(place | result.metrics | result.details))
    else:
        summary = ", ".join(f"{name} {value:.4f}" for name, value in result.metrics.items())
        what = "All of the data" if scored.split == "all" else f"The {scored.split} split"
        print(*_tables(result.details, model.classes), f"{what}, {len(dataset.val):,} samples: {summary}", sep="\n\n")


def _cases(details: dict[str, Any]) -> list[list[Any]]:
    """Only volumes have scores for each case and class."""
    cases = details.get("cases", [])
    return [
        [case["sample"], one["name"], one["dice"], one["hd95"]] for case in cases for one in case.get("classes", ())
    ]


def _tables(details: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    def of(rows: list[dict[str, Any]], left: int) -> list[str]:
        keys = [key for key in rows[0] if key not in ("index", "curve", "points")] if rows else []
        keys.sort(key=lambda key: not isinstance(rows[0][key], str))
        return [table(keys, [[_cell(row.get(key)) for key in keys] for row in rows], left)] if rows else []

    classes, worst = details["classes"], details["worst"][:_MAX_LISTED]
    if len(classes) > _MAX_CLASSES:
        classes = sorted(classes, key=lambda one: 2 if one.get("recall") is None else one["recall"])[:_MAX_CLASSES]
    confusion = of(details.get("confusions", [])[:_MAX_LISTED], 2)
    if len(names) <= _MAX_MATRIX_CLASSES and "confusion_matrix" in details:
        rows = [[name, *map(_cell, counts)] for name, counts in zip(names, details["confusion_matrix"], strict=True)]
        confusion = [table(["label \\ predicted", *names], rows)]
    cases = [list(map(_cell, row)) for row in _cases(details)]
    more = f"\nand {len(cases) - _MAX_CLASSES:,} more; --csv lists all" * (len(cases) > _MAX_CLASSES)
    return [
        *([table(_CASE_COLUMNS, cases[:_MAX_CLASSES], 2) + more] if cases else []),
        *of(classes, 1),
        *confusion,
        *(f"Worst mistakes:\n{text}" for text in of(worst, 3 if worst and "label" in worst[0] else 1)),
    ]


def _cell(value: str | int | float | None) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
