"""Bounds checks on every load and store of a buffer, a table or a piece of scratch. Tests turn them on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llvmlite import ir

from fusefleet.kernels.codegen.values import F64, I1, I64, ITEM_BYTES, Pointer, Value

if TYPE_CHECKING:
    from fusefleet.kernels.codegen.emitter import Emitter


class BoundsChecks:
    """A stray access is noted and sent to a harmless place, so that the test fails and its process lives."""

    def __init__(self, k: Emitter) -> None:
        self._k = k
        self._harmless = k.stack(ir.ArrayType(F64, 2 * k.lanes))
        self.broken = k.variable(k.constant(0, I1))

    def guard(self, at: Pointer, count: Value | int) -> ir.Value:
        assert at.extent is not None
        k, (start, size) = self._k, at.extent
        if isinstance(count, Value):  # a mask: up to its last lane
            count = k.reduce("umax", count.choose(k.lane_numbers() + 1, 0)).to(I64)
        offset = at.address - start
        stray = ((offset < 0) | (offset + count * ITEM_BYTES[at.dtype] > size)) & (k.constant(count) > 0)
        self.broken.value |= stray
        return k.builder.select(stray.raw, self._harmless, at.raw)
