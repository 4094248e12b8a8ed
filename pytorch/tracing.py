"""Runs a module once, on real numbers, and adds each operator that it calls to the graph.

`torch.export` would stop at the first branch on a tensor's value, and at a batch norm with `momentum=None`. A real run
goes on past anything, so that one refusal can list all that stands in the way.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from fusefleet.configs.graph import Input
from fusefleet.pytorch.aliases import after_write
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.layout import Misplaced, Traced, Unsupported, by_position
from fusefleet.pytorch.operators import RULES
from fusefleet.pytorch.outputs import named_tensors
from fusefleet.pytorch.values import Stored, Value, is_fixed, learns

# These hand a tensor's values to Python. The last is called by `tolist` and `numpy`.
_READS_VALUES = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose", "resolve_conj"}
_READS_SHAPE = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "fill", "zero"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
# These are refused: their decompositions might convert, but into hundreds of tiny nodes.
_SEQUENTIAL = {"lstm", "gru", "rnn_tanh", "rnn_relu", "scaled_dot_product_attention"}


@dataclass(frozen=True, order=True)
class RefusedCall:
    number: int  # the call's position in the trace
    operator: str
    path: str
    reason: str


@dataclass(frozen=True)
class ConversionRefused:
    """The value of a tensor that depends on unsupported operators. It is an error only if it reaches an output."""

    problems: frozenset[RefusedCall]
    stand_in: Traced | None  # a placeholder on which later operators are tried, to find their problems too


class Tracer(TorchDispatchMode):
    def __init__(self, module: nn.Module, graph: GraphBuilder, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.problems: set[RefusedCall] = set()  # these refuse the module even if they reach no output
        self.has_own_backward = False  # some `autograd.Function` was called
        self._root, self._graph, self._calls = module, graph, 0
        self._outer: str | None = None  # the operator whose decomposition is running
        self._stored = {id(one): Stored(name, one.requires_grad, one) for name, one in state.items()}
        self._values = WeakIdKeyDictionary()  # of every tensor that the run has made; None for a constant
        graph.module, graph.names = module, {key: stored.name for key, stored in self._stored.items()}

    def run(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """Runs the module, and returns its output tensors by name."""
        self._values[images] = Traced.of(self._graph.nodes["input"])
        # Below autograd, operators such as `linear` arrive undecomposed. The grad mode still shows any `no_grad`.
        with torch._C._AutoDispatchBelowAutograd(), torch.enable_grad(), self._following_modules(), self:
            return named_tensors(self._root(images), images.ndim)

    def value_of(self, given: Any) -> Value:
        if not isinstance(given, torch.Tensor):
            return given
        return self._values.get(given) or self._stored.get(id(given)) or given

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, operator._schema
        written = args[0] if args and schema.arguments[0].is_write else kwargs.get("out")
        name = operator.overloadpacket.__name__.removesuffix("_" * (written is not None))
        values = [self.value_of(one) for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        is_constant = all(isinstance(one, torch.Tensor) for one in values) and not is_random
        if not (is_constant or name in RULES.keys() | _READS_VALUES | _READS_SHAPE | _SEQUENTIAL):
            outer, self._outer = self._outer, self._outer or name
            try:
                with self:
                    result = operator.decompose(*args, **kwargs)
            finally:
                self._outer = outer
            if result is not NotImplemented:
                return result

        self._calls += 1
        # A rule reads a constant's numbers, so it gets them as they were before the operator wrote over them.
        before = (
            (args[0].clone(), *args[1:]) if args and args[0] is written and self.value_of(written) is written else args
        )
        result = operator(*args, **kwargs)
        if is_constant or (name in _READS_SHAPE and all(map(is_fixed, values[1:]))):
            value = tree_map(lambda _: None, result)
        elif name in _READS_VALUES:
            if not all(map(is_fixed, values)):
                self.problems.add(self._problem("a branch on a tensor's value", "or another use of it in Python"))
            return result
        else:
            value = self._convert(operator, name, before, kwargs, result, values)
        if written is not None and torch.Tag.inplace_view not in operator.tags:
            self._write(written, value, name)
        else:
            for tensor, own in zip(
                *(one if isinstance(result, tuple | list) else [one] for one in (result, value)), strict=True
            ):
                if isinstance(tensor, torch.Tensor):
                    self._values[tensor] = None if isinstance(own, torch.Tensor) else own
        return result

    def _convert(self, operator: Any, name: str, args: Any, kwargs: Any, result: Any, values: list[Value]) -> Value:
        """The value of each tensor in the result."""
        problems = frozenset().union(*(one.problems for one in values if isinstance(one, ConversionRefused)))
        try:
            if name not in RULES:
                raise Unsupported
            if all(one.stand_in for one in values if isinstance(one, ConversionRefused)):
                found = self._follow_rule(operator, name, args, kwargs, result)
            else:
                found = None
        except Unsupported as error:
            if values and all(map(is_fixed, values)) and torch.Tag.nondeterministic_seeded not in operator.tags:
                return tree_map(lambda _: None, result)  # all inputs are fixed, so the result is a constant
            found = None if problems and isinstance(error, Misplaced) else error  # a stand-in's layout is a guess

        def with_problems(tensor: Any, value: Value) -> Value:
            own = {self._problem(name, str(value))} if isinstance(value, Unsupported) else set()
            return (
                ConversionRefused(
                    problems | own, value if isinstance(value, Traced) else _stand_in(tensor, self._graph.axes)
                )
                if problems | own
                else value
            )

        if isinstance(result, tuple | list):
            parts = found if isinstance(found, tuple | list) else [found] * len(result)
            return list(map(with_problems, result, parts))
        return with_problems(result, found)

    def _follow_rule(self, operator: Any, name: str, args: Any, kwargs: Any, result: Any) -> Value:
        def known(given: Any) -> Value:
            value = self.value_of(given)
            value = value.stand_in if isinstance(value, ConversionRefused) else value
            if torch.is_grad_enabled():
                return value
            if not torch._C._is_fwd_grad_enabled():  # forward-mode AD is off inside an `autograd.Function`
                self.has_own_backward = True
                return value
            if learns(value):
                raise Unsupported("it takes a parameter without its gradient")
            return self._graph.detach(value) if isinstance(value, Traced) else value

        def again(first: torch.Tensor) -> Any:
            if not all(
                isinstance(self.value_of(one), torch.Tensor) or is_fixed(self.value_of(one))
                for one in tree_leaves(args[1:])
                if isinstance(one, torch.Tensor)
            ):
                raise Unsupported("what it picks depends on the values")
            return operator(first.clone() if operator._schema.is_mutable else first, *args[1:], **kwargs)

        rule, wanted = RULES[name]
        named = {"name": name, "result": result, "again": again}
        for position, argument in enumerate(operator._schema.arguments):
            given = args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
            if (key := argument.name if position else "x") in wanted:
                named[key] = tree_map(known, given)
        return rule(self._graph, **{key: value for key, value in named.items() if key in wanted})

    def _write(self, target: torch.Tensor, value: Value, name: str) -> None:
        """An in-place operator changes every tensor that shares the target's memory."""
        memory = target.untyped_storage().data_ptr()
        stored = self._stored.get(id(target)) or self._values.get(target)
        if isinstance(stored, Stored) and stored.tensor.untyped_storage().data_ptr() == memory:
            if not stored.name.endswith("num_batches_tracked"):
                self.problems.add(self._problem(name, f"it changes `{stored.name}`"))
            return
        value = None if isinstance(value, torch.Tensor) else value
        if value is not None and target not in self._values:
            self.problems.add(self._problem(name, "it changes a tensor that the module keeps"))
        for tensor, old in list(self._values.items()):
            if tensor is not target and tensor.untyped_storage().data_ptr() == memory and (old or value):
                try:
                    self._values[tensor] = after_write(self._graph, tensor, old, target, value)
                except Unsupported as error:
                    earlier = [one.problems for one in (old, value) if isinstance(one, ConversionRefused)]
                    problems = frozenset().union(*earlier) or frozenset({self._problem(name, str(error))})
                    self._values[tensor] = ConversionRefused(problems, _stand_in(tensor, self._graph.axes))
        self._values[target] = value

    def _problem(self, operator: str, reason: str) -> RefusedCall:
        return RefusedCall(self._calls, self._outer or operator, self._graph.path, "" if self._outer else reason)

    @contextmanager
    def _following_modules(self) -> Iterator[None]:
        graph, paths = self._graph, {id(module): path for path, module in self._root.named_modules()}
        stack: list[tuple[str, nn.Module]] = []

        def enter(module: nn.Module, *_: Any) -> None:
            if id(module) in paths:
                stack.append((graph.path, graph.module))
                graph.path, graph.module = paths[id(module)], module

        def leave(module: nn.Module, *_: Any) -> None:
            if id(module) in paths:
                graph.path, graph.module = stack.pop()

        hooks = nn.modules.module
        with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
            yield


def _stand_in(tensor: Any, axes: int) -> Traced | None:
    try:
        placement = by_position(getattr(tensor, "shape", ()), axes)
    except Unsupported:
        return None
    return Traced(Input(name="", inputs=(), shape=placement.shape), placement.index)
