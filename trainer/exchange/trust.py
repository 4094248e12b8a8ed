"""LARS and LAMB: each tensor's rate is scaled by the ratio of its weights' norm to its update's."""

from collections.abc import Sequence

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.configs.sections.train import Lamb, Lars
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.solver import UpdateSquares
from fusefleet.kernels.sources import padded
from fusefleet.trainer.plan.model import ModelState

_BLOCK = 1 << 13  # values
_LARGEST_RATIO = 1e30  # a gradient that has all but vanished must not make the rate overflow float32


class TrustRatios:
    """Computes the ratios by group. A group is spans of the flat arrays, measured together before their update."""

    def __init__(
        self, model: ModelState, pool: ThreadPool, spec: Lars | Lamb, groups: Sequence[Sequence[slice]]
    ) -> None:
        self._solver, self._spec, slots = model.solver, spec, list(model.parameters.learning.values())
        self._rates = np.array([slot.row.lr_mult for slot in slots])
        self._decays = np.array([slot.row.decay_mult * spec.weight_decay for slot in slots])
        self._adapts = np.array([spec.adapt_vectors or len(slot.grid) > 1 for slot in slots], bool)
        flats = [model.parameters.weights, model.parameters.gradient]
        flats += [model.solver.averages[kind] for kind in ("momentum", "variance")] if isinstance(spec, Lamb) else ()
        self._blocks: list[tuple[np.ndarray, np.ndarray]] = []  # by group: each block's tensor, and its sums
        kernels = []
        for spans in groups:
            blocks = [
                (number, start, min(start + _BLOCK, padded(part.stop)))
                for number, slot in enumerate(slots)
                for part in map(slot.within, spans)
                for start in range(part.start, part.stop, _BLOCK)
            ]
            table, sums = np.array(blocks, np.int64).reshape(-1, 3), np.zeros((len(blocks), 2))
            self._blocks.append((table[:, 0], sums))
            arrays = model.solver.settings, model.solver.multipliers, np.array([len(blocks)]), table, sums, *flats
            kernels.append(UpdateSquares(*map(Buffer.over, arrays)))
        self._program = Program(pool, kernels)

    def prepare(self, group: int, fleet: Fleet | None = None) -> None:
        """Sets the rates of a group's tensors. With a `fleet`, its ranks' groups together hold every tensor."""
        self._program.run(0, group, group + 1)
        tensors, sums = self._blocks[group]
        squares = np.zeros((len(self._rates), 2))
        np.add.at(squares, tensors, sums)
        if fleet:
            fleet.sum(squares)
        own = slice(None) if fleet else np.unique(tensors)
        weights, update = np.sqrt(squares[own]).T
        with np.errstate(all="ignore"):  # the guard reports what is not finite when the update is applied
            if isinstance(self._spec, Lars):
                update = (update + self._decays[own] * weights) / self._spec.trust_coefficient
            ratios = weights / update
        ratios = np.where(self._adapts[own] & (weights > 0) & (update > 0), np.minimum(ratios, _LARGEST_RATIO), 1)
        self._solver.multipliers[own, 0] = self._rates[own] * ratios
