"""Along one axis, which inputs each output of a resampling layer sums, and with what weights. They are PyTorch's."""

import numpy as np

from fusefleet.configs.graph import Frame, Pool, Resize

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # outputs, inputs, weights

_CUBIC = -0.75  # the slope of the bicubic kernel at a distance of 1


def entries(node: Frame | Pool | Resize, axis: int, inputs: int) -> Entries:
    outputs = np.arange(node.shape[1 + axis])
    if isinstance(node, Frame):
        return _framed(outputs * node.stride[axis] + node.start[axis], node.outside, inputs)
    if isinstance(node, Pool):
        (low, high), kernel = node.padding[axis], node.kernel[axis]
        starts = outputs * node.stride[axis] - low
        first, last = np.maximum(starts, 0), np.minimum(starts + kernel, inputs)
        counted = np.minimum(starts + kernel, inputs + high) - starts if node.count_padding else last - first
        return _averaged(first, last, counted)
    if node.mode == "area":
        first, last = outputs * inputs // len(outputs), -(-(outputs + 1) * inputs // len(outputs))
        return _averaged(first, last, last - first)
    return _interpolated(node, outputs, inputs, 1 / node.scale[axis] if node.scale else inputs / len(outputs))


def _framed(places: np.ndarray, outside: str, inputs: int) -> Entries:
    if outside == "reflect":
        places = inputs - 1 - abs(places % max(2 * inputs - 2, 1) - (inputs - 1))
    elif outside != "zeros":
        places = places % inputs if outside == "circular" else places.clip(0, inputs - 1)
    (inside,) = np.nonzero((places >= 0) & (places < inputs))
    return inside, places[inside], np.ones(len(inside))


def _averaged(first: np.ndarray, last: np.ndarray, divisors: np.ndarray) -> Entries:
    outputs = np.repeat(np.arange(len(first)), last - first)
    return outputs, first[outputs] + np.arange(len(outputs)) - np.searchsorted(outputs, outputs), 1 / divisors[outputs]


def _interpolated(node: Resize, outputs: np.ndarray, inputs: int, step: float) -> Entries:
    count = len(outputs)
    if node.mode in ("nearest", "nearest-exact"):
        if count % inputs == 0 and step == inputs / count:
            return outputs, outputs // (count // inputs), np.ones(count)
        # In float32, whose rounding decides between two inputs that are equally near.
        places = (outputs + (0.5 if node.mode == "nearest-exact" else 0)).astype(np.float32) * np.float32(step)
        return outputs, np.minimum(places.astype(int), inputs - 1), np.ones(count)
    centres = outputs * (inputs - 1) / max(count - 1, 1) if node.align_corners else (outputs + 0.5) * step - 0.5
    reach = 1 if node.mode == "bilinear" else 2
    places = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
    d = abs(places - centres[:, None])
    near, far = ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * _CUBIC
    weights = 1 - d if node.mode == "bilinear" else np.where(d <= 1, near, far)
    return np.repeat(outputs, 2 * reach), places.clip(0, inputs - 1).ravel(), weights.ravel()
