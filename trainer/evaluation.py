"""Exact evaluation: each sample counts once, however the ranks divide them."""

from collections.abc import Callable

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.trainer.data import Dataset, Split
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.data.sampling import eval_batches, share
from fusefleet.trainer.engine import Engine


def evaluate(
    engine: Engine, data: Dataset, split: Split, fleet: Fleet, progress: Callable[[str, int, int], None]
) -> dict[str, float]:
    """The mean `loss` and the `accuracy` over `split`, on every rank. The engine must have settled."""
    sums = np.zeros(2)  # of losses, and of right answers
    for samples in eval_batches(len(split), len(engine.labels) * fleet.size):
        progress("evaluating", int(samples[0]), len(split))
        if len(mine := share(samples, fleet.rank, fleet.size)):
            fill(data, split, mine, engine.images, engine.labels)
            sums += engine.evaluate(len(mine))
    fleet.sum(sums)
    loss, accuracy = (sums / len(split)).tolist()
    return {"loss": loss, "accuracy": accuracy}
