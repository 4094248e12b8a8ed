"""What a run reports. In `events.jsonl` each event also has `seq`, `time` and `type`."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

Phase = Literal["forward", "backward", "weight_gradient", "reduce", "update"]
Ending = Literal["completed", "stopped_early", "paused", "cancelled", "terminated"]
Action = Literal["skip", "rollback", "fail"]


@dataclass(frozen=True, kw_only=True)
class Event:
    type: ClassVar[str]

    def fields(self) -> dict[str, Any]:
        """The fields that are not None."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Started(Event):
    type = "started"
    ranks: int
    threads: int
    isa: str
    precision: str
    sync_bn: bool


@dataclass(frozen=True, kw_only=True)
class Resumed(Event):
    """The run goes on from the checkpoint of `step`, so step numbers may repeat after this."""

    type = "resumed"
    step: int
    reason: str
    changes: tuple[str, ...] | None = None  # in words, each key whose value differs from the checkpoint's spec


@dataclass(frozen=True, kw_only=True)
class Note(Event):
    """Something that the user should know, such as files that were left out."""

    type = "note"
    message: str


@dataclass(frozen=True, kw_only=True)
class Step(Event):
    type = "step"
    step: int
    epoch: int
    loss: float  # before the update, without weight decay
    lr: float
    images_per_s: float
    comm_wait_s: float  # rank 0's
    compute_s: tuple[float, ...] | None = None  # by rank, where there are several
    wait_s: tuple[float, ...] | None = None
    slow_rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class Eval(Event):
    type = "eval"
    step: int
    epoch: int
    samples: int
    loss: float
    accuracy: float | None = None  # a fraction
    top5: float | None = None
    mean_iou: float | None = None
    dice: float | None = None
    foreground_dice: float | None = None
    case_dice: float | None = None
    ignored: float | None = None  # a fraction of the masks' pixels
    balanced_accuracy: float | None = None
    f1: float | None = None
    auc: float | None = None
    map: float | None = None
    mae: float | None = None  # in the labels' units
    rmse: float | None = None
    r2: float | None = None


@dataclass(frozen=True, kw_only=True)
class LayerStats(Event):
    type = "layer_stats"
    step: int
    layer: str
    tensors: dict[str, dict[str, float]]  # the `min`, `max`, `mean` and `norm` of `output`, `weight`, `weight.grad`...


@dataclass(frozen=True, kw_only=True)
class Blowup(Event):
    """A step's earliest NaN or Inf, on the lowest rank that has it."""

    type = "blowup"
    step: int
    rank: int
    layer: str  # `input` for bad data
    phase: Phase
    tensor: str
    kind: Literal["nan", "inf"]  # nan if the tensor holds any
    count: int
    action: Action = "fail"
    samples: tuple[str, ...] = ()  # the rank's samples, or the whole batch for `reduce` and `update`
    message: str = ""  # all this in words, with what was done about it or what to try


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    type = "checkpoint"
    step: int
    name: str


@dataclass(frozen=True, kw_only=True)
class Finished(Event):
    type = "finished"
    step: int
    outcome: Ending
    message: str = ""  # the outcome in words; empty if the run completed


@dataclass(frozen=True, kw_only=True)
class Failed(Event):
    type = "failed"
    step: int
    message: str
