"""What can be known about a job without running it. It starts no MPI and compiles nothing."""

import math
from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from fusefleet.configs.found import findings_of
from fusefleet.configs.graph import AnyNode, Graph, Norm, Pointwise, Pool, Resize
from fusefleet.configs.planned_models import levels_of
from fusefleet.configs.sections.model import PLANNED_ARCHS
from fusefleet.configs.spec import JobSpec
from fusefleet.kernels.codegen.target import host
from fusefleet.system.topology import Placement, rank_memory, read_memory, resolve_fleet
from fusefleet.trainer.data.patches import FOREGROUND_SHARE
from fusefleet.trainer.data.sampling import steps_per_epoch
from fusefleet.trainer.inspection.pace import flops_per_second
from fusefleet.trainer.job import TrainingJob, flops_of, open_job
from fusefleet.trainer.memory import overhead, weight_bytes
from fusefleet.trainer.plan.footprint import footprint
from fusefleet.trainer.plan.fusions import Fused, fusions
from fusefleet.trainer.plan.gain import bf16_gain
from fusefleet.trainer.settings import settings_for


def check_job(spec: JobSpec) -> dict[str, Any]:
    """Facts about the job, as JSON values. A job that cannot start raises an InputError."""
    return facts_of(open_job(spec))


def facts_of(job: TrainingJob) -> dict[str, Any]:
    spec = job.spec
    ranks, threads = resolve_fleet(spec.fleet.ranks, spec.fleet.threads, spec.train.batch_size)
    parameters = _parameters(job.graph)
    updating = not (spec.comms.shard_update and ranks > 1)
    fused = fusions(job.graph, updating) if _can_be_planned(job.graph) else defaultdict(Fused)
    return {
        "data": spec.data.model_dump(mode="json", exclude_none=True, include=findings_of(spec.data)),
        "input_shape": list(job.data.input_shape),
        "classes": len(job.data.classes),
        "train_samples": len(job.data.train),
        "val_samples": len(job.data.val or ()),
        "parameters": parameters.total(),
        "layers": [
            {"name": node.name, "op": _op(node), "shape": list(node.shape), "parameters": parameters[node.name]}
            | asdict(fused[node.name])
            for node in job.graph.nodes[1:]
        ],
        "notes": list(job.notes),
        "steps_per_epoch": steps_per_epoch(spec.train, len(job.samples)),
        "total_steps": job.total_steps,
        "ranks": ranks,
        "threads": threads,
        "memory_bytes": _memory(job, ranks, threads),
    }


def plan_of(job: TrainingJob, cores: int) -> dict[str, Any] | None:
    """The plan for volumes or a planned model, else None. Times are estimates for `cores` of this machine's cores."""
    spec, rule, size = job.spec, job.data.rule, job.data.input_shape[1:]
    is_planned = spec.model.arch in PLANNED_ARCHS
    if not (is_planned or rule.is_for_volumes):
        return None
    levels = levels_of(spec.model, size, rule.spacing, len(job.data.classes)) if is_planned else ()
    batch, share = min(spec.train.batch_size, len(job.samples)), spec.data.foreground_share
    seconds = batch * flops_of(job.graph) / flops_per_second(cores, of_volumes=rule.is_for_volumes)
    return {
        "spacing": list(rule.spacing) or None,
        "normalise": list(rule.normalise) or None,
        "patch": list(size),
        "batch_size": batch,
        "foreground_share": FOREGROUND_SHARE
        if share is None and rule.is_for_volumes and spec.data.per_pixel
        else share,
        "levels": [level.model_dump(mode="json") for level in levels],
        "step_seconds": seconds,
        "expected_seconds": spec.train.time_budget or seconds * job.total_steps,
    }


def gain_of(job: TrainingJob) -> float | None:
    """An estimate of how many times as fast bf16 trains as float32, on this CPU."""
    if not _can_be_planned(job.graph):
        return None
    capacity = settings_for(job, 1, Placement(1, ())).capacity
    return round(bf16_gain(job.graph, capacity, host()), 1)


def _parameters(graph: Graph) -> Counter[str]:
    """The number of parameters by layer. A tensor that several layers share counts for the first."""
    counts: Counter[str] = Counter()
    for name, layer in {name: node.name for node in reversed(graph.nodes) for name in node.parameters}.items():
        counts[layer] += math.prod(graph.table[name].shape)
    return counts


def _op(node: AnyNode) -> str:
    match node:
        case Pointwise():
            return node.function
        case Pool():
            return f"{node.kind}_pool"
        case Norm():
            return {"batch": "batch_norm", "sample": "group_norm", "pixel": "layer_norm"}[node.over]
    return "upsample" if isinstance(node, Resize) else node.op


def _can_be_planned(graph: Graph) -> bool:
    """Whether weights, gradients and solver state fit in memory. If not, even reserving them to plan may fail."""
    return 3 * 4 * _parameters(graph).total() < read_memory()


def _memory(job: TrainingJob, ranks: int, threads: int) -> int:
    train, network = job.spec.train, 3 * weight_bytes(job)  # with their gradients and the smallest solver's state
    if _can_be_planned(job.graph):  # else that figure will do
        settings = settings_for(job, ranks, Placement(threads, ()), rank_memory(ranks))
        network = footprint(job.graph, settings.capacity, train.precision, train.optimizer, settings.memory)
    return ranks * (overhead(job, ranks, threads) + network)
