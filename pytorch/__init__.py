"""Your own PyTorch module: `convert` it into a file to train from, and `load` the trained tensors back into it."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("torch") is None:
    raise ModuleNotFoundError("this needs PyTorch; install it with: pip install 'fusefleet[torch]'", name="torch")

from fusefleet.configs.errors import InputError

if TYPE_CHECKING:
    from fusefleet.pytorch.conversion import convert
    from fusefleet.pytorch.state import load

__all__ = ["InputError", "convert", "load"]
_MODULES = {"convert": "conversion", "load": "state"}


def __getattr__(name: str) -> Any:
    """The converter loads on first use, so that its libraries do not count in a timed PyTorch process's memory."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
