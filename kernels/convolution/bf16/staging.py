"""Evaluates a block of a source into a thread's cache as bf16."""

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Index, Pointer, Value, ceil_div, even_share, minimum, round_up
from fusefleet.kernels.convolution.bf16.layout import Flat
from fusefleet.kernels.convolution.geometry import Block
from fusefleet.kernels.convolution.staging import block_regions
from fusefleet.kernels.prefetch import Pace, Region
from fusefleet.kernels.sources import Evaluator, Place, Source, values_at, vector_cycles

_TOGETHER = 4  # vectors of channels whose factors stay in registers
_RUN = 4  # pixels between two turns of prefetching


def copy_cycles(k: Emitter, source: Source, count: int, channels: int) -> int:
    """Roughly what `copy_pixels` takes."""
    return round_up(count, _RUN) * ceil_div(channels, k.target.isa.lanes) * vector_cycles([source])


def copy_pixels(
    k: Emitter,
    source: Source,
    sample: Value,
    pixels: tuple[Value, Index, int],
    channels: tuple[Index, int],
    to: Pointer,
    pitch: int,
    pace: Pace,
    overruns: bool = False,
) -> None:
    """`pixels` are the first, their count and their step; `channels` are the first and their count.

    The channels may reach past the source's last. With `overruns`, they may even begin past it.
    """
    (first, count, step), (channel, width), total = pixels, channels, source.shape[2]
    with k.widened(width):
        vectors = even_share(ceil_div(width, k.lanes), max(1, _TOGETHER * k.target.isa.lanes // k.lanes))
        room = min(pitch, ceil_div(width, k.lanes) * k.lanes)
        whole = not overruns and total % width == 0 and width % (vectors * k.lanes) == 0
        for offset in k.range(0, width, vectors * k.lanes):
            lanes = k.channels(channel + offset, vectors, total, None if whole else total + 1, sample)
            evaluators = [Evaluator(k, one, [source], k.check) for one in lanes]
            masks = [one.mask for one in k.channels(offset, vectors, room)]
            for start in k.range(0, count, _RUN):
                pace.spend(copy_cycles(k, source, _RUN, vectors * k.lanes))
                for column in k.range(start, minimum(start + _RUN, count)):
                    values = values_at(k, source, [Place(one, first + column * step) for one in evaluators])
                    for v, (value, mask) in enumerate(zip(values, masks, strict=True)):
                        k.store(to + column * pitch + offset + v * k.lanes, value, mask)


class PairedStage:
    """A gather's source, staged in the layout `flat`. Padding must stay finite too, since 0 × NaN is NaN."""

    def __init__(self, k: Emitter, source: Source, flat: Flat) -> None:
        self.k, self.source, self.flat, self._gather = k, source, flat, flat.terms.gather
        self.memory = k.scratch(flat.elements, "bf16")
        k.clear(self.memory, flat.elements)

    @property
    def cycles(self) -> int:
        flat, (first, last) = self.flat, self.flat.columns
        return (
            flat.images
            * self._gather.deep.reach
            * self._gather.down.staged(flat.band)
            * copy_cycles(self.k, self.source, last - first, flat.terms.channels)
        )

    def fill(self, block: Block, channel: Index, pace: Pace) -> None:
        k, flat, deep = self.k, self.flat, self._gather.deep
        for image in k.range(flat.images):
            for slab in k.range(deep.reach):
                self._fill_plane(block, image, slab, channel, pace)

    def _fill_plane(self, block: Block, image: Value, slab: Value, channel: Index, pace: Pace) -> None:
        k, flat, (deep, down, across) = self.k, self.flat, self._gather.axes
        height, width, (first, last), pitch = down.source_size, across.source_size, flat.columns, flat.terms.pitch
        sample, plane, exists = block.source(deep, image * deep.staged_stride + slab)
        for staged in k.range(down.staged(flat.band)):
            row = block.row * down.stride + staged * down.sample + down.low
            line = self.memory + flat.pixel(image, slab, staged, first) * pitch
            inside = (row >= 0) & (row < height) & (image < block.images) & exists
            with k.when(inside):
                start = (plane * height + row) * width + (across.low + first * across.sample)
                pixels = start, last - first, across.sample
                copy_pixels(k, self.source, sample, pixels, (channel, flat.terms.channels), line, pitch, pace)
            with k.when(~inside):
                self._clear(line, (last - first) * pitch)

    def _clear(self, at: Pointer, count: int) -> None:
        k = self.k
        k.along(k.constant(0), k.constant(count), lambda offset, mask: k.store(at + offset, k.vector(), mask))

    def regions(self, block: Block, channel: Index) -> list[Region]:
        """What `fill` will read."""
        g, size = self._gather, (self.flat.images, self.flat.band, self.flat.terms.channels)
        return block_regions(self.k, self.source, g.axes, size, block, channel)
