"""The way of exchanging that a job's `comms` section asks for."""

from fusefleet.comms.fleet import Fleet
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.trainer.exchange.gradients import GradientBuckets, SummedGradients
from fusefleet.trainer.exchange.local_steps import LocalGradients
from fusefleet.trainer.exchange.sharding import ShardedGradients
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.settings import EngineSettings


def gradients_for(
    model: ModelState, pool: ThreadPool, fleet: Fleet | None, settings: EngineSettings
) -> GradientBuckets:
    comms = settings.comms
    if not (fleet and settings.training):
        return GradientBuckets(model, pool)
    if comms.compression == "powersgd":
        from fusefleet.trainer.exchange.powersgd import LowRankGradients  # numba takes a while to load

        return LowRankGradients(model, pool, fleet, settings)
    if comms.local_steps > 1:
        return LocalGradients(model, pool, fleet, settings)
    return (ShardedGradients if comms.shard_update else SummedGradients)(model, pool, fleet, settings)
