"""The blockings worth timing on a bf16 unit, from a rough model of their cycles. The first is the fixed rule."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusefleet.kernels.codegen.values import ceil_div, even_share, round_up
from fusefleet.kernels.convolution.bf16.layout import Flat, Terms
from fusefleet.kernels.convolution.bf16.sums import Sums
from fusefleet.kernels.convolution.choices import Machine, blocks_of, shares_of
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.shape import Choice, ConvShape
from fusefleet.kernels.microkernels import UNITS
from fusefleet.kernels.microkernels.base import GROUP

# Cycles for each 16 values:
_STAGE = 6  # to evaluate and stage them
_PAIR, _TRANSPOSE = 2, 5  # to pair or to transpose them, as operands of a weight gradient
_NEAR, _FAR = 4, 20  # to load and store sums that are in L2, or beyond it
_STREAM = 3  # that are lost on weights from beyond L2, despite prefetching
_TILE = 150  # cycles to start and end a tile
_MOST_POINTS = 1024  # in a block, so that a sink's float32 sums stay short


def _flats(terms: Terms, batch: int, point_bytes: int, budget: int) -> Iterator[Flat]:
    """The smallest block, and all others that fit the budget."""
    for number, block in enumerate(blocks_of(terms.gather, batch)):
        flat = Flat(terms, *block)
        if number and (flat.points > _MOST_POINTS or flat.points * point_bytes > budget):
            return
        yield flat


def _staging(flat: Flat, effort: int) -> int:
    deep, down, _ = flat.terms.gather.axes
    pixels = flat.images * deep.reach * down.staged(flat.band) * flat.span * flat.stride
    return pixels * ceil_div(flat.terms.channels, GROUP) * (_STAGE + effort)


def direct_choices(shape: ConvShape, backward: bool, machine: Machine, effort: int, both: bool = False) -> list[Choice]:
    """With `both`, a work item takes all the target's channels, and the weights' gradient shares the cache."""
    assert machine.isa.bf16_unit
    gather, name = Gather.of(shape, backward), machine.isa.bf16_unit
    unit, terms = UNITS[name], Terms(gather, gather.depth)
    rows, vectors = (4, 1) if gather.width <= GROUP else (2, 2)
    panels, depth = ceil_div(gather.width, vectors * GROUP), sum(terms.steps(unit.depth)) * unit.depth
    tile = rows * vectors * depth * unit.cycles + len(gather.phases) * _TILE
    # A point's staged source, and the two tensors that are being fetched for the next block.
    point_bytes = (4 + 2 * gather.deep.reach) * terms.pitch * gather.down.staged_stride * gather.across.staged_stride
    point_bytes += (2 * terms.pitch + 4 * gather.width * len(gather.phases)) * both

    def cost(flat: Flat, part: int) -> float:
        weights = part * vectors * depth  # in runs of 16
        cycles = ceil_div(flat.points, rows * GROUP) * part * tile + _staging(flat, effort) + 2 * gather.width + 500
        cycles += weights * _STREAM * (weights * 32 > machine.l2_bytes // 3)
        cycles += both * shape.weights / GROUP * _NEAR
        blocks = gather.blocks(machine.batch, flat.images, flat.band)
        return ceil_div(blocks * ceil_div(panels, part), machine.threads) * cycles

    def best(budget: int) -> Choice:
        flats = _flats(terms, machine.batch, point_bytes, budget)
        flat, part = min(itertools.product(flats, [panels] if both else shares_of(panels)), key=lambda one: cost(*one))
        return Choice(0, rows, vectors, gather.depth, part, flat.images, flat.band, unit=name)

    # Each block reads all the weights, and stages its halo again. Where neither costs much, small blocks are better.
    shares = (1, 2) if shape.weights * 2 > machine.l2_bytes // 3 else (2, 6) if gather.taps > 1 else (5, 20)
    return list(dict.fromkeys(best(machine.l2_bytes // share) for share in shares))


def is_backward(shape: ConvShape) -> bool:
    """Whether the weight gradient uses the input gradient's gather, and not the forward pass's; see `Sums`."""
    return shape.channels > GROUP // 2


def _tile(terms: Terms) -> tuple[int, int]:
    """The groups of rows and of columns in a weight gradient's tile."""
    rows = ceil_div(terms.gather.width, GROUP)
    columns = max(len(runs) * terms.pieces(runs, GROUP) for runs in terms.runs)
    if rows == 1:
        return 1, even_share(max(1, columns), 4)
    return (even_share(rows, 4), 1) if columns <= 1 else (2, 2)


def within(shape: ConvShape, outer: Choice, machine: Machine) -> Sums:
    """The weight gradient's sums when it is fused into the input gradient's kernel, whose choice is `outer`."""
    rows, vectors = _tile(Terms(Gather.backward(shape), shape.filters))
    part = ceil_div(shape.channels, rows * GROUP)
    return Sums(shape, True, replace(outer, rows=rows, vectors=vectors, part=part, splits=machine.threads))


def weight_choices(shape: ConvShape, machine: Machine, effort: int) -> list[Choice]:
    budgets = machine.l2_bytes // 3, machine.l2_bytes // 8
    best = (min(_weight_options(shape, machine, effort, budget), key=lambda option: option[0]) for budget in budgets)
    return list(dict.fromkeys(choice for _, choice in best))


def _weight_options(shape: ConvShape, machine: Machine, effort: int, budget: int) -> Iterator[tuple[float, Choice]]:
    """`budget` is the bytes that a block's operands may take."""
    assert machine.isa.bf16_unit
    backward, name = is_backward(shape), machine.isa.bf16_unit
    gather = Gather.of(shape, backward)
    chunk = gather.depth if gather.depth <= 96 else round_up(even_share(gather.depth, 64), 32)
    terms = Terms(gather, chunk)
    (rows, vectors), phases = _tile(terms), sum(map(bool, terms.runs))
    columns = len(Sums(shape, backward, Choice(0, rows, vectors, chunk, 1)).columns)
    panels, all_chunks = ceil_div(gather.width, rows * GROUP), ceil_div(gather.depth, chunk)
    for part, chunks in itertools.product(shares_of(panels), shares_of(all_chunks)):
        groups, owners = part * rows, ceil_div(panels, part) * ceil_div(all_chunks, chunks)
        size = chunks * groups * columns * GROUP  # the sums of a work item, in runs of 16
        # With more threads than pieces of the weights, threads take copies of a piece, but only if it fits in cache.
        splits = max(1, machine.threads // owners) if size * 64 <= machine.l2_bytes else 1
        staged = (1 + gather.deep.reach) * gather.down.staged_stride * gather.across.staged_stride
        point_bytes = 4 * groups * GROUP * phases + 4 * terms.pitch * staged
        for flat in _flats(terms, max(1, machine.batch // splits), point_bytes, budget):
            points = round_up(flat.points, 32)
            blocks = gather.blocks(machine.batch, flat.images, flat.band)
            cycles = groups * columns * (points * UNITS[name].cycles + _TILE / (rows * vectors))
            cycles = chunks * (cycles + _staging(flat, _PAIR + effort * (not backward)))
            cycles += points * groups * phases * (_STAGE + _TRANSPOSE + effort * backward)
            cycles += size * (_NEAR if size * 64 <= machine.l2_bytes // 2 else _FAR)
            used = min(splits, blocks)
            total = ceil_div(owners * used, machine.threads) * ceil_div(blocks, used) * cycles
            total += owners * used * size * _FAR * (used > 1) / machine.threads
            yield total, Choice(0, rows, vectors, chunk, part, flat.images, flat.band, 0, used, name, chunks)
