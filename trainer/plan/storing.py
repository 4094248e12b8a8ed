"""Store or recompute: whether a layer's expression is written to memory, or evaluated by each of its readers."""

import math
from collections.abc import Sequence

from fusefleet.configs.graph import Concat, Conv, Convolving, Node, Pointwise, Pool, Resize
from fusefleet.kernels.sources import Source
from fusefleet.trainer.plan.algebra import CHEAP, cost, size

_MEMORY_ROUND_TRIP = 40  # instructions that take as long as to write a vector to memory and read it back
_MOST_TERMS, _MOST_TENSORS = 100, 4  # in an expression that is left to grow
_WIDEST_VECTOR = 32  # channels


def is_stored(node: Node, value: Source, readers: Sequence[Node], training: bool) -> bool:
    tensors = len(value.tensors)
    if not 0 < tensors <= _MOST_TENSORS or size(value) > _MOST_TERMS:
        return True
    if len(readers) == 1 and isinstance(readers[0], Pointwise):
        return False  # it becomes a part of its reader's expression
    # If each reader takes each value once, reading two tensors costs less than storing the expression's result.
    if tensors > 1 and not (training and tensors == 2 and all(map(_reads_once, readers))):
        return True
    if cost(value) <= CHEAP:
        return False
    # At inference no norm waits for its batch, so the kernel before it can store the value at no cost.
    return (
        not training or cost(value) * (sum(_evaluations(node, reader) for reader in readers) - 1) > _MEMORY_ROUND_TRIP
    )


def is_read_in_parts(node: Concat, parts: Sequence[Node], readers: Sequence[Node]) -> bool:
    """Whether the convs that read a concat in training take each part from where it lies.

    A U-Net's skip is then not kept a second time until backward. That is worth a branch at each read only in a volume.
    """
    is_aligned = all(part.shape[0] % _WIDEST_VECTOR == 0 for part in parts)
    by_convs = all(isinstance(reader, Conv) and reader.groups == 1 for reader in readers)
    return len(node.shape) == 4 and len(parts) == 2 and is_aligned and by_convs


def gradient_tensors(node: Conv) -> int:
    """The most tensors that a conv's output gradient may read without being stored.

    In a volume, a norm's gradient (two tensors) is stored over one of them before the conv allocates its own result.
    """
    return 1 if len(node.shape) == 4 and max(node.kernel) > 1 and node.inputs != ("input",) else 2


def _reads_once(reader: Node) -> bool:
    return isinstance(reader, Pointwise) or (isinstance(reader, Conv) and max(reader.kernel) == 1)


def _evaluations(node: Node, reader: Node) -> float:
    """How often a reader evaluates each value in a training step. A conv reads it again for its weights' gradient."""
    match reader:
        case Convolving() if max(reader.kernel) == 1:
            return 2
        case Convolving() if reader.groups == node.shape[0]:
            return 2 + reader.kernel[0] * reader.dilation[0] / 8  # the forward pass stages it with a halo
        case Convolving():
            return 4.5  # Winograd's patches overlap
        case Pointwise():
            return 3  # in its own reader's two passes, and for the gradient of its other operand
        case Pool():
            return math.prod(reader.kernel) / math.prod(reader.stride)
        case Resize():
            return max(math.prod(reader.shape) / math.prod(node.shape), 1) * (
                1 if "nearest" in reader.mode else 2 ** len(node.shape[1:])
            )
    return 1
