"""PowerSGD (Vogels et al. 2019): each matrix of gradients crosses the hosts as two thin factors.

The factors come from one step of power iteration, which starts from the last step's factor. Each rank keeps the
error of the approximation, and adds it to its next gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fusefleet.comms import low_rank
from fusefleet.comms.fleet import Fleet
from fusefleet.comms.pipeline import Stages
from fusefleet.comms.reduction import Allreduce
from fusefleet.kernels.runtime.memory import allocate

if TYPE_CHECKING:
    from mpi4py import MPI


@dataclass(frozen=True)
class LowRankMatrix:
    chunk: int
    span: slice  # of the gradient, and of its error in the residual
    factor: slice  # of the residual: the last step's q
    start: np.ndarray  # a random q, used for the rows in which the last step's q is all zeros

    def view(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.span].reshape(self.start.shape[1], -1)

    def q(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.factor].reshape(self.start.shape)


class PowerSgd(Allreduce):
    """Chunks hold whole `tensors`, each a span and its number of filters. Only a chunk's leaders have its residual."""

    def __init__(
        self,
        fleet: Fleet,
        gradient: np.ndarray,
        chunks: Sequence[slice],
        tensors: Sequence[Sequence[tuple[slice, int]]],
        rank: int,
    ) -> None:
        super().__init__(fleet, gradient, chunks, "none", sharded=False)
        self._matrices: list[list[LowRankMatrix]] = [[] for _ in chunks]
        self._whole: list[list[slice]] = [[] for _ in chunks]  # tensors sent whole, since factors would not halve them
        size, sent = gradient.size, 0
        for chunk, own in enumerate(tensors):
            for span, filters in own:
                rows = (span.stop - span.start) // filters
                if 2 * rank * (rows + filters) > rows * filters:
                    self._whole[chunk].append(span)
                    sent += rows * filters
                    continue
                start = np.random.default_rng(span.start).standard_normal((rank, rows), np.float32)
                low_rank.orthonormalise(start)
                self._matrices[chunk].append(LowRankMatrix(chunk, span, slice(size, size := size + start.size), start))
                sent += rank * (rows + filters)
        self.matrices = [matrix for own in self._matrices for matrix in own]
        self.residual, self._next = allocate(size), allocate(size)
        self._wire_share, self._is_on = sent / max(gradient.size, 1), False

    def turn(self, on: bool) -> None:
        """Turns compression on or off. While it is off, gradients are sent whole. Call it when nothing is under way."""
        self._is_on, self.cost = on, self._wire_share if on else 1

    def accept(self) -> None:
        if self._is_on:
            super().accept()

    def _across(self, chunk: int, inward: MPI.Intracomm, outward: MPI.Intracomm) -> Stages:
        matrices, gradient = self._matrices[chunk], self._gradient
        if not (self._is_on and matrices):
            yield from super()._across(chunk, inward, outward)
            return
        whole = [gradient[span] for span in self._whole[chunk]]
        shapes = [(len(matrix.start), matrix.view(gradient).shape[1]) for matrix in matrices]
        message, parts = _message([*shapes, *(values.shape for values in whole)])
        ps, copies = parts[: len(matrices)], parts[len(matrices) :]
        for matrix, p in zip(matrices, ps, strict=True):
            last = matrix.q(self.residual)
            q = np.where(last.any(1, keepdims=True), last, matrix.start)
            low_rank.left_factor(matrix.view(gradient), matrix.view(self.residual), q, matrix.view(self._next), p)
        for values, copy in zip(whole, copies, strict=True):
            copy[:] = values
        yield inward.Iallreduce(self._in_place, message)
        for values, copy in zip(whole, copies, strict=True):
            values[:] = copy
        message, qs = _message([matrix.start.shape for matrix in matrices])
        for matrix, p, q in zip(matrices, ps, qs, strict=True):
            low_rank.orthonormalise(p)
            low_rank.right_factor(matrix.view(self._next), p, q)
        yield outward.Iallreduce(self._in_place, message)
        for matrix, p, q in zip(matrices, ps, qs, strict=True):
            low_rank.multiply(p, q, matrix.view(gradient))
            low_rank.orthonormalise(q)  # or the next p would be as large as the gradient's square
            matrix.q(self._next)[:] = q


def _message(shapes: Sequence[tuple[int, ...]]) -> tuple[np.ndarray, list[np.ndarray]]:
    """One array, and views of it in these shapes."""
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    message = np.empty(ends[-1], np.float32)
    return message, [part.reshape(shape) for part, shape in zip(np.split(message, ends[:-1]), shapes, strict=True)]
