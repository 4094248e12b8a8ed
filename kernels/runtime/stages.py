"""Finds the calls that need no barrier between them. Such a run of calls is a stage."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.kernel import ByChannel, Kernel

_NEW_BYTES = 1 << 20  # for each thread. A stage's buffers are all live together, so this bounds what the arena grows by


@dataclass(frozen=True)
class _Footprint:
    """The memory that a call may write, or read while another writes it."""

    buffers: frozenset[Buffer]  # in the arena
    ranges: frozenset[tuple[int, int]]  # the addresses of arrays
    channels: int | None  # for a `ByChannel` kernel, whose threads each keep to their own channels

    def is_apart_from(self, other: "_Footprint") -> bool:
        alike = self.channels is not None and self.channels == other.channels
        pairs = ((a, b) for a in self.ranges for b in other.ranges if not (alike and a == b))
        return (alike or not self.buffers & other.buffers) and all(a[1] <= b[0] or b[1] <= a[0] for a, b in pairs)


def stages(
    kernels: Sequence[Kernel], uses: Sequence[Sequence[Buffer]], in_place: Mapping[Buffer, Buffer], threads: int
) -> Iterator[range]:
    """`uses` and `in_place` are as for `place`, which must then take each stage as one call."""
    seen: set[Buffer] = set()
    members: list[_Footprint] = []
    added = 0
    for index, (kernel, buffers) in enumerate(zip(kernels, uses, strict=True)):
        footprint = _footprint(
            kernel, [*buffers, *(in_place[new] for new in buffers if new in in_place and new not in seen)]
        )
        added += sum(buffer.nbytes for buffer in footprint.buffers - seen)
        seen |= footprint.buffers
        if members and (added > threads * _NEW_BYTES or not all(map(footprint.is_apart_from, members))):
            yield range(index - len(members), index)
            members = []
        if not members:
            added = 0
        members.append(footprint)
    if members:
        yield range(len(kernels) - len(members), len(kernels))


def _footprint(kernel: Kernel, buffers: Sequence[Buffer]) -> _Footprint:
    arrays = [buffer.array for buffer in buffers if buffer.array is not None and buffer.array.flags.writeable]
    return _Footprint(
        frozenset(buffer for buffer in buffers if buffer.array is None),
        frozenset((array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays),
        kernel.channels if isinstance(kernel, ByChannel) else None,
    )
