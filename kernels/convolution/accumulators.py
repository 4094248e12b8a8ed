"""The buffers in which weight gradients accumulate, and the kernel that adds them up in a fixed order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Index, Pointer, Value, ceil_div, minimum
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.shape import Choice, ConvShape
from fusefleet.kernels.convolution.transforms import from_points


@dataclass(frozen=True)
class Accumulators:
    """[split, chunk, part, panel, tile, plane, tile rows, tile width]. A work item owns one (split, chunk, part).

    A plane is a term of one of Winograd's products, or a tap; or a whole row of taps, where channels are few.
    """

    shape: ConvShape
    choice: Choice
    lanes: int
    backward: bool = False  # the products are those of the input gradient's conv

    @property
    def scheme(self) -> Scheme:
        return Scheme.of(self.shape, self.choice, self.backward)

    @property
    def taps_in_plane(self) -> int:
        close = not self.choice.winograd and self.shape.channels < self.lanes and self.shape.dilation[1] == 1
        return self.shape.kernel[1] if close else 1

    @property
    def planes(self) -> int:
        if self.choice.winograd:
            return len(self.scheme.products) * self.scheme.terms
        return self.shape.taps // self.taps_in_plane

    @property
    def tiles(self) -> int:
        return ceil_div(self.choice.chunk * self.taps_in_plane, self.choice.rows)

    @property
    def width(self) -> int:
        return self.choice.vectors * self.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.shape.filters, self.width)

    @property
    def parts(self) -> int:
        return ceil_div(self.panels, self.choice.part)

    @property
    def chunks(self) -> int:
        return ceil_div(self.shape.channels, self.choice.chunk)

    @property
    def items(self) -> int:
        return self.choice.splits * self.chunks * self.parts

    @property
    def tile_size(self) -> int:
        return self.choice.rows * self.width

    @property
    def item_size(self) -> int:
        return self.choice.part * self.tiles * self.planes * self.tile_size

    def buffer(self) -> Buffer:
        return Buffer(self.items * self.item_size)

    def offset(self, item: Index, panel: Index, tile: Index, plane: Index) -> Index:
        return item * self.item_size + ((panel * self.tiles + tile) * self.planes + plane) * self.tile_size

    def decode(self, item: Value, blocks: Value) -> tuple[Value, Value, Value, Value]:
        """An item's first channel, its first panel, and the range of its blocks."""
        split, splits = item // (self.chunks * self.parts), self.choice.splits
        channel, panel = item // self.parts % self.chunks * self.choice.chunk, item % self.parts * self.choice.part
        return channel, panel, blocks * split // splits, blocks * (split + 1) // splits


@dataclass(frozen=True)
class Collect:
    """Adds the splits, undoes Winograd's transform, and writes the gradient in the weights' layout."""

    layout: Accumulators
    sums: Buffer
    gradient: Buffer

    def emit(self, k: Emitter) -> None:
        layout, shape, choice = self.layout, self.layout.shape, self.layout.choice
        # Split each panel, or small layers would have too few work items for many threads.
        pieces = choice.vectors if choice.splits > 4 else 1
        for item in k.share(layout.panels * shape.channels * pieces):
            panel, channel, each = (
                item // (shape.channels * pieces),
                item // pieces % shape.channels,
                layout.width // pieces,
            )
            left = item % pieces * each
            owner = channel // choice.chunk * layout.parts + panel // choice.part
            for column in k.range(left, minimum(shape.filters - panel * layout.width, left + each), k.lanes):
                lanes = k.channels(panel * layout.width + column, 1, shape.filters)[0]
                taps = self._winograd if choice.winograd else self._direct
                for tap, value in taps(
                    k, k[self.sums] + layout.offset(owner, panel % choice.part, 0, 0) + column, channel
                ):
                    k.check(value)
                    target = (tap * shape.channels + channel) * shape.filters + lanes.channel
                    k.store(k[self.gradient] + target, value, lanes.mask)

    def _row(self, panel: Pointer, row: Value, plane: Index) -> Pointer:
        layout = self.layout
        return panel + layout.offset(0, 0, row // layout.choice.rows, plane) + row % layout.choice.rows * layout.width

    def _direct(self, k: Emitter, panel: Pointer, channel: Value) -> Iterator[tuple[Value, Value]]:
        layout, chunk = self.layout, self.layout.choice.chunk
        for tap in k.range(layout.shape.taps):
            at = self._row(panel, tap % layout.taps_in_plane * chunk + channel % chunk, tap // layout.taps_in_plane)
            yield tap, self._totals(k, [at])[0]

    def _totals(self, k: Emitter, places: list[Pointer]) -> list[Value]:
        layout = self.layout
        totals = [k.variable(k.vector()) for _ in places]
        for split in k.range(layout.choice.splits):
            for total, place in zip(totals, places, strict=True):
                at = place + split * (layout.chunks * layout.parts * layout.item_size)
                k.prefetch(at + layout.planes * layout.tile_size)
                total.value += k.load(at)
        return [total.value for total in totals]

    def _winograd(self, k: Emitter, panel: Pointer, channel: Value) -> Iterator[tuple[Value, Value]]:
        scheme, at = self.layout.scheme, self._row(panel, channel % self.layout.choice.chunk, 0)
        if not scheme.depth_m:
            for term in k.range(scheme.terms):
                yield from self._in_plane(k, term, partial(self._terms, k, at + term * self.layout.tile_size))
            return
        taps, along_depth = k.scratch(len(scheme.products) * 3 * k.lanes), from_points(k, scheme.depth_matrices.weights)
        for product in k.range(len(scheme.products)):
            terms = [at + (product * scheme.terms + term) * self.layout.tile_size for term in range(scheme.terms)]
            for tap, value in enumerate(along_depth(self._totals(k, terms))):
                k.store(taps + (product * 3 + tap) * k.lanes, value)
        for number in k.range(3):
            yield from self._in_plane(k, number, partial(_every_third, k, taps + number * k.lanes))

    def _terms(self, k: Emitter, first: Pointer, products: Sequence[int]) -> list[Value]:
        step = self.layout.scheme.terms * self.layout.tile_size
        return self._totals(k, [first + product * step for product in products])

    def _in_plane(
        self, k: Emitter, number: Value, sums: Callable[[Sequence[int]], list[Value]]
    ) -> Iterator[tuple[Value, Value]]:
        """Yields (tap, gradient) for the scheme's depth tap `number`. `sums(products)` gives those products' totals."""
        scheme = self.layout.scheme
        first = k.scalar(k.table(scheme.depth_taps) + number) * scheme.shape.plane_taps
        for piece in scheme.split:
            down, across = from_points(k, piece.down.weights), from_points(k, piece.across.weights)
            columns = [down(sums(products)) for products in zip(*piece.planes, strict=True)]
            for row, taps in zip(zip(*columns, strict=True), piece.taps, strict=True):
                yield from zip((first + tap for tap in taps), across(row), strict=True)


def _every_third(k: Emitter, first: Pointer, products: Sequence[int]) -> list[Value]:
    return [k.load(first + product * 3 * k.lanes) for product in products]
