"""The memory that a kernel works on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.codegen.values import ITEM_BYTES


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that kernels read or write. With no `array`, it lives in the arena from its first use to its last."""

    size: int  # in elements
    dtype: str = "f32"
    array: np.ndarray | None = None

    @classmethod
    def over(cls, array: np.ndarray) -> Buffer:
        if not array.flags.c_contiguous:
            raise ValueError("a buffer needs a contiguous array")
        return cls(array.size, _DTYPES[array.dtype.name], array)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


_DTYPES = {"float32": "f32", "float64": "f64", "bfloat16": "bf16", "uint8": "u8", "int32": "i32", "int64": "i64"}
