"""Where a block's pixels lie once they are staged, and the order in which a sum takes its terms.

A matrix unit reads rows that are evenly spaced. So a block is one flat list of points, halo and all, and a tap is one
offset from every point. The points that fall on the halo are computed too, and thrown away.
"""

from dataclasses import dataclass
from functools import cached_property

from fusefleet.kernels.codegen.values import N, ceil_div, round_up
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.microkernels.base import GROUP

MOST_ROWS = 4 * GROUP  # in a tile


@dataclass(frozen=True)
class Run:
    """Taps whose channels follow each other in memory, and can be read as one."""

    slab: int  # (slab, row, column) locate its first source pixel, relative to the first that is staged
    row: int
    column: int
    taps: tuple[int, ...]


@dataclass(frozen=True)
class Terms:
    """What one target pixel sums, from `channels` of the source."""

    gather: Gather
    channels: int

    @cached_property
    def pitch(self) -> int:
        """Elements from one pixel to the next. Few channels get little padding; many avoid cache set conflicts."""
        if self.channels <= GROUP:
            return round_up(self.channels, 2) if self.channels <= GROUP // 2 else GROUP
        pitch = round_up(self.channels, 32)
        return pitch + 32 * (pitch % 256 == 0)

    @cached_property
    def runs(self) -> list[list[Run]]:
        """The runs of each phase."""
        g, found = self.gather, []
        for deep, down, across in g.phases:
            close = self.channels <= GROUP and g.across.tap_step == 1
            together = max(1, len(across.taps)) if close else 1
            found.append(
                [
                    Run(
                        deep.first - g.deep.low + n * g.deep.tap_step,
                        down.first - g.down.low + i * g.down.tap_step,
                        across.first - g.across.low + j * g.across.tap_step,
                        tuple(g.tap(plane, row, column) for column in across.taps[j : j + together]),
                    )
                    for n, plane in enumerate(deep.taps)
                    for i, row in enumerate(down.taps)
                    for j in range(0, len(across.taps), together)
                ]
            )
        return found

    def pieces(self, runs: list[Run], size: int) -> int:
        """How many pieces of `size` elements cover each of a phase's runs."""
        return ceil_div((len(runs[0].taps) - 1) * self.pitch + self.channels, size) if runs else 0

    def steps(self, depth: int) -> list[int]:
        """The steps of each phase. They go piece by piece, then run by run, as neighbouring runs share cache lines."""
        return [len(runs) * self.pieces(runs, depth) for runs in self.runs]


@dataclass(frozen=True)
class Flat:
    """A staged block, [plane, line, column, pitch]. Row r lies in plane r mod stride, so a tap reads consecutive lines.

    A line is one row of one image. If taps span several rows, the images' lines are interleaved, so that no halo lies
    between images. In a volume, each depth that the taps reach has its own slab of such planes.
    """

    terms: Terms
    images: int
    band: int

    @property
    def slab(self) -> int:
        """The number of planes in a slab."""
        return self.terms.gather.down.staged_stride

    @property
    def planes(self) -> int:
        return self.terms.gather.deep.reach * self.slab

    @cached_property
    def columns(self) -> tuple[int, int]:
        """The range of a line's columns that are the source's. The rest are zeros."""
        across = self.terms.gather.across
        staged = across.staged(across.points)
        first = min(staged, max(0, ceil_div(-across.low, across.sample)))
        return first, max(first, min(staged, ceil_div(across.source_size - across.low, across.sample)))

    @cached_property
    def span(self) -> int:
        """Points in a line. The zeros that end one line also begin the next."""
        across, (first, last) = self.terms.gather.across, self.columns
        staged = across.staged(across.points)
        return max(across.points, ceil_div(staged - min(first, staged - last), across.staged_stride))

    @property
    def points(self) -> int:
        return self.images * self.band * self.span

    @property
    def stride(self) -> int:
        """Pixels from one point to the next."""
        return self.terms.gather.across.staged_stride

    @cached_property
    def halo(self) -> int:
        """Pixels that are read past those of the last point."""
        g = self.terms.gather
        lines = (g.down.reach - 1) // self.slab * self.images
        return lines * self.span * self.stride + g.across.reach + ceil_div(32, self.terms.pitch)

    @property
    def plane(self) -> int:
        """The number of pixels in a plane."""
        return round_up((self.points + MOST_ROWS) * self.stride + self.halo, 16)

    @property
    def elements(self) -> int:
        return self.planes * self.plane * self.terms.pitch

    def line(self, image: N, row: N) -> N:
        return image * self.band + row if self.terms.gather.down.reach == 1 else row * self.images + image

    def locate(self, point: N) -> tuple[N, N, N]:
        """The point's (image, row, column)."""
        line, column = point // self.span, point % self.span
        if self.terms.gather.down.reach == 1 and self.images > 1:
            return line // self.band, line % self.band, column
        return line % self.images, line // self.images, column

    def pixel(self, image: N, slab: N, row: N, column: int) -> N:
        """The index in the staged block of the pixel at this image, slab, staged row and column."""
        plane, line = slab * self.slab + row % self.slab, self.line(image, row // self.slab)
        return plane * self.plane + line * (self.span * self.stride) + column
