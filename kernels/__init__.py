"""Convolution and batch norm on numpy arrays, through the generated kernels that training runs.

The names in `__all__` are public, and load on first use. The sub-modules are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusefleet.kernels.operators.batch_norm import batch_norm, batch_norm_backward
    from fusefleet.kernels.operators.conv import conv, conv_backward, conv_transpose, conv_transpose_backward
    from fusefleet.kernels.operators.conv_bn import conv_bn
    from fusefleet.kernels.operators.results import BatchNormResult, Gradients, Result

__all__ = [
    "BatchNormResult",
    "Gradients",
    "Result",
    "batch_norm",
    "batch_norm_backward",
    "conv",
    "conv_backward",
    "conv_bn",
    "conv_transpose",
    "conv_transpose_backward",
]

_MODULES = {"conv_bn": "conv_bn", "conv": "conv", "batch_norm": "batch_norm", "": "results"}  # by name prefix


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    submodule = next(module for start, module in _MODULES.items() if name.startswith(start))
    globals()[name] = value = getattr(importlib.import_module(f"{__name__}.operators.{submodule}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
