"""How each PyTorch operator becomes nodes. An operator with no rule is converted through its decomposition."""

from fusefleet.pytorch.operators import elementwise, layers, moving, norms, reducing, windows  # noqa: F401
from fusefleet.pytorch.operators.table import RULES

__all__ = ["RULES"]
