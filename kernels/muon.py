"""Muon's update: the gradient's momentum, made nearly orthogonal by Newton–Schulz iterations (Jordan et al. 2024).

An iteration is X ← X P, with P = a + b G + c G² and G = XᵀX. So G can be updated without X, as P G P, and the large X
is multiplied only once, by the product of all the Ps. Float32 is exact enough for five iterations in this form.
Each value is one chain of multiply-adds in a fixed order, so ranks on different CPUs keep the same weights.
"""

import math
from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Kernel
from fusefleet.kernels.codegen.values import F32, F64, I32, ceil_div, maximum, minimum
from fusefleet.kernels.convolution.staging import pitch_for
from fusefleet.kernels.solver import Setting
from fusefleet.kernels.sources import padded
from fusefleet.kernels.tile import Depth, most_rows, multiply, tile_vectors

_A, _B, _C = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7


@dataclass(frozen=True)
class Matrix:
    buffer: Buffer
    rows: int
    columns: int
    pitch: int

    @classmethod
    def new(cls, rows: int, columns: int) -> "Matrix":
        pitch = pitch_for(padded(columns), 16)
        return cls(Buffer(rows * pitch + 128), rows, columns, pitch)  # a tile may read past the last column


def orthogonalised(momentum: "Momentum", steps: int, direction: Buffer) -> list[Kernel]:
    """The kernels that leave a tensor's update in `direction`, scaled as PyTorch's `Muon` scales its rate."""
    x, side = momentum.update, min(momentum.update.rows, momentum.update.columns)
    tall = x if x.rows >= x.columns else Matrix.new(x.columns, x.rows)
    first, gram, factor = Matrix.new(side, side), Matrix.new(side, side), Buffer(1)
    kernels: list[Kernel] = [momentum, *([] if tall is x else [Transposed(x, tall)])]
    kernels += [MatMul(tall, tall, first, of_transpose=True), ToUnitTrace(first, gram, factor)]

    def product(a: Matrix, b: Matrix) -> Matrix:
        kernels.append(MatMul(a, b, result := Matrix.new(side, side)))
        return result

    whole = None
    for step in range(1, steps + 1):
        kernels.append(MatMul(gram, gram, own := Matrix.new(side, side), gain=_C, of_b=_B, diagonal=_A))
        whole = own if whole is None else product(whole, own)
        gram = product(product(own, gram), own) if step < steps else gram
    assert whole
    a, b = (x, whole) if tall is x else (whole, x)
    gain, target = math.sqrt(max(1, x.columns / x.rows)), Matrix(direction, x.rows, x.columns, x.columns)
    return [*kernels, MatMul(a, b, target, of_transpose=tall is not x, gain=gain, factor=factor)]


@dataclass(frozen=True)
class Momentum:
    """Updates the momentum, and writes the matrix to be orthogonalised, `update`, whose columns are the filters."""

    beta: float
    nesterov: bool
    settings: Buffer
    gradient: Buffer
    momentum: Buffer
    update: Matrix

    def emit(self, k: Emitter) -> None:
        scale, update = k.scalar(k[self.settings] + Setting.SCALE), self.update
        for row in k.share(update.rows):
            for column in k.range(0, update.columns, k.lanes):
                mask, offset = k.channels(column, 1, update.columns)[0].mask, row * update.columns + column
                new = k.load(k[self.gradient] + offset, mask) * scale * (1 - self.beta)
                mean = k.load(k[self.momentum] + offset, mask) * self.beta + new
                k.store(k[self.momentum] + offset, mean, mask)
                k.store(
                    k[update.buffer] + row * update.pitch + column, mean * self.beta + new if self.nesterov else mean
                )


@dataclass(frozen=True)
class Transposed:
    source: Matrix
    target: Matrix

    def emit(self, k: Emitter) -> None:
        source, target = self.source, self.target
        for row in k.share(target.rows):
            for column in k.range(target.columns):
                value = k.scalar(k[source.buffer] + column * source.pitch + row)
                k.store(k[target.buffer] + row * target.pitch + column, value)


@dataclass(frozen=True)
class ToUnitTrace:
    """Makes XᵀX what it would be if X had a norm of 1, and writes the `factor` that gives X that norm."""

    source: Matrix
    target: Matrix
    factor: Buffer

    def emit(self, k: Emitter) -> None:
        source, trace = self.source, k.variable(k.constant(0, F64))
        for row in k.range(source.rows):
            trace.value += k.scalar(k[source.buffer] + row * (source.pitch + 1)).to(F64)
        inverse = 1 / maximum(trace.value, _SMALLEST_NORM**2)
        for row in k.share(source.rows):
            with k.when(row.equals(0)):
                k.store(k[self.factor], k.math("sqrt", inverse).to(F32))
            for offset in k.range(row * source.pitch, row * source.pitch + source.columns, k.lanes):
                k.store(k[self.target.buffer] + offset, k.load(k[source.buffer] + offset) * inverse.to(F32))


@dataclass(frozen=True)
class MatMul:
    """target = (a × b × gain + b × of_b + diagonal) × factor"""

    a: Matrix
    b: Matrix
    target: Matrix
    of_transpose: bool = False  # of `a`
    gain: float = 1
    of_b: float = 0
    diagonal: float = 0
    factor: Buffer | None = None

    def emit(self, k: Emitter) -> None:
        a, b, target, isa = self.a, self.b, self.target, k.target.isa
        vectors = tile_vectors(isa, target.columns, isa.tile_vectors[0])
        rows, width = min(most_rows(isa, vectors), target.rows), vectors * k.lanes
        down, along = (1, a.pitch) if self.of_transpose else (a.pitch, 1)
        tiles, cells = ceil_div(target.rows, rows), k.scratch(rows * width)
        for item in k.share(ceil_div(target.columns, width) * tiles):
            # The last tile overlaps the one before it, and does not store the rows that they share.
            first, left = item % tiles * rows, item // tiles * width
            top = minimum(first, target.rows - rows)
            starts, depths = range(0, rows * down, down), [Depth(b.rows, along, b.pitch)]
            for r, values in enumerate(
                multiply(k, k[a.buffer] + top * down, starts, k[b.buffer] + left, vectors, depths)
            ):
                for v, value in enumerate(values):
                    k.store(cells + r * width + v * k.lanes, value)
            for row in k.range(first, top + rows):
                for v, lanes in enumerate(k.channels(left, vectors, target.columns)):
                    value = k.load(cells + (row - top) * width + v * k.lanes) * self.gain
                    if self.of_b:
                        value += k.load(k[b.buffer] + row * b.pitch + lanes.channel) * self.of_b
                    if self.diagonal:
                        value += (
                            k.lane_numbers().equals((row - lanes.channel).to(I32)).choose(k.vector(self.diagonal), 0)
                        )
                    value = value * k.scalar(k[self.factor]) if self.factor else value
                    k.store(k[target.buffer] + row * target.pitch + lanes.channel, value, lanes.mask)
