"""The details of a checkpoint's evaluation."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from fusefleet.api.problems import Problem
from fusefleet.api.routes.context import CheckpointName, TheRun
from fusefleet.run_folder.folder import RunFolder
from fusefleet.system.strict_json import read_json

router = APIRouter(tags=["checkpoints"])


class ClassScores(BaseModel):
    name: str = Field(description="The class's name.")
    index: int = Field(description="Its row and column in the confusion matrix.")
    count: int = Field(description="Its validation samples, or for segmentation its pixels.")
    precision: float | None = Field(default=None, description="Null if it was never predicted, and for regression.")
    recall: float | None = Field(default=None, description="Null if it has no samples, and for regression.")
    iou: float | None = Field(default=None, description="For segmentation.")
    dice: float | None = Field(default=None, description="For segmentation.")
    threshold: float | None = Field(default=None, description="For multilabel: the probability from which it is given.")
    f1: float | None = Field(default=None, description="For multilabel, at that threshold.")
    average_precision: float | None = Field(default=None, description="For multilabel; null if it has no samples.")
    auc: float | None = Field(default=None, description="For multilabel; null if all samples or none have it.")
    curve: list[list[float]] | None = Field(default=None, description="For the first 100 labels: [recall, precision].")
    mae: float | None = Field(default=None, description="For regression.")
    rmse: float | None = Field(default=None, description="For regression.")
    r2: float | None = Field(default=None, description="For regression.")
    points: list[list[float]] | None = Field(
        default=None, description="For the first 24 targets: [true, predicted] of up to 500 samples."
    )


class Confusion(BaseModel):
    label: str = Field(description="The true class.")
    predicted: str = Field(description="The class that it was taken for.")
    count: int = Field(description="How often.")


class WrongSample(BaseModel):
    sample: str = Field(description="Its path in the data, or its place in the array.")
    loss: float | None = Field(description="Null if it is not finite.")
    label: str | None = Field(default=None, description="The true label in words; null for segmentation.")
    predicted: str | None = Field(default=None, description="The predicted one; null for segmentation.")
    probability: float | None = Field(default=None, description="That the model gave the predicted class.")
    accuracy: float | None = Field(default=None, description="For segmentation: the share of its pixels that is right.")
    dice: float | None = Field(default=None, description="For segmentation: as in `cases`.")


class Case(BaseModel):
    sample: str = Field(description="Its path in the data, or its place in the array.")
    dice: float | None = Field(description="The mean over its classes but the background; null if it has none.")


class Evaluation(BaseModel):
    step: int = Field(description="The checkpoint's.")
    classes: list[ClassScores] = Field(description="Those that occur, as a label or as a prediction.")
    confusion_matrix: list[list[int]] | None = Field(
        default=None, description="By label, then prediction; null past 256 classes, and for multilabel and regression."
    )
    confusions: list[Confusion] = Field(default=[], description="The 100 commonest mistakes.")
    worst: list[WrongSample] = Field(description="The 25 mistakes of the highest loss.")
    cases: list[Case] | None = Field(default=None, description="For segmentation: each image's Dice.")
    left_out: list[str] = Field(default=[], description="Classes with no sample, which `map` and `auc` leave out.")


@router.get("/jobs/{job_id}/checkpoints/{name}/evaluation")
def get_evaluation(run: TheRun, name: CheckpointName) -> Evaluation:
    """Scores by class, the confusion matrix and the worst mistakes of a checkpoint."""
    return read_evaluation(run, name)


def read_evaluation(run: RunFolder, name: str) -> Evaluation:
    info = run.find_checkpoint(name)
    if info and (details := read_json(run.evaluation_path(info.step))):
        return Evaluation.model_validate(details | {"step": info.step})
    evaluated = [one.name for one in run.list_checkpoints() if run.evaluation_path(one.step).exists()]
    choice = f"choose from {', '.join(evaluated[-10:])}" if evaluated else "it has none yet"
    raise Problem(404, "not_found", f"this job has no evaluated checkpoint {name}; {choice}")
