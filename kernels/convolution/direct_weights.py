"""Direct convolution: the weight gradient. A tile is channels by filters, and its depth is a block's pixels."""

from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Index, Pointer, Value, minimum
from fusefleet.kernels.convolution.accumulators import Accumulators
from fusefleet.kernels.convolution.geometry import Axis, Block, Blocks, Gather
from fusefleet.kernels.convolution.shape import Extent
from fusefleet.kernels.convolution.staging import Stage, pitch_for
from fusefleet.kernels.prefetch import Region, spread
from fusefleet.kernels.sources import Source
from fusefleet.kernels.tile import Depth, multiply, put


@dataclass(frozen=True)
class DirectWeights:
    layout: Accumulators
    x: Source
    dy: Source
    sums: Buffer

    def emit(self, k: Emitter) -> None:
        layout, shape, choice = self.layout, self.layout.shape, self.layout.choice
        gather = Gather.forward(shape)
        size, filters = (choice.images, choice.band), choice.part * layout.width
        blocks = Blocks(k, gather, *size)
        inputs = Stage(k, self.x, *gather.axes, *size, choice.chunk, pitch_for(choice.chunk, k.lanes))
        deep, down, across = (Axis.forward(Extent(axis.output)) for axis in shape.axes)
        outputs = Stage(k, self.dy, deep, down, across, *size, filters, pitch_for(filters, k.lanes))
        a, b = inputs.allocate(), outputs.allocate()

        for item in k.share(layout.items):
            channel, first_panel, first, last = layout.decode(item, blocks.count)
            with k.when(first.equals(last)):
                k.clear(k[self.sums] + layout.offset(item, 0, 0, 0), layout.item_size)
            for index in k.range(first, last):
                block, following = blocks[index], blocks[index + 1]
                inputs.fill(a, block, channel)
                outputs.fill(b, block, first_panel * layout.width)
                next_block = inputs.regions(following, channel) + outputs.regions(following, first_panel * layout.width)
                panels, operands = minimum(layout.panels - first_panel, choice.part), ((inputs, a), (outputs, b))
                sums = k[self.sums] + layout.offset(item, 0, 0, 0)
                correlate(k, layout, operands, block, panels, sums, index > first, next_block)
                k.poll()


def correlate(
    k: Emitter,
    layout: Accumulators,
    operands: tuple[tuple[Stage, Pointer], tuple[Stage, Pointer]],
    block: Block,
    panels: Index,
    item: Pointer,
    add: Value,
    next_block: list[Region],
) -> None:
    """Adds xᵀ × dy of one block, whose `operands` are staged, to a work item's sums; or overwrites unless `add`."""
    ((inputs, a), (outputs, b)), choice = operands, layout.choice
    deep, down, across, kernel = inputs.deep, inputs.down, inputs.across, layout.shape.kernel
    planes_across = kernel[1] // layout.taps_in_plane
    images = block.images if inputs.images > 1 else None
    resident = layout.item_size * 4 <= k.target.l2_bytes // 4
    rows = block.rows if down.points % inputs.band else None
    depths = [
        Depth(inputs.images, deep.staged_stride * inputs.area, outputs.area, images),
        Depth(inputs.band, down.staged_stride * inputs.line, outputs.line, rows),
        Depth(across.points, across.staged_stride * inputs.pitch, outputs.pitch),
    ]
    for panel in k.range(panels):
        for tile in k.range(layout.tiles):
            for plane in k.range(layout.planes):
                sums = item + layout.offset(0, panel, tile, plane)
                turn = (panel * layout.tiles + tile) * layout.planes + plane
                ahead = spread(next_block, turn, choice.part * layout.tiles * layout.planes)
                ahead += [] if resident else [Region(sums, layout.tile_size, to_write=True)]
                start, row = a + tile * choice.rows, plane // planes_across
                if layout.shape.depth.kernel > 1:
                    start, row = start + row // kernel[0] * (deep.tap_step * inputs.area), row % kernel[0]
                start += row * (down.tap_step * inputs.line)
                start += plane % planes_across * (across.tap_step * inputs.pitch)
                result = multiply(k, start, range(choice.rows), b + panel * layout.width, choice.vectors, depths, ahead)
                put(k, result, sums, layout.width, add)
