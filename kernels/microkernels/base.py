"""What a bf16 microkernel does: C = A × B for one tile, with float32 sums.

The operands are made of words, each a pair of bf16 that are neighbours in the sum. A row of A is a run of words, and a
row of B has one word for each column. Rows and columns come in groups of 16.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Index, Pointer, Value

GROUP = 16


@dataclass(frozen=True)
class Product:
    """One tile, summed over `steps` steps of the microkernel's depth. Strides count elements of their pointers."""

    rows: int  # in groups of 16
    steps: Index
    a: Pointer
    a_pitch: int  # from one row to the next
    a_group: int  # from one group of rows to the next
    a_offset: Callable[[Value], Index]  # of a step
    b: Sequence[Pointer]  # for each group of columns
    b_pitch: int
    b_step: int
    c: Pointer
    c_pitch: int
    add: Value | bool = False  # to what C holds
    streamed: str = ""  # "a", "b" or both: operands that are too large for L1, and should evict nothing from it


class Microkernel:
    """One kind of bf16 unit. On a CPU without it, it lowers to plain IR, so any CPU can test the code around it."""

    depth: int  # bf16 values that a step takes from each row of A
    cycles: float  # for each group of rows by group of columns, and each value of the depth
    overlaps = False  # it has registers of its own, so vector work can go on between its steps

    @property
    def outruns_winograd(self) -> bool:
        """Whether it always beats float32 Winograd, whose products alone take 2 `cycles` on the widest vector units."""
        return self.cycles < 2

    @contextmanager
    def session(self, k: Emitter) -> Iterator[None]:
        """Surrounds all of a kernel's products."""
        yield

    def multiply(self, k: Emitter, product: Product, meanwhile: Callable[[Value], None]) -> None:
        """Spreads `meanwhile(turn)` through the work, once for each turn in `range(product.steps + 1)`."""
        raise NotImplementedError
