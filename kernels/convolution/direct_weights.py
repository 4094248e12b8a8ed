"""Direct convolution: the weight gradient. A tile is channels by filters, and its depth is a block's pixels."""

from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import minimum
from fusefleet.kernels.convolution.accumulators import Accumulators
from fusefleet.kernels.convolution.geometry import Axis, Blocks, Gather, Phase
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
        down, across = gather.down, gather.across
        x, dy = self.x, self.dy
        blocks = Blocks(k, k.batch, down.points, choice.images, choice.band)
        inputs = Stage(k, x, down, across, choice.images, choice.band, choice.chunk, pitch_for(choice.chunk, k.lanes))
        filters = choice.part * layout.width
        whole = [Axis(size, 1, 1, 1, (Phase(0, (0,), 0),)) for size in shape.output]
        outputs = Stage(k, dy, whole[0], whole[1], choice.images, choice.band, filters, pitch_for(filters, k.lanes))
        a, b = inputs.allocate(), outputs.allocate()
        planes_across = shape.kernel[1] // layout.taps_in_plane
        resident = layout.item_size * 4 <= k.target.l2_bytes // 4

        for item in k.share(layout.items):
            channel, first_panel, first, last = layout.decode(item, blocks.count)
            with k.when(first.equals(last)):
                k.clear(k[self.sums] + layout.offset(item, 0, 0, 0), layout.item_size)
            for index in k.range(first, last):
                block, following = blocks[index], blocks[index + 1]
                inputs.fill(a, block, channel)
                outputs.fill(b, block, first_panel * layout.width)
                next_block = inputs.regions(following, channel) + outputs.regions(following, first_panel * layout.width)
                depths = [
                    Depth(choice.images, inputs.area, outputs.area, block.images if choice.images > 1 else None),
                    Depth(
                        choice.band,
                        down.staged_stride * inputs.line,
                        outputs.line,
                        block.rows if down.points % choice.band else None,
                    ),
                    Depth(across.points, across.staged_stride * inputs.pitch, outputs.pitch),
                ]
                for panel in k.range(minimum(layout.panels - first_panel, choice.part)):
                    for tile in k.range(layout.tiles):
                        for plane in k.range(layout.planes):
                            sums = k[self.sums] + layout.offset(item, panel, tile, plane)
                            turn = (panel * layout.tiles + tile) * layout.planes + plane
                            ahead = spread(next_block, turn, choice.part * layout.tiles * layout.planes)
                            ahead += [] if resident else [Region(sums, layout.tile_size)]
                            start = a + tile * choice.rows + plane // planes_across * (down.tap_step * inputs.line)
                            start += plane % planes_across * (across.tap_step * inputs.pitch)
                            columns = b + panel * layout.width
                            result = multiply(k, start, range(choice.rows), columns, choice.vectors, depths, ahead)
                            put(k, result, sums, layout.width, index > first)
                k.poll()
