"""How each of PyTorch's operators becomes nodes. One that has no rule is converted through its own decomposition."""

from fusefleet.pytorch.operators import elementwise, layers, moving, norms, reducing, windows  # noqa: F401
from fusefleet.pytorch.operators.table import RULES

__all__ = ["RULES"]
