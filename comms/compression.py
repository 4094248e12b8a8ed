"""Gradients as bf16 or int8 on the wire. The rounding error is kept, and added to the next step's gradient.

A wire is uint8 [shares, bytes], each row holding an equal share of the values. Only exact or strictly rounded
operations are used, so all CPUs decode the same bits. A NaN or an Inf stays non-finite.
"""

import contextlib

import numba
import numpy as np

BLOCK = 256  # values that share an int8 scale
_TINY = np.float32(2.0**-100)  # smaller values count as 0, so that flushing denormals changes no result


def wire_bytes(kind: str, values: int) -> int:
    """The encoded size of `values` values, which must be whole blocks. int8's float32 scales follow all the values."""
    return 2 * values if kind == "bf16" else values + 4 * values // BLOCK


def encode(kind: str, values: np.ndarray, wire: np.ndarray, each: int) -> None:
    """Encodes `values` into `wire`, `each` to a row, and overwrites `values` with the rounding error."""
    for number, row in enumerate(wire):
        part = values[number * each :][:each]
        if kind == "bf16":
            _to_bf16(part, row.view(np.uint16))
        else:
            _to_int8(part, row[:each].view(np.int8), row[each:].view(np.float32))


def add_decoded(kind: str, row: np.ndarray, each: int, values: np.ndarray) -> None:
    if kind == "bf16":
        _add_bf16(row.view(np.uint16), values)
    else:
        _add_int8(row[:each].view(np.int8), row[each:].view(np.float32), values)


@numba.njit(inline="always")
def _significant(value: np.float32) -> np.float32:
    return np.float32(0) if abs(value) < _TINY else value


@numba.njit
def _to_bf16(values: np.ndarray, wire: np.ndarray) -> None:
    for i in range(len(values)):
        value = _significant(values[i])
        bits = np.float32(value).view(np.uint32)
        rounded = np.uint32((bits + ((bits >> 16) & 1) + 0x7FFF) & 0xFFFF0000 if value == value else 0x7FC00000)
        wire[i] = rounded >> 16
        values[i] = _significant(value - np.uint32(rounded).view(np.float32))


@numba.njit
def _add_bf16(wire: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] += np.uint32(np.uint32(wire[i]) << 16).view(np.float32)


@numba.njit(error_model="numpy")
def _to_int8(values: np.ndarray, wire: np.ndarray, scales: np.ndarray) -> None:
    for block in range((len(values) + BLOCK - 1) // BLOCK):
        part, out = values[block * BLOCK :][:BLOCK], wire[block * BLOCK :]
        largest = np.uint32(0)  # compared as bits, so that a NaN is the largest
        for i in range(len(part)):
            largest = max(largest, np.uint32(np.float32(part[i]).view(np.uint32) & 0x7FFFFFFF))
        scale = scales[block] = _significant(np.uint32(largest).view(np.float32) / np.float32(127))
        inverse = np.float32(1) / scale if scale else np.float32(0)
        for i in range(len(part)):
            value = _significant(part[i])
            level = np.rint(value * inverse)
            out[i] = np.int8(level if level == level else np.float32(1))
            part[i] = _significant(value - level * scale)


@numba.njit
def _add_int8(wire: np.ndarray, scales: np.ndarray, values: np.ndarray) -> None:
    for block in range((len(values) + BLOCK - 1) // BLOCK):
        part, levels, scale = values[block * BLOCK :][:BLOCK], wire[block * BLOCK :], scales[block]
        for i in range(len(part)):
            part[i] += np.float32(levels[i]) * scale


with contextlib.suppress(RuntimeError):  # no folder can be written: compile in each process
    for _function in (_to_bf16, _add_bf16, _to_int8, _add_int8):
        _function.enable_caching()
