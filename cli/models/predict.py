"""`fusefleet predict`: a checkpoint's answers for image files."""

import csv
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from fusefleet.cli.models.finding import data_keys, load_checkpoint
from fusefleet.cli.terminal.flags import Checkpoint, DataKeys, Server
from fusefleet.cli.terminal.printing import printable, warn
from fusefleet.cli.terminal.progress import progress_line
from fusefleet.configs.errors import InputError
from fusefleet.configs.spreadsheets import as_text

Line = dict[str, Any]  # `path`, `label` and `scores`, and for segmentation `mask`
_TABLE_SCORES = 3


def predict(
    checkpoint: Checkpoint,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Image files, or folders to search.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each image.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV: path, label and probability.")] = False,
    top: Annotated[int | None, typer.Option(min=1, metavar="K", help="Give only the K highest scores.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For masks; by default, predictions/.")] = None,
    overrides: DataKeys = None,
    server: Server = None,
) -> None:
    """Classify images, or write their masks.

    Unreadable files are named, and make the exit status 2.

    Example: fusefleet predict run/best.h5 new-photos/ --csv > labels.csv
    """
    import numpy as np

    from fusefleet.trainer.data.files.drawing import write_mask
    from fusefleet.trainer.data.files.tree import shown
    from fusefleet.trainer.data.masks.legend import Legend
    from fusefleet.trainer.scoring.inference import Predictor, inference_engine

    if as_json and as_csv:
        raise InputError("give --json or --csv, not both")
    model = load_checkpoint(checkpoint, server)
    classes, per_pixel = model.classes, model.spec.data.per_pixel
    reading, legend = data_keys(model, overrides), Legend.of_model(model) if per_pixel else None
    if out and not per_pixel:
        raise InputError("--out is the folder for masks, and this model classifies; redirect the output to a file")
    images = _images(paths, skipping=(out or Path("predictions")) if per_pixel else None)
    masks = _mask_paths(images, out or Path("predictions")) if per_pixel else {}
    with progress_line() as progress:
        engine = inference_engine(model, len(images), progress)
    width = min(max(len(str(path)) for path in images), 60)
    emit = _print_json if as_json else lambda line: _print_row(line, width)
    if as_csv:
        emit = _csv_printer(per_pixel, min(top or 1, len(classes)))
    unreadable = 0
    with engine, nullcontext(_unseen) if sys.stdout.isatty() else progress_line() as progress:
        predictor = Predictor(model, engine, reading)
        results = (predictor.segment if per_pixel else predictor.classify)(list(images))
        for done, (path, result) in enumerate(zip(images, results, strict=True), 1):
            progress("predicting", done, len(images))
            if not isinstance(result, np.ndarray) or not np.isfinite(result).all():
                warn(f"{path}: {'its scores are not finite' if isinstance(result, np.ndarray) else result}")
                unreadable += 1
                continue
            if legend:
                write_mask(masks[path], result, legend)
            scores = np.bincount(result.ravel(), minlength=len(classes)) / result.size if per_pixel else result
            best = np.argsort(-scores, kind="stable")[: top or (None if as_json else _TABLE_SCORES)]
            line = {
                "path": shown(path),
                "label": classes[best[0]],
                "scores": {classes[c]: float(scores[c]) for c in best},
            }
            emit(line | ({"mask": shown(masks[path])} if per_pixel else {}))
    for remark in predictor.remarks.values():
        warn(remark)
    if unreadable:
        raise InputError(f"{unreadable:,} of the {len(images):,} images have no prediction; see the warnings above")


def _unseen(phase: str, done: int, total: int) -> None:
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


def _mask_paths(images: dict[Path, Path], out: Path) -> dict[Path, Path]:
    from fusefleet.trainer.data.files.drawing import require_replaceable

    owners: dict[Path, Path] = {}
    for image, name in images.items():
        if (other := owners.setdefault(mask := out / name.with_suffix(".png"), image)) != image:
            raise InputError(f"{other} and {image} would both have the mask {mask}; predict them into two folders")
        require_replaceable(mask)
    return {image: mask for mask, image in owners.items()}


def _print_json(line: Line) -> None:
    print(json.dumps(line))


def _print_row(line: Line, width: int) -> None:
    scores = "   ".join(f"{name} {score:.1%}" for name, score in line["scores"].items())
    print(printable(f"{line['path']:{width}}  {scores}" + (f"   -> {line['mask']}" if "mask" in line else "")))


def _csv_printer(per_pixel: bool, top: int) -> Callable[[Line], None]:
    """The runners-up come last, as `label_2`, `probability_2` and so on."""
    writer, score = csv.writer(sys.stdout), "share" if per_pixel else "probability"
    others = [f"{name}_{place}" for place in range(2, top + 1) for name in ("label", score)]
    writer.writerow(["path", "label", score, *["mask"] * per_pixel, *others])

    def text(cell: str) -> str:
        return as_text(printable(cell) if sys.stdout.isatty() else cell)

    def emit(line: Line) -> None:
        scores = [cell for label, value in line["scores"].items() for cell in (text(label), f"{value:.6f}")]
        writer.writerow(
            [text(line["path"]), *scores[:2], *([text(line["mask"])] if per_pixel else []), *scores[2 : 2 * top]]
        )

    return emit
