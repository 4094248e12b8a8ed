"""A batch norm's running statistics, and the rules by which each batch updates them."""

from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.batch_norm_formulas import (
    batch_share,
    updated_running,
)
from fusefleet.kernels.operators import arguments
from fusefleet.kernels.operators.arguments import Array


@dataclass(frozen=True)
class RunningStatistics:
    mean: Array
    var: Array
    count: Array | None
    momentum: float | None
    unbiased: bool
    debias: bool
    frozen: bool  # the running statistics normalise the input, and are not updated

    def follow(self, mean: Array, var: Array, values: int) -> None:
        """Updates the statistics with a batch's mean and biased variance, taken over `values` values per channel."""
        if self.frozen or not values:
            return
        if self.count is not None:
            self.count[...] += 1
        # `momentum=None` is the cumulative average, which is the debiased average as the momentum tends to 0.
        is_counted = self.count is not None and (self.debias or self.momentum is None)
        share = batch_share(self.momentum or 0, int(self.count or 0) if is_counted else None)
        before = np.stack([self.mean, self.var])
        self.mean[...], self.var[...] = updated_running(before, mean, var, values, share, self.unbiased)


def running_statistics(
    channels: int,
    running_mean: Array,
    running_var: Array,
    count: Array | None,
    *,
    momentum: float | None,
    unbiased: bool,
    debias: bool,
    training: bool,
    use_global_stats: bool,
) -> RunningStatistics:
    running = RunningStatistics(
        arguments.per_channel("running_mean", running_mean, channels),
        arguments.per_channel("running_var", running_var, channels),
        None if count is None else arguments.array_of("count", count, np.int64, (), " (as np.zeros((), np.int64))"),
        None if momentum is None else arguments.real("momentum", momentum, most=1),
        arguments.flag("unbiased", unbiased),
        arguments.flag("debias", debias),
        is_frozen(training, use_global_stats),
    )
    if running.frozen:
        return running
    if count is None and (momentum is None or debias):
        rule = "momentum=None" if momentum is None else "debias=True"
        raise ValueError(f"count: with {rule}, expected a 0-d int64 array such as np.zeros((), np.int64), got None")
    if count is not None and count < 0:
        raise ValueError(f"count: expected the number of batches so far, got {count}")
    for name, array in (("running_mean", running_mean), ("running_var", running_var), ("count", count)):
        if array is not None and not array.flags.writeable:
            raise ValueError(f"{name}: expected an array that training can update in place, got a read-only one")
    if np.shares_memory(running_mean, running_var):
        raise ValueError("running_var: expected an array of its own, got one that shares memory with running_mean")
    return running


def is_frozen(training: bool, use_global_stats: bool) -> bool:
    return arguments.flag("use_global_stats", use_global_stats) | (not arguments.flag("training", training))
