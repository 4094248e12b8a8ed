"""Checks what a caller passes. Each error gives what was expected and what came."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Array = np.ndarray
PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Names = str | Iterable[str] | None


def activation(name: str, value: object) -> Array:
    # bfloat16 is recognised by its name, since importing ml_dtypes takes a second.
    if not isinstance(value, Array) or not (value.dtype == np.float32 or value.dtype.name == "bfloat16"):
        raise TypeError(f"{name}: expected a numpy array of float32 or ml_dtypes.bfloat16, got {_kind(value)}")
    return np.asarray(value)


def array_of(name: str, value: object, dtype: Any, shape: tuple[int, ...] | None = None, why: str = "") -> Array:
    """`why` says where the type and the shape come from."""
    if not isinstance(value, Array) or value.dtype != dtype:
        raise TypeError(f"{name}: expected a numpy array of {np.dtype(dtype)}{why}, got {_kind(value)}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}{why}, got {value.shape}")
    return np.asarray(value)


def like_y(name: str, value: object, dtype: np.dtype, shape: tuple[int, ...]) -> Array:
    return array_of(name, value, dtype, shape, ", as y has")


def per_channel(name: str, value: object, channels: int) -> Array:
    return array_of(name, value, np.float32, (channels,), " (a value for each channel)")


def _kind(value: object) -> str:
    return str(value.dtype) if isinstance(value, Array) else f"a {type(value).__name__}"


def flag(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name}: expected True or False, got {value!r}")
    return bool(value)


def whole(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name}: expected a whole number, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name}: expected a number from {least} to {most}, got {value}")
    return int(value)


def real(name: str, value: object, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name}: expected a number, got {value!r}")
    if not (0 <= float(value) <= most and math.isfinite(value)):
        limits = "a finite number from 0" if most == math.inf else f"a number from 0 to {most}"
        raise ValueError(f"{name}: expected {limits}, got {value}")
    return float(value)


def per_axis(name: str, value: object, axes: int, least: int) -> tuple[int, ...]:
    return tuple(whole(name, item, least) for item in _one_each(name, value, axes))


def margins(value: object, axes: int) -> tuple[tuple[int, int], ...] | None:
    """The low and high padding of each axis, or None for "same"."""
    if isinstance(value, str):
        if value != "same":
            raise ValueError(f'padding: expected numbers or "same", got {value!r}')
        return None
    pairs = [item if _is_list(item) else (item, item) for item in _one_each("padding", value, axes)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding: expected a number or a (low, high) pair for each axis, got {value!r}")
    return tuple((whole("padding", low, 0), whole("padding", high, 0)) for low, high in pairs)


def _one_each(name: str, value: Any, axes: int) -> list[Any]:
    if not _is_list(value):
        return [value] * axes
    if len(value) != axes:
        nest = "; a (low, high) pair goes inside a list, as in [(0, 1)]" if name == "padding" else ""
        raise ValueError(f"{name}: expected a number, or one for each of {axes} spatial axes, got {value!r}{nest}")
    return list(value)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Array) and value.ndim > 0)


def wanted(wrt: Names, inputs: dict[str, bool]) -> frozenset[str]:
    """The gradients to compute. `inputs` says of each name whether the call had that input."""
    if wrt is None:
        return frozenset(name for name, given in inputs.items() if given)
    names = [wrt] if isinstance(wrt, str) or not isinstance(wrt, Iterable) else list(wrt)
    for name in names:
        if not isinstance(name, str) or name not in inputs:
            got = repr(name) if isinstance(name, str) else f"a {type(name).__name__}"
            raise ValueError(f"wrt: expected names among {', '.join(inputs)}, got {got}")
    return frozenset(names)
