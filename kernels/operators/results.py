"""What the operators return."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fusefleet.kernels.operators.arguments import Array, Names


@dataclass(frozen=True, eq=False)
class Gradients:
    """Each has its input's shape and type. One that was not computed is None."""

    x: Array | None = None
    weight: Array | None = None
    bias: Array | None = None
    gamma: Array | None = None
    beta: Array | None = None
    residual: Array | None = None


@dataclass(eq=False)
class Result:
    """An operator's output. It keeps its own copy of all that `backward` needs."""

    y: Array
    _backward: Callable[[Array, Names], Gradients] = field(repr=False)

    def backward(self, dy: Array, wrt: Names = None) -> Gradients:
        """The gradients of all inputs, or of those named in `wrt`, given that of `y`. It may be called again."""
        return self._backward(dy, wrt)


@dataclass(eq=False)
class BatchNormResult(Result):
    """With the statistics that normalised the input: the batch's, or else the running ones."""

    mean: Array
    var: Array  # biased
    inv_std: Array  # 1 / √(var + eps)
