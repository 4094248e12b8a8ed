"""A training step as `check --plan` shows it: each call, and what is fused into it. Nothing is compiled or timed."""

from typing import Any

from fusefleet.kernels.codegen.target import host
from fusefleet.kernels.convolution.choices import Machine
from fusefleet.kernels.convolution.passes import Pass
from fusefleet.kernels.tuner import likeliest
from fusefleet.system.topology import Placement, rank_memory
from fusefleet.trainer.job import TrainingJob
from fusefleet.trainer.plan.batch import BatchBuffers
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import choice_key, expand, plan_tasks
from fusefleet.trainer.plan.footprint import beside_arena
from fusefleet.trainer.plan.fusions import fused_work
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.settings import settings_for


def planned_steps(job: TrainingJob, ranks: int, threads: int) -> list[dict[str, Any]]:
    """One entry for each operation of a rank, in order. Algorithms are the cost model's; timing may pick others."""
    settings, target = settings_for(job, ranks, Placement(threads, ()), rank_memory(ranks)), host()
    model, batch = (
        ModelState(job.graph, job.spec.train.optimizer),
        BatchBuffers(job.graph, settings.capacity, job.objective),
    )
    sync_bn, updating = settings.sync_bn if ranks > 1 else None, not (ranks > 1 and settings.comms.shard_update)
    limit, bf16 = (
        settings.memory and settings.memory - beside_arena(model, batch, settings.capacity),
        settings.precision == "bf16",
    )
    plan = plan_tasks(Setup(model, batch, settings.capacity, threads, bf16, sync_bn, True, updating, limit))
    machine = Machine(target.isa, target.l2_bytes, threads, settings.capacity)
    passes = [(task.layer, task.work) for task in plan.tasks if isinstance(task.work, Pass) and not task.is_repeat]
    choices = {choice_key(layer, part): choice for layer, work in passes for part, choice in likeliest(work, machine)}
    steps = []
    for task in plan.tasks:
        calls = expand([task], choices, machine)
        steps.append(
            {
                "layer": task.layer,
                "pass": "recompute"
                if task.is_repeat
                else task.work.name
                if isinstance(task.work, Pass)
                else task.phase,
                "calls": [type(call.kernel).__name__ for call in calls],
                "algorithms": list(dict.fromkeys(call.choice.algorithm for call in calls if call.choice)),
                "fused": list(dict.fromkeys(f"{layer}:{word}" for layer, word in fused_work(task, plan))),
            }
        )
    return steps
