"""Exchanges two axes of an array, which is enough to convert between PyTorch's layouts and ours."""

from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import I32, Pointer, Value, ceil_div, minimum


def transposed(rows: list[Value]) -> list[Value]:
    """Transposes a square of vectors in registers. Swaps the off-diagonal halves, then quarters, and so on."""
    size, half = len(rows), len(rows) // 2
    while half:
        low = [size + i - half if i & half else i for i in range(size)]
        high = [size + i if i & half else i + half for i in range(size)]
        rows = [
            rows[i - half].shuffle(rows[i], high) if i & half else rows[i].shuffle(rows[i + half], low)
            for i in range(size)
        ]
        half //= 2
    return rows


@dataclass(frozen=True)
class Transpose:
    """[batch, rows, columns] to [batch, columns, rows]. Both sizes are read from `sizes`, so all shapes share code."""

    sizes: Buffer
    source: Buffer
    target: Buffer

    def emit(self, k: Emitter) -> None:
        rows, columns = k.scalar(k[self.sizes]), k.scalar(k[self.sizes] + 1)
        square = k.scratch(k.lanes * k.lanes)
        tall = rows > columns  # a strip goes across the shorter side, so that few streams are open at a time
        strips = ceil_div(tall.choose(rows, columns), k.lanes)
        for item in k.range(*k.span(k.batch * strips)):
            origin, along = item // strips * (rows * columns), item % strips * k.lanes
            for across in k.range(0, minimum(rows, columns), k.lanes):
                row, column = tall.choose(along, across), tall.choose(across, along)
                source = k[self.source] + (origin + row * columns + column)
                target = k[self.target] + (origin + column * rows + row)
                height, width = minimum(rows - row, k.lanes), minimum(columns - column, k.lanes)
                whole = (height + width).equals(2 * k.lanes)
                with k.when(whole):
                    _transpose_square(k, source, columns, target, rows)
                with k.when(~whole):
                    for i in k.range(height):
                        k.store(square + i * k.lanes, k.load(source + i * columns, k.lane_numbers() < width.to(I32)))
                    _transpose_square(k, square, k.constant(k.lanes), square, k.constant(k.lanes))
                    for i in k.range(width):
                        k.store(target + i * rows, k.load(square + i * k.lanes), k.lane_numbers() < height.to(I32))


def _transpose_square(k: Emitter, source: Pointer, source_pitch: Value, target: Pointer, target_pitch: Value) -> None:
    for i, line in enumerate(transposed([k.load(source + source_pitch * i) for i in range(k.lanes)])):
        k.store(target + target_pitch * i, line)
