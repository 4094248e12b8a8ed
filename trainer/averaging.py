"""`train.ema`: swaps the averaged weights in for evaluation and saving, and the raw weights back in for training."""

from collections.abc import Mapping

import numpy as np

from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.plan.parameters import copies
from fusefleet.trainer.plan.solver import AVERAGE

RAW = "raw/"  # the prefix, among the solver's tensors, of the model's unaveraged tensors


class Averaging:
    def __init__(self, model: ModelState) -> None:
        self._model, self._weights = model, model.parameters.weights[: model.parameters.gradient.size]
        self._raw: tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]] | None = None

    def show(self, average: np.ndarray) -> None:
        statistics = self._model.statistics
        self._raw = self._weights.copy(), statistics.running.copy(), statistics.read()
        self._weights[:] = average

    def hide(self) -> None:
        if self._raw:
            self._weights[:], self._model.statistics.running[:], _ = self._raw
        self._raw = None

    def stored(self, solver: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The solver's state for a checkpoint. The average is saved as the model, so the raw tensors go here."""
        if not self._raw:
            return solver
        raw = copies(self._model.parameters.learning, self._raw[0]) | self._raw[2]
        others = {name: tensor for name, tensor in solver.items() if not name.startswith(f"{AVERAGE}/")}
        return others | {RAW + name: tensor for name, tensor in raw.items()}


def as_trained(
    state: Mapping[str, np.ndarray], solver: Mapping[str, np.ndarray]
) -> tuple[Mapping[str, np.ndarray], Mapping[str, np.ndarray]]:
    """Undoes `Averaging.stored`."""
    raw = {name.removeprefix(RAW): tensor for name, tensor in solver.items() if name.startswith(RAW)}
    return {**state, **raw}, {**solver, **{f"{AVERAGE}/{name}": state[name] for name in raw}}
