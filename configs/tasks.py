"""What every part of the product may know of each task and each metric. `trainer/tasks/` has their behaviour."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    title: str
    is_fraction: bool = True  # and so is shown as a percentage
    is_error: bool = False  # lower is better

    def show(self, value: float | None) -> str:
        return "nan" if value is None else format(value, ".2%" if self.is_fraction else ".4g")


# The fields of an `eval` event, beside its loss. Tables have their columns in this order.
METRICS = {
    "accuracy": Metric("accuracy"),
    "top5": Metric("top 5"),
    "mean_iou": Metric("mean IoU"),
    "dice": Metric("mean Dice"),
    "foreground_dice": Metric("foreground Dice"),
    "case_dice": Metric("Dice by image"),
    "ignored": Metric("pixels ignored"),
    "balanced_accuracy": Metric("balanced accuracy"),
    "f1": Metric("F1"),
    "auc": Metric("AUC"),
    "map": Metric("mAP"),
    "mae": Metric("mean absolute error", is_fraction=False, is_error=True),
    "rmse": Metric("RMS error", is_fraction=False, is_error=True),
    "r2": Metric("R²", is_fraction=False),
}


@dataclass(frozen=True, kw_only=True)
class TaskKind:
    name: str
    summary: str  # completes "the data has ..."
    losses: tuple[str, ...]  # the first is the default
    scores: tuple[str, ...]  # what `checkpoint.best_by` may be, beside the loss; the first is the default
    shown: tuple[str, ...]  # in a line of progress; the first is the main figure
    per_pixel: bool = False  # a label is a mask
    has_targets: bool = False  # a label is a number for each of the model's outputs, and not one class
    is_numeric: bool = False  # those numbers are amounts, and not 0 or 1


TASKS = {
    kind.name: kind
    for kind in (
        TaskKind(
            name="classification",
            summary="one class for each image",
            losses=("cross_entropy", "bce", "focal"),
            scores=("accuracy", "balanced_accuracy", "f1", "auc"),
            shown=("accuracy",),
        ),
        TaskKind(
            name="multilabel",
            summary="any number of labels for each image",
            losses=("bce", "focal"),
            scores=("map", "f1", "auc"),
            shown=("map", "f1"),
            has_targets=True,
        ),
        TaskKind(
            name="regression",
            summary="amounts for each image",
            losses=("mse", "l1", "huber"),
            scores=("r2", "mae", "rmse"),
            shown=("mae", "r2"),
            has_targets=True,
            is_numeric=True,
        ),
        TaskKind(
            name="segmentation",
            summary="a mask for each image",
            losses=("cross_entropy", "dice_ce", "dice", "bce", "focal"),
            scores=("mean_iou", "accuracy", "dice", "foreground_dice", "case_dice"),
            shown=("mean_iou", "accuracy", "case_dice"),
            per_pixel=True,
        ),
    )
}
SCORES = tuple(dict.fromkeys(score for kind in TASKS.values() for score in kind.scores))
WITH_MASKS = next(kind.name for kind in TASKS.values() if kind.per_pixel)


def task_kind(name: str | None) -> TaskKind:
    """The task that a spec's `data.task` names. The default is classification."""
    return TASKS.get(str(name), TASKS["classification"])
