"""Where a run starts from, and how far it can be carried out as it was before."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from fusefleet.checkpoints.format import CheckpointData, Preprocessing
from fusefleet.checkpoints.run_state import RunState
from fusefleet.comms.fleet import Fleet
from fusefleet.configs.errors import InputError
from fusefleet.configs.events import Started
from fusefleet.configs.graph import Graph
from fusefleet.configs.sections.comms import CommsSpec
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.job import TrainingJob

Plan = Mapping[str, Any]

_CHANGES_ROUNDING = ("comms.shard_update", "comms.overlap")
_KEEPS_RESULTS = (
    *("name", "fleet.", "guard.", "checkpoint.", "comms.check_every", "comms.timeline_steps", *_CHANGES_ROUNDING),
    *(
        "train.log_every",
        "train.eval_every",
        "train.tta",
        "train.recompute",
        "train.stats_every",
        "train.early_stopping",
        "train.reproducible",
    ),
)
_OWN = "own"  # in a plan: by rank, the engine's plan where it is not rank 0's, as on another kind of CPU


@dataclass(frozen=True, kw_only=True)
class ResumePoint:
    """All that every rank needs to know of a checkpoint, besides its tensors."""

    step: int = 0
    run_state: RunState = field(default_factory=RunState)
    evaluated: bool = False
    plan: Plan = field(default_factory=dict)
    preprocessing: Preprocessing | None = None
    graph: Graph | None = None
    classes: int = 0


def share_position(checkpoint: CheckpointData | None, fleet: Fleet) -> ResumePoint | None:
    """Collective. The resume point of rank 0's checkpoint, on every rank."""
    mine = checkpoint and asdict(
        ResumePoint(
            step=checkpoint.step,
            run_state=checkpoint.run_state,
            evaluated=bool(checkpoint.metrics),
            plan=checkpoint.plan,
            preprocessing=checkpoint.preprocessing,
            graph=checkpoint.graph,
            classes=len(checkpoint.classes),
        )
    )
    found = fleet.all_gather(mine)[0]
    return TypeAdapter(ResumePoint).validate_python(found) if found else None


def refuse_other_data(checkpoint: CheckpointData, job: TrainingJob) -> None:
    if (checkpoint.data_fingerprint, checkpoint.classes) != (job.data.fingerprint, job.data.classes):
        raise InputError(
            f"the data in {job.spec.data.path or job.spec.data.builtin} is not what this run was trained on: samples, "
            "labels or their order have changed. Put the old data back, or start a new run in another folder"
        )


def engine_plan(plan: Plan, rank: int) -> Plan | None:
    return plan.get(_OWN, {}).get(str(rank), plan) or None


def fleet_plan(started: Started, engine: Engine, fleet: Fleet, comms: CommsSpec) -> Plan:
    """Collective. Everything that decides the run's bits, apart from its spec and data."""
    plans = fleet.all_gather(engine.plan)
    own = {str(rank): plan for rank, plan in enumerate(plans) if plan != plans[0]}
    around: dict[str, Any] = {"release": version("fusefleet"), "mpi": fleet.library, "compression": comms.compression}
    around |= {"local_steps": comms.local_steps} if comms.local_steps > 1 else {}
    return asdict(started) | around | plans[0] | {_OWN: own}


def compare_plans(old: Plan, new: Plan, changed: Sequence[str]) -> str:
    """For the log: how the results will compare with those of a run that never stopped. `changed` are spec keys."""
    keys = [key for key in new if old.get(key) != new[key]]
    beyond_rounding = [f"`{key}` has changed" for key in changed if not key.startswith(_KEEPS_RESULTS)]
    if new["sync_bn"] != old.get("sync_bn") or (new["ranks"] != old.get("ranks") and not new["sync_bn"]):
        beyond_rounding.append("any batch norm now sees other shares of each batch")
    if new["ranks"] != old.get("ranks"):
        beyond_rounding += _on_other_ranks(old, new)
    reasons = [
        f"{key} was {old.get(key)} and is now {new[key]}" for key in keys if not isinstance(new[key], dict | list)
    ]
    reasons += [f"`{key}` has changed" for key in changed if key in _CHANGES_ROUNDING]
    if keys or reasons:
        what = "; ".join(reasons) or "other kernels or messages were chosen"
        but = f", except that {' and '.join(beyond_rounding)}" if beyond_rounding else ""
        return f"the stored plan cannot be followed ({what}): results agree to rounding, not bit for bit{but}"
    if beyond_rounding:
        return f"following the stored plan, but results will differ, since {' and '.join(beyond_rounding)}"
    return "following the stored plan: results are bit for bit those of a run that never stopped"


def _on_other_ranks(old: Plan, new: Plan) -> list[str]:
    """What another number of ranks changes in the exchange."""
    was, is_alone = old.get("compression", "none"), 1 in (old.get("ranks"), new["ranks"])
    if "local_steps" in old:
        return ["any local steps now start from the ranks' mean, and see other shares of each batch"]
    if was == "powersgd":
        return ["a lone rank does not compress its gradient"] if is_alone else []
    return [] if was == "none" else ["the compression's residuals are dropped"]
