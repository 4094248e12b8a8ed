"""Your own PyTorch module: `convert` it into a file to train from, and `load` the trained tensors back into it."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("this needs PyTorch; install it with: pip install 'fusefleet[torch]'", name="torch")

from fusefleet.configs.errors import InputError
from fusefleet.pytorch.conversion import convert
from fusefleet.pytorch.state import load

__all__ = ["InputError", "convert", "load"]
