"""`fusefleet predict`: a checkpoint's answers for image files."""

import csv
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusefleet.cli.models.finding import data_keys, load_checkpoints, more_checkpoints
from fusefleet.cli.terminal.flags import Checkpoint, DataKeys, Server, Tta
from fusefleet.cli.terminal.printing import printable, warn
from fusefleet.cli.terminal.progress import progress_line
from fusefleet.configs.errors import InputError
from fusefleet.configs.spreadsheets import as_text

if TYPE_CHECKING:
    from fusefleet.trainer.scoring.models import Models
    from fusefleet.trainer.tasks.base import Task

Line = dict[str, Any]  # `path`, the task's answer, and whatever else was asked for


def predict(
    checkpoint: Checkpoint,
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Any more checkpoints, for an ensemble; then images, scans or folders."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each image.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV: the path, and what is predicted.")] = False,
    top: Annotated[int | None, typer.Option(min=1, metavar="K", help="Give only the K highest scores.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For masks and activation maps; by default, predictions/.")
    ] = None,
    tta: Tta = None,
    features: Annotated[
        bool, typer.Option("--features", help="Also give the last layer's input; JSON unless --csv.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Also draw what the model looks at in each image.")
    ] = False,
    overrides: DataKeys = None,
    server: Server = None,
) -> None:
    """Predict images' classes, labels, amounts or masks.

    Unreadable files are named, and make the exit status 2.

    Examples:
      fusefleet predict run/best.h5 new-photos/ --csv > labels.csv
      fusefleet predict run/best.h5 scans/ --out masks/
      fusefleet predict a/best.h5 b/best.h5 new-photos/ --tta
    """
    from fusefleet.checkpoints.export import predicting_graph
    from fusefleet.trainer.data.files.drawing import save_png, write_mask
    from fusefleet.trainer.data.files.raw import UnreadableError
    from fusefleet.trainer.data.files.tree import shown
    from fusefleet.trainer.data.masks.legend import Legend
    from fusefleet.trainer.data.volumes import formats, unlabelled
    from fusefleet.trainer.scoring import explaining
    from fusefleet.trainer.scoring.models import Models
    from fusefleet.trainer.scoring.volumes import ScanPrediction, predictor_for

    if as_json and as_csv:
        raise InputError("give --json or --csv, not both")
    more = more_checkpoints(paths)
    model, *others = checkpoints = load_checkpoints([checkpoint, *paths[:more]], server)
    if others and (features or explain):
        raise InputError("--features and --explain are one model's; give only one checkpoint")
    graph, reading = predicting_graph(model), data_keys(model, overrides)
    watched = [explaining.feature_layer(graph)] if features else []
    watched += [explaining.map_layer(graph)] if explain else []
    legend = Legend.of_model(model) if model.spec.data.per_pixel else None
    if out and not (legend or explain):
        raise InputError("--out is the folder for masks, and this model makes none; redirect the output to a file")
    folder = (out or Path("predictions")) if legend or explain else None
    if model.preprocessing.is_for_volumes:
        images = unlabelled.find_scans(paths[more:], model.preprocessing.input_shape[0], skipping=folder)
        files = unlabelled.mask_paths(images, folder) if folder else {}
    else:
        images = _images(paths[more:], skipping=folder)
        files = _picture_paths(images, folder) if folder else {}
    with progress_line() as progress:
        models = Models(checkpoints, len(images), progress, tta=tta, watched=watched)
    width, unreadable = min(max(len(str(path)) for path in images), 60), 0
    emit: Callable[[Line], None] = _print_json if as_json or features else partial(_print_row, models.task, top, width)
    emit = _csv_printer(models, top) if as_csv else emit
    with models, nullcontext(_no_progress) if sys.stdout.isatty() else progress_line() as progress:
        predictor, explainer = predictor_for(models, reading), explaining.Explainer(models) if explain else None
        for done, (path, found) in enumerate(zip(images, predictor.predict(list(images)), strict=True), 1):
            progress("predicting", done, len(images))
            if isinstance(found, UnreadableError):
                warn(f"{path}: {found}")
                unreadable += 1
                continue
            line = {"path": shown(path)} | models.task.answer(found.result, models.outputs, top)
            if legend:
                if isinstance(found, ScanPrediction):
                    formats.write_mask(files[path], legend.pixels(found.result), found.scan)
                else:
                    write_mask(files[path], found.result, legend)
                line["mask"] = shown(files[path])
            if explainer:
                save_png(explainer.picture(found), files[path])
                line["explanation"] = shown(files[path])
            emit(line | ({"features": explaining.features(graph, found).tolist()} if features else {}))
    for remark in predictor.remarks.values():
        warn(remark)
    if unreadable:
        raise InputError(f"{unreadable:,} of the {len(images):,} images have no prediction; see the warnings above")


def _no_progress(phase: str, done: int, total: int) -> None:
    """On a terminal, the rows themselves show the progress."""


def _images(paths: list[Path], skipping: Path | None) -> dict[Path, Path]:
    """Each image file, and its path from the folder that it was found in."""
    from fusefleet.trainer.data.files.tree import FORMATS, Tree

    images = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if not path.is_dir():
            images[path] = Path(path.name)
            continue
        found = {path / name: Path(name) for name in Tree(path).images()}
        if skipping and not path.resolve().is_relative_to(masks := skipping.resolve()):  # an earlier run's
            found = {file: name for file, name in found.items() if not file.resolve().is_relative_to(masks)}
        if not found:
            raise InputError(f"{path} holds no {FORMATS} images")
        images |= found
    return images


def _picture_paths(images: dict[Path, Path], out: Path) -> dict[Path, Path]:
    from fusefleet.trainer.data.files.drawing import require_replaceable

    owners: dict[Path, Path] = {}
    for image, name in images.items():
        if (other := owners.setdefault(mask := out / name.with_suffix(".png"), image)) != image:
            raise InputError(f"{other} and {image} would both have the picture {mask}; predict them into two folders")
        require_replaceable(mask)
    return {image: mask for mask, image in owners.items()}


def _print_json(line: Line) -> None:
    print(json.dumps(line))


def _print_row(task: "Task", top: int | None, width: int, line: Line) -> None:
    file = line.get("mask") or line.get("explanation")
    print(printable(f"{line['path']:{width}}  {task.in_words(line, top)}" + (f"   -> {file}" if file else "")))


def _csv_printer(models: "Models", top: int | None) -> Callable[[Line], None]:
    writer, has_header = csv.writer(sys.stdout), False

    def text(cell: str | float) -> str | float:
        return as_text(printable(cell) if sys.stdout.isatty() else cell) if isinstance(cell, str) else cell

    def emit(line: Line) -> None:
        nonlocal has_header
        row = [("path", line["path"]), *models.task.as_row(line, models.outputs.names, top)]
        row += [("explanation", line["explanation"])] if "explanation" in line else []
        row += [(f"feature_{number}", value) for number, value in enumerate(line.get("features", ()))]
        writer.writerows([map(text, cells) for cells in zip(*row, strict=True)][has_header:])
        has_header = True

    return emit
