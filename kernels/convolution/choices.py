"""The few choices worth timing for a pass, from a rough model of its cost in cycles. The first is the fixed rule.

An `effort` is the cycles that a costly source, such as a GELU, adds to the staging of each vector.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.target import Isa
from fusefleet.kernels.codegen.values import ceil_div, even_share, round_up
from fusefleet.kernels.convolution.accumulators import Accumulators
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.shape import Choice, ConvShape
from fusefleet.kernels.tile import most_rows, tile_vectors

_STAGE = 5  # cycles to stage a vector
_STREAM = 5  # cycles that are lost on a vector from beyond L2, despite prefetching
_TRANSFORM = 6  # cycles to take a vector to or from one of Winograd's points, within L2
_ALONG_DEPTH = 2  # more cycles, where the depth is transformed too
_MOST_PLANES = 16  # in a block. Planes often lie a power of two apart, and so share their cache sets
_FEW_POINTS = 64  # a block of fewer points spends much of its time fetching weights, so a larger one is tried too
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 32)  # ways to divide channels or filters


@dataclass(frozen=True)
class Machine:
    """What a choice depends on, apart from the layer."""

    isa: Isa
    l2_bytes: int
    threads: int
    batch: int


def _step(rows: int, vectors: int) -> float:
    """Cycles for one step of a tile: two multiply-adds or two loads a cycle, and four cycles for each to finish."""
    return max(rows * vectors / 2, (rows + vectors) / 2, 4) + 0.7


def _best_rows(count: int, vectors: int, isa: Isa) -> int:
    most = most_rows(isa, vectors)
    return min(range(most, 0, -1), key=lambda rows: ceil_div(count, rows) * _step(rows, vectors))


def _variants(isa: Isa, filters: int, usual: int, other: int) -> list[tuple[int, int]]:
    """(block limit, vectors) to try: the usual pair first, then pairs that differ from it in one of the two."""
    best, *rest = dict.fromkeys(tile_vectors(isa, filters, wanted) for wanted in isa.tile_vectors)
    return [(usual, best), (other, best), *((usual, vectors) for vectors in rest)]


def shares_of(count: int) -> list[int]:
    return list(dict.fromkeys(ceil_div(count, ways) for ways in _COUNTS))


def blocks_of(gather: Gather, batch: int) -> Iterator[tuple[int, int]]:
    """Yields the candidate block sizes as (images, band), from the smallest up."""
    height, most = gather.down.points, gather.most_images(batch)
    yield from ((1, band) for band in sorted({ceil_div(height, bands) for bands in range(1, height + 1)}))
    yield from ((images, height) for images in (2, 3, 4, 6, 8, 12, 16, 32, 64, 128) if images <= most)


def direct_choices(gather: Gather, machine: Machine, effort: int) -> list[Choice]:
    variants = _variants(machine.isa, gather.width, machine.l2_bytes // 2, machine.l2_bytes // 8)
    choices = [_direct(gather, machine, vectors, budget, effort) for budget, vectors in variants]
    if gather.taps == 1 and choices[0].images * choices[0].band * gather.across.points < _FEW_POINTS:
        choices[1] = _direct(gather, machine, variants[0][1], 2 * machine.l2_bytes, effort, deepest=384)
    return choices


def _direct(gather: Gather, machine: Machine, vectors: int, budget: int, effort: int, deepest: int = 1 << 30) -> Choice:
    lanes, across = machine.isa.lanes, gather.across
    width = vectors * lanes
    panels = ceil_div(gather.width, width)
    taps = max(phases.taps for phases in gather.phases)
    most = min(deepest, max(16, machine.l2_bytes // 6 // (4 * width * max(1, taps)) // 16 * 16))
    chunk = gather.depth if gather.depth <= most else round_up(even_share(gather.depth, most), 16)
    depth = round_up(gather.depth, chunk) * gather.taps

    def cost(images: int, band: int, part: int) -> tuple[tuple[float, float], Choice]:
        points, staged = images * band * across.points, gather.staged(images, band)
        rows = _best_rows(points, vectors, machine.isa)
        footprint = 8 * staged * chunk + (4 * points * len(gather.phases) * part * width if chunk < gather.depth else 0)
        streamed = depth * part * vectors if depth * part * width * 4 > machine.l2_bytes // 3 else 0
        cycles = ceil_div(points, rows) * part * depth * _step(rows, vectors) + streamed * _STREAM
        cycles += staged * ceil_div(gather.depth, lanes) * (_STAGE + effort) + 20 * ceil_div(gather.width, lanes) + 300
        items = gather.blocks(machine.batch, images, band) * ceil_div(panels, part)
        over = max(footprint / budget, points / 1024, 1)  # the limit on points keeps float32 sums short
        choice = Choice(0, rows, vectors, chunk, part, images, band)
        return (over, ceil_div(items, machine.threads) * cycles), choice

    options = itertools.product(blocks_of(gather, machine.batch), shares_of(panels))
    return min((cost(*block, part) for block, part in options), key=lambda option: option[0])[1]


def pointwise_choices(gather: Gather, machine: Machine, effort: int) -> list[Choice]:
    """Choices for both gradients of a 1×1 conv in one kernel, if the weights and a thread's gradient both fit in L2."""
    down, across, isa = gather.down, gather.across, machine.isa
    weights = gather.depth * gather.width
    each = machine.batch * gather.deep.points * down.points * across.points / machine.threads
    # A thread's copy of the weight gradient must be small compared with the tensors that fusing saves it reading.
    if weights * 4 > machine.l2_bytes // 4 or 4 * weights > each * (gather.depth + gather.width):
        return []
    vectors = tile_vectors(isa, gather.width, isa.tile_vectors[0])
    panels = ceil_div(gather.width, vectors * isa.lanes)

    def cost(images: int, band: int) -> tuple[float, float]:
        points = images * band * across.points
        rows = _best_rows(points, vectors, isa)
        cycles = (ceil_div(points, rows) + points / rows) * panels * gather.depth * _step(rows, vectors)
        cycles += (points * ((gather.depth + gather.width) * _STAGE + gather.width * effort) + 3 * weights) / isa.lanes
        items = gather.blocks(machine.batch, images, band)
        footprint = 12 * points * (gather.depth + gather.width) + 8 * weights
        over = max(footprint / (machine.l2_bytes * 3 // 4), points / 512, 1)
        return over, ceil_div(items, machine.threads) * (cycles + 300)

    images, band = min(blocks_of(gather, machine.batch), key=lambda block: cost(*block))
    rows = _best_rows(images * band * across.points, vectors, isa)
    return [Choice(0, rows, vectors, gather.depth, panels, images, band)]


def depthwise_choices(gather: Gather, machine: Machine, effort: int, backward: bool) -> list[Choice]:
    """Blocks that fit a share of L2. Tall ones stage less halo, and wide ones fetch longer runs of memory."""
    across = gather.across
    budget = machine.l2_bytes // (8 if backward else 4)  # a backward pass goes through twice as many tensors
    chunks = sorted({min(gather.depth, 16 * lines) for lines in shares_of(ceil_div(gather.depth, 16))} | {16, 32, 48})

    def cost(chunk: int, images: int, band: int, jump: int) -> tuple[float, float]:
        targets = images * band * across.points * len(gather.phases)
        staged = gather.staged(images, band)
        over = max(4 * chunk * (staged + targets) / budget, images * band * across.points / 1024, 1)
        cycles = ceil_div(chunk, 16) * (staged * (_STAGE + effort) + targets * (8 + gather.taps / 2) + 20 * gather.taps)
        cycles += (staged + targets) * jump * (chunk < gather.depth) + 3 * gather.depth
        items = gather.blocks(machine.batch, images, band) * ceil_div(gather.depth, chunk)
        return over, (items / machine.threads + 1) * cycles

    def best(jump: int) -> Choice:
        """`jump` is the cycles that are lost where a run of memory ends."""
        options = itertools.product(chunks, blocks_of(gather, machine.batch))
        chunk, block = min(options, key=lambda option: cost(option[0], option[1][0], option[1][1], jump))
        return Choice(0, even_share(across.points, 8), 1, min(chunk, gather.depth), 1, *block, depthwise=True)

    return list(dict.fromkeys(map(best, (4, 40))))


def _stacks(scheme: Scheme, most: int, total: int) -> list[tuple[int, int]]:
    """(tiles, planes) of the blocks with up to `most` tiles in all, out of `total` in each plane of the batch."""
    step = scheme.depth_m or 1
    planes = range(step, min(round_up(scheme.deep.points, step), _MOST_PLANES, max(most, step)) + 1, step)
    return [(tiles, count) for count in planes for tiles in range(min(max(1, most // count), total), 0, -1)]


def _transforms(scheme: Scheme, tiles: int, planes: int) -> tuple[float, float]:
    """Cycles for one vector of channels of a block: of its source, and of its target."""
    counts = scheme.points, len(scheme.products)
    source, target = counts if scheme.backward else counts[::-1]
    cycles = tiles * (_TRANSFORM + _ALONG_DEPTH * bool(scheme.depth_m))
    return cycles * source * scheme.deep.staged(planes), cycles * target * planes * len(scheme.deep.phases)


def winograd_choices(scheme: Scheme, machine: Machine, whole: bool = False) -> list[Choice]:
    """With `whole`, a work item takes all the filters."""
    gather = Gather.of(scheme.shape, scheme.backward)
    lanes, products, total = machine.isa.lanes, len(scheme.products) * scheme.terms, machine.batch * scheme.tiles
    # Weights that L2 cannot hold are read anew for each block, which must then be large.
    resident = products * gather.depth * gather.width * 4 <= machine.l2_bytes * 2 // 3
    limits = (48, 96) if gather.is_volume else (32, 16) if resident else (72, 36)
    choices = []
    for most, vectors in _variants(machine.isa, gather.width, *limits):
        panels = ceil_div(gather.width, vectors * lanes)

        def cost(stack: tuple[int, int], part: int, vectors: int = vectors, panels: int = panels) -> float:
            tiles, planes = stack
            count, (source, target) = scheme.rows(tiles, planes), _transforms(scheme, tiles, planes)
            rows = _best_rows(count, vectors, machine.isa)
            step = ceil_div(count, rows) * _step(rows, vectors) + vectors * (1 if resident else _STREAM)
            cycles = products * gather.depth * part * step + source * ceil_div(gather.depth, lanes)
            blocks = ceil_div(total, tiles) * ceil_div(gather.deep.points, planes)
            return ceil_div(blocks * ceil_div(panels, part), machine.threads) * (cycles + target * part * vectors)

        options = itertools.product(_stacks(scheme, most, total), [panels] if whole else shares_of(panels))
        (tiles, planes), part = min(options, key=lambda option: cost(*option))
        rows = _best_rows(scheme.rows(tiles, planes), vectors, machine.isa)
        choices.append(
            Choice(scheme.m, rows, vectors, gather.depth, part, planes, tiles=tiles, winograd_depth=scheme.depth_m)
        )
    return list(dict.fromkeys(choices))


def shared_choice(scheme: Scheme, machine: Machine, of_weights: bool) -> Choice:
    shape, isa, total = scheme.shape, machine.isa, machine.batch * scheme.tiles
    depth, filters = (
        (shape.filters, shape.channels) if scheme.backward and not of_weights else (shape.channels, shape.filters)
    )
    vectors = tile_vectors(isa, filters, isa.tile_vectors[0])
    panels, count = ceil_div(filters, vectors * isa.lanes), depth if of_weights else total

    def cost(rows: int) -> float:
        return ceil_div(len(scheme.products) * panels * ceil_div(count, rows), machine.threads) * _step(rows, vectors)

    rows = min(range(most_rows(isa, vectors), 0, -1), key=cost)
    return Choice(scheme.m, rows, vectors, depth, panels, tiles=total, shared=True)


def within(shape: ConvShape, outer: Choice, machine: Machine) -> Choice:
    """The weight gradient's choice when it is fused into the input gradient's kernel, whose choice is `outer`."""
    vectors = tile_vectors(machine.isa, shape.filters, outer.vectors)
    rows = _best_rows(shape.channels, vectors, machine.isa)
    panels = ceil_div(shape.filters, vectors * machine.isa.lanes)
    return replace(outer, rows=rows, vectors=vectors, chunk=shape.channels, part=panels)


def weight_choices(shape: ConvShape, m: int, machine: Machine, effort: int = 0, depth_m: int = 0) -> list[Choice]:
    l2, scheme = machine.l2_bytes, Scheme(shape, m, depth_m=depth_m)
    if not m:
        budgets = l2 // 8, l2 // 2
    elif len(scheme.products) * scheme.terms * shape.channels * shape.filters * 4 > l2:
        budgets = l2 * 16, l2 // 2  # each block reads and writes all the sums, so prefer few, large blocks
    else:
        budgets = l2 // 3, l2
    return [
        min(_weight_options(scheme, machine, vectors, budget, effort), key=lambda option: option[0])[1]
        for budget, vectors in _variants(machine.isa, shape.filters, *budgets)
    ]


def _weight_options(
    scheme: Scheme, machine: Machine, vectors: int, budget: int, effort: int
) -> Iterator[tuple[float, Choice]]:
    """`budget` is the bytes that a block's operands may take. A scheme whose `m` is 0 is the direct algorithm."""
    shape, m, depth_m, batch = scheme.shape, scheme.m, scheme.depth_m, machine.batch
    isa, lanes, gather = machine.isa, machine.isa.lanes, Gather.forward(shape)
    chunks = {min(shape.channels, share * 16) for share in shares_of(ceil_div(shape.channels, 16))}
    for chunk, part in itertools.product(sorted(chunks), shares_of(ceil_div(shape.filters, vectors * lanes))):
        layout = Accumulators(shape, Choice(m, 1, vectors, chunk, part, winograd_depth=depth_m), lanes)
        rows, filters = _best_rows(layout.tiles, vectors, isa), part * layout.width
        owners = layout.chunks * layout.parts
        # With more threads than pieces of the weights, threads take copies of a piece, but only if it fits in cache.
        splits = max(1, machine.threads // owners) if layout.item_size * 4 <= machine.l2_bytes * 4 else 1
        images, band, tiles = 1, 1, 0
        if m:
            total, planes = batch * scheme.tiles, len(scheme.products) * gather.deep.staged_stride
            most = min(128, max(8, budget // (4 * (planes * chunk + scheme.points * filters)) // 4 * 4))
            tiles = round_up(even_share(ceil_div(total, splits), most), 4)
            if shape.is_volume:
                tiles, images = _fullest_stack(scheme, most, total)
            depth, (source, target) = scheme.rows(tiles, images), _transforms(scheme, tiles, images)
            blocks = ceil_div(total, tiles) * ceil_div(gather.deep.points, images)
            loading = (source * ceil_div(chunk, lanes) + target * part * vectors) * (
                1 if budget < machine.l2_bytes else 2
            )
        else:
            staged = 0
            for block in blocks_of(gather, max(1, batch // splits)):
                points = block[0] * block[1] * gather.across.points
                inputs = gather.staged(*block)
                if staged and (8 * (inputs * chunk + points * filters) > budget or points > 1024):
                    break
                (images, band), depth, staged = block, points, inputs
            blocks = gather.blocks(batch, images, band)
            loading = (staged * ceil_div(chunk, lanes) + depth * part * vectors) * _STAGE * 2
            loading += staged * ceil_div(chunk, lanes) * effort
        splits = min(splits, blocks)
        size = layout.item_size // lanes
        cycles = layout.planes * ceil_div(layout.tiles, rows) * part * depth * _step(rows, vectors) + loading
        cycles += size * (2 + (2 * _STREAM if layout.item_size * 4 > machine.l2_bytes * 2 // 3 else 0))
        total_cycles = ceil_div(owners * splits, machine.threads) * ceil_div(blocks, splits) * cycles
        total_cycles += owners * splits * size * 2 * _STREAM / machine.threads
        yield total_cycles, Choice(m, rows, vectors, chunk, part, images, band, tiles, splits, winograd_depth=depth_m)


def _fullest_stack(scheme: Scheme, most: int, total: int) -> tuple[int, int]:
    """The (tiles, planes) of the block that wastes least on missing tiles, on its halo, and on updating the sums."""

    def cost(tiles: int, planes: int) -> float:
        blocks = ceil_div(total, tiles) * ceil_div(scheme.deep.points, planes)
        return blocks * (tiles * (planes + scheme.deep.staged(planes) / 4) + 16)

    return min(_stacks(scheme, most, total), key=lambda stack: cost(*stack))
