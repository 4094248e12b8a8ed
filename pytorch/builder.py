"""The graph as it grows: it names nodes, keeps constants, and turns elementwise functions into expressions."""

import hashlib
import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Literal

import torch

from fusefleet.configs.expressions import Expression, X, constant, operand, parameter
from fusefleet.configs.graph import CONSTANT, AnyNode, Conv, Input, Node, Pointwise, Shape, single_pixel
from fusefleet.pytorch.gathering import gather
from fusefleet.pytorch.layout import ResultLayout, Traced, Unsupported, by_position, numbering, place
from fusefleet.pytorch.values import Formula, Stored, Value

OutputActivation = Literal["softmax", "log_softmax", "sigmoid"]

_PLAIN = {"kernel": 1, "stride": 1, "dilation": 1, "padding": (0, 0), "start": 0}


class GraphBuilder:
    def __init__(self, input_shape: Shape) -> None:
        self.nodes: dict[str, AnyNode] = {"input": Input(name="input", inputs=(), shape=input_shape)}
        self.axes = len(input_shape) - 1  # the number of spatial axes, which is the same in every node
        self.constants: dict[str, torch.Tensor] = {}
        self.logits_of: dict[
            str, tuple[OutputActivation, Node]
        ] = {}  # the kind and logits of each softmax or sigmoid node
        self.path = ""  # of the module that is running
        self.module: torch.nn.Module = None
        self.names: dict[int, str] = {}  # each tensor's name in the state dict, by the tensor's id
        self._shared: dict[tuple[Any, ...], Node] = {}

    def add(self, kind: type[Any], inputs: Sequence[Node], shape: Sequence[int], /, **fields: Any) -> Any:
        """Adds a node, named after its weight or module. Kernel, stride and the like get defaults for missing axes."""
        if 0 in shape:
            raise Unsupported("its result is empty")
        for key, usual in _PLAIN.items():
            if key in kind.__dataclass_fields__:
                given = fields.get(key, ())
                fields[key] = (*given, *[usual] * (self.axes - len(given)))
        names = tuple(one.name for one in inputs)
        node = kind(
            name=self._name(fields.get("function", kind.op), fields), inputs=names, shape=tuple(shape), **fields
        )
        self.nodes[node.name] = node
        return node

    def add_once(self, kind: type[Any], source: Node, shape: Sequence[int], /, **fields: Any) -> Node:
        """Like `add`, but a repeated request returns the same node. Use it for nodes that only move values."""
        if (key := (kind, source.name, tuple(shape), *fields.items())) not in self._shared:
            self._shared[key] = self.add(kind, [source], shape, **fields)
        return self._shared[key]

    def constant(self, values: torch.Tensor) -> str:
        """Stores a constant that is not in the state dict, and returns its name, which is a hash of its values."""
        values = values.float().contiguous().clone()
        if not values.isfinite().all():
            raise Unsupported("it uses a NaN or an infinity")
        name = CONSTANT + hashlib.sha256(f"{values.shape}".encode() + values.numpy().tobytes()).hexdigest()[:16]
        self.constants[name] = values
        return name

    def row(self, value: Value) -> str | None:
        """The name of a layer's weight or bias in the graph's table of tensors."""
        if value is None:
            return None
        if isinstance(value, Stored) and value.is_in_order:
            return value.name
        if isinstance(value, Stored) and not value.learns:
            return self.constant(value.tensor.flatten()[value.index])
        if isinstance(value, torch.Tensor):
            return self.constant(value)
        raise Unsupported("its weights are computed, and not simply a parameter")

    def mix(self, x: Node, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Node:
        """The channels of `x` times a constant matrix."""
        shape = (len(weight), *x.shape[1:])
        return self.add(Conv, [x], shape, weight=self.constant(weight), bias=self.row(bias))

    def node(self, x: Value, placement: ResultLayout | None = None) -> Node:
        """A node that holds `x` in the layout `placement`, which is by default [batch, channels, *size]."""
        if not isinstance(x, Traced):
            raise Unsupported("its input does not come from the images")
        if placement is None and x.is_plain:
            return x.node
        placement = placement or by_position(x.shape, self.axes)
        return gather(self, x.node, placement.arrange(x.index), placement.shape)

    def materialise(self, x: Traced) -> Traced:
        """The same tensor, backed by a node that holds exactly its elements and no others."""
        if x.is_plain:
            return x
        placement = place(x.shape, [x])
        return Traced(self.node(x, placement), placement.index)

    def apply(self, name: str, function: Callable[..., Expression], *operands: Value) -> Value:
        """Applies an elementwise function, whose operands broadcast. `name` is what reports will call it."""
        shape = tuple(torch.broadcast_shapes(*(getattr(one, "shape", ()) for one in operands)))
        if not (traced := [one for one in operands if isinstance(one, Traced)]):
            if not all(isinstance(one, Stored | Formula | torch.Tensor | int | float) for one in operands):
                raise Unsupported("it is random in another way than dropout is")
            return Formula(
                function, tuple(one.clone() if isinstance(one, torch.Tensor) else one for one in operands), shape
            )
        try:
            return self._pointwise(name, function, operands, place(shape, traced))
        except Unsupported:
            if len(shape) > 2 + self.axes:
                raise
            return self._pointwise(name, function, operands, by_position(shape, self.axes))

    def detach(self, x: Traced) -> Traced:
        node = self.add(Pointwise, [x.node], x.node.shape, function="detach", expression=X, stop_gradient=True)
        return Traced(node, x.index)

    def _pointwise(
        self, name: str, function: Callable[..., Expression], operands: Sequence[Value], placement: ResultLayout
    ) -> Traced:
        inputs: list[Node] = []
        expression = function(*(self._term(one, placement, inputs) for one in operands))
        # If all operands were broadcast, no input has the result's shape, so the first is expanded to it.
        channels, *size = placement.shape
        if all(one.shape[0] != channels for one in inputs) or all(list(one.shape[1:]) != size for one in inputs):
            inputs[0] = gather(self, inputs[0], numbering(inputs[0].shape), placement.shape)
        if any(term.op == "constant" and not math.isfinite(term.value) for term in expression.terms()):
            raise Unsupported("it uses a NaN or an infinity")
        node = self.add(Pointwise, inputs, placement.shape, function=name, expression=expression)
        return Traced(node, placement.index)

    def _term(self, value: Value, placement: ResultLayout, inputs: list[Node]) -> Expression:
        """The expression for one operand. Any node that it reads is added to `inputs`."""
        channels, pixel = placement.shape[0], single_pixel(placement.shape)
        match value:
            case Traced():
                node = value.node
                if not (value.is_plain and placement.is_plain and node.shape == placement.shape):
                    index = placement.arrange(value.index)
                    size = pixel if index.shape[2:] == pixel else placement.shape[1:]
                    node = gather(self, node, index, (index.shape[1], *size))
                inputs += [] if node in inputs else [node]
                return operand(inputs.index(node))
            case Stored():
                index = placement.arrange(value.index)
                is_by_channel = index.shape in ((1, 1, *pixel), (1, channels, *pixel))
                if is_by_channel and torch.equal(index.flatten(), torch.arange(value.tensor.numel())):
                    return parameter(value.name)
                if value.learns:
                    raise Unsupported(f"`{value.name}` is not one number, or one for each channel")
                return self._term(value.tensor.flatten()[value.index], placement, inputs)
            case Formula():
                return value.function(*(self._term(one, placement, inputs) for one in value.operands))
            case torch.Tensor():
                values = placement.arrange(value)
                if values.numel() == 1:
                    return constant(values.item())
                if values.shape == (1, channels, *pixel):
                    return parameter(self.constant(values.flatten()))
                raise Unsupported("a constant in it differs between pixels or samples")
            case int() | float():
                return constant(value)
        raise Unsupported("it is random in another way than dropout is")

    def _name(self, function: str, fields: dict[str, Any]) -> str:
        weight = fields.get("weight") or ""
        is_layer = self.path and not any(self.module.children())
        if weight.endswith(".weight"):
            name = weight.removesuffix(".weight")
        elif is_layer and self.path not in self.nodes and getattr(self.module, "weight", None) is None:
            name = self.path
        else:
            name = f"{self.path}.{function}".removeprefix(".")
        candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
        return next(one for one in candidates if one not in self.nodes)
