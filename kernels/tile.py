"""One register tile of a batch-reduce matrix product: of float32, or of words that each hold two bf16."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.target import Isa
from fusefleet.kernels.codegen.values import Index, Pointer, Value, ceil_div, even_share
from fusefleet.kernels.microkernels.vector import dot
from fusefleet.kernels.prefetch import Region

_UNROLL = 4


@dataclass(frozen=True)
class Depth:
    """One loop of the reduction: `count` steps, each moving A and B on by so many elements."""

    count: int
    a_step: int
    b_step: int
    limit: Value | None = None  # fewer steps, known only at run time; not for the innermost loop
    a_places: tuple[int, ...] = ()  # in place of `a_step`, where A does not move evenly; not for the innermost loop


def most_rows(isa: Isa, vectors: int) -> int:
    """The most rows of a tile that leave registers for a row of B and one value of A."""
    return min(16, (isa.registers - vectors - 1) // vectors)


def tile_vectors(isa: Isa, filters: int, wanted: int) -> int:
    return even_share(ceil_div(filters, isa.lanes), wanted)


def multiply(
    k: Emitter,
    a: Pointer,
    rows: Sequence[Index],
    b: Pointer,
    vectors: int,
    depths: Sequence[Depth],
    ahead: Sequence[Region] = (),
) -> list[list[Value]]:
    """tile[r][v] = Σ over the depths of a[rows[r]] × (vector v at b), fetching `ahead` meanwhile."""
    *outer, inner = _merged(depths)
    unroll = inner.count if inner.count < 2 * _UNROLL else _UNROLL
    rounds = inner.count // unroll
    total = math.prod(depth.count for depth in outer) * rounds
    gap = 1 if total <= 2 else 2 if total <= 32 else 4  # rounds between prefetches
    cells = [[k.variable(k.vector()) for _ in range(vectors)] for _ in rows]
    clock, accumulate = k.variable(k.constant(0)), partial(dot, k) if a.dtype == "bf16x2" else k.fma

    def steps(a: Pointer, b: Pointer, count: int) -> None:
        starts = [a + row for row in rows]
        for step in range(count):
            weights = [k.load(b + (step * inner.b_step + v * k.lanes)) for v in range(vectors)]
            for start, row in zip(starts, cells, strict=True):
                value = k.scalar(start + step * inner.a_step).splat(k.lanes)
                for weight, cell in zip(weights, row, strict=True):
                    cell.value = accumulate(value, weight, cell.value)

    def nest(loops: Sequence[Depth], a: Pointer, b: Pointer) -> None:
        if loops:
            loop = loops[0]
            for i in k.range(loop.count if loop.limit is None else loop.limit):
                place = k.scalar(k.table(loop.a_places) + i) if loop.a_places else i * loop.a_step
                nest(loops[1:], a + place, b + i * loop.b_step)
            return
        for i in k.range(0, rounds * unroll, unroll):
            if ahead:
                with k.when((clock.value % gap).equals(0)):
                    for region in ahead:
                        region.fetch(k, clock.value // gap, ceil_div(total, gap))
                clock.value += 1
            here = a + i * inner.a_step
            steps(k.in_register(here) if vectors == 1 else here, b + i * inner.b_step, unroll)
        done = rounds * unroll
        steps(a + done * inner.a_step, b + done * inner.b_step, inner.count - done)

    nest(outer, a, b)
    return [[cell.value for cell in row] for row in cells]


def put(k: Emitter, tile: list[list[Value]], at: Pointer, pitch: int, add: Value | bool = False) -> None:
    """Stores a tile, on top of what is there if `add`."""
    cells = [(at + (r * pitch + v * k.lanes), value) for r, row in enumerate(tile) for v, value in enumerate(row)]
    if add is not False:
        with k.when(add):
            for cell, value in cells:
                k.store(cell, k.load(cell) + value)
    if add is not True:
        with k.when(True if add is False else ~add):
            for cell, value in cells:
                k.store(cell, value)


def _merged(depths: Sequence[Depth]) -> list[Depth]:
    """Joins loops that together walk A and B evenly."""
    merged = [depths[-1]]
    for outer in reversed(depths[:-1]):
        inner = merged[0]
        even = (outer.a_step, outer.b_step) == (inner.count * inner.a_step, inner.count * inner.b_step)
        is_plain = outer.limit is None and inner.limit is None and not (outer.a_places or inner.a_places)
        if is_plain and (even or outer.count == 1):
            merged[0] = Depth(outer.count * inner.count, inner.a_step, inner.b_step)
        else:
            merged.insert(0, outer)
    return merged
