"""`local_steps`: post-local SGD (Lin et al. 2020). After a warm-up, each rank follows its own gradient with its own
solver, and the ranks average their weights every few steps.

Evaluations and checkpoints see the ranks' mean, but each rank then goes on from its own weights. So when they happen
changes no result.
"""

from collections.abc import Mapping

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.comms.pipeline import Pipeline, Stages
from fusefleet.comms.reduction import Allreduce
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.trainer import guard
from fusefleet.trainer.exchange.gradients import GradientBuckets, SummedGradients
from fusefleet.trainer.exchange.rank_state import by_rank, rows_of
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.plan.parameters import copies
from fusefleet.trainer.settings import EngineSettings


class LocalGradients(SummedGradients):
    """The weights are averaged in place and chunk by chunk, while the next forward pass waits only layer by layer."""

    def __init__(self, model: ModelState, pool: ThreadPool, fleet: Fleet, settings: EngineSettings) -> None:
        super().__init__(model, pool, fleet, settings)
        self._every, self._warmup = settings.comms.local_steps, settings.comms_warmup
        self._weights = model.parameters.weights[: model.parameters.gradient.size]  # the trainable weights
        self._flats = {"weights": self._weights, **model.solver.averages}  # what differs between the ranks
        self._mean = Allreduce(fleet, self._weights, self._spans, "none", sharded=False)
        self._averaging = Pipeline(fleet, "weights", self._average, lambda chunk: True)
        self._is_local = False  # past the warm-up
        self._steps_since_average = 0  # updates since the ranks last held the same weights
        # While the model holds the ranks' mean: this rank's own flat arrays, and on rank 0 those of every rank.
        self._own: dict[str, np.ndarray] = {}
        self._rows: dict[str, np.ndarray] = {}

    @property
    def factor(self) -> int:
        """Makes the mean of the ranks' gradients equal the batch's, however unevenly they share the batch."""
        return self._fleet.size if self._is_local else 1

    @property
    def ranks_agree(self) -> bool:
        return not self._steps_since_average

    def start(self, step: int) -> None:
        self._is_local = step > self._warmup
        if self._is_local:
            for kind, own in self._own.items():
                self._flats[kind][:] = own
        else:  # a resume may have lengthened the warm-up; training then continues from the mean
            self._steps_since_average = 0
        self._own, self._rows = {}, {}

    def begin(self, step: int, is_last: bool) -> None:
        (GradientBuckets if self._is_local else SummedGradients).begin(self, step, is_last)

    def finish(self, bucket: int) -> None:
        (GradientBuckets if self._is_local else SummedGradients).finish(self, bucket)

    def accept(self, step: int, lr: float, scale: float) -> None:
        super().accept(step, lr, scale)
        self._steps_since_average += self._is_local
        if self._steps_since_average >= self._every:
            if not self._update_now():
                self.note_alarm()
            self._steps_since_average = 0
            self._averaging.send(chunk for own in reversed(self._chunks) for chunk in own)

    def await_bucket(self, bucket: int) -> None:
        self._await(self._averaging, self._chunks[bucket])
        super().await_bucket(bucket)

    def await_all(self) -> None:
        super().await_all()
        self._await(self._averaging, range(len(self._spans)))

    def norm(self, step: int) -> float:
        """After the warm-up, the norm of this rank's own gradient. If that is not finite, the update reports it."""
        return self._sum_of_squares() ** 0.5 if self._is_local else super().norm(step)

    def note_alarm(self) -> None:
        """The fault may be on this rank alone, so the step's verdict has to tell the others."""
        rank = self._fleet.rank if self._step > self._warmup else 0
        self._fault = self._fault or guard.find_bad_update(self._model, self._step, slice(0, self._weights.size), rank)

    def check_update(self) -> None:
        self._raise_any_fault()

    def settle(self) -> None:
        self.await_all()
        if self._model.solver.is_due and not self._update_now():
            self.note_alarm()
        self.check_update()
        if self._is_local and not self._own:
            self._own = {"weights": self._weights.copy()}
            gathered = {kind: self._fleet.gather(flat) for kind, flat in self._flats.items()}
            self._rows = {kind: rows for kind, rows in gathered.items() if rows is not None}
            if self._rows:
                self._weights[:] = _mean(self._rows["weights"])
            self._fleet.broadcast(self._weights)

    def mean_of(self, kind: str) -> np.ndarray:
        mean = _mean(self._rows[kind]) if self._rows else self._flats[kind].copy()
        self._fleet.broadcast(mean)
        return mean

    def read(self) -> dict[str, np.ndarray]:
        """Each rank's own state, and under the usual names the mean solver state, for a fleet of another size."""
        learning = self._model.parameters.learning
        tensors: dict[str, np.ndarray] = {}
        for kind, rows in self._rows.items():
            tensors |= by_rank(f"local/{kind}", learning, rows)
            if kind != "weights":
                tensors |= {f"{kind}/{name}": mean for name, mean in copies(learning, _mean(rows)).items()}
        return tensors | ({"local/steps": np.array(self._steps_since_average)} if tensors else {})

    def write(self, tensors: Mapping[str, np.ndarray] | None) -> None:
        """Restores each rank's own state. A fleet of another size starts from the mean instead."""
        fleet, learning, tensors = self._fleet, self._model.parameters.learning, tensors or {}
        self._is_local, self._own, self._rows = False, {}, {}
        if fleet.rank == 0:
            shape = fleet.size, self._weights.size
            found = {kind: rows_of(tensors, f"local/{kind}", learning, shape) for kind in self._flats}
            self._rows = {kind: rows for kind, rows in found.items() if rows is not None}
        kinds, apart = fleet.all_gather((list(self._rows), int(tensors.get("local/steps", 0))))[0]
        self._steps_since_average = apart if kinds else 0
        for kind in kinds:
            self._own[kind] = np.empty_like(self._weights)
            fleet.scatter(self._rows.get(kind), self._own[kind])

    def _average(self, chunk: int) -> Stages:
        values = self._weights[self._spans[chunk]]
        values /= self._fleet.size  # first, so that the sum cannot overflow
        return self._mean.stages(chunk)


def _mean(rows: np.ndarray) -> np.ndarray:
    return rows.mean(0, np.float64).astype(np.float32)
