"""A graph as JSON, and the check of one that comes from a file.

The planner trusts its graph, and generates code with no bounds checks. So all that a node's class promises is checked
here, from shapes alone.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache

from pydantic import TypeAdapter, ValidationError

from fusefleet.configs import graph as ours
from fusefleet.configs.errors import InputError
from fusefleet.configs.expressions import ARITY, MAX_TERMS, Expression
from fusefleet.configs.graph import Graph, Shape

MAX_ELEMENTS = 2**31 - 1  # in one sample's activation, and in all of a model's tensors together
MAX_NODES = 10_000
_MAX_ACTIVATION = 1 << 29  # values of one sample, in one node of a stored graph
_MAX_ROWS, _MAX_OUTPUTS, _MAX_INPUTS = 50_000, 32, 256
_MAX_SIDE = 1 << 16  # of a map; and so of a window, a stride or a padding
_MAX_AXES, _MAX_NAME = 8, 400
_MAX_JSON_BYTES, _MAX_JSON_ITEMS = 8 << 20, 400_000  # pydantic keeps an error for each item that is wrong
_LARGEST = 3.4e38  # the largest float32, rounded down


@cache
def _adapter() -> TypeAdapter[Graph]:
    return TypeAdapter(Graph)


def dump_graph(graph: Graph) -> str:
    return _adapter().dump_json(graph, warnings=False).decode()


def can_be_stored(graph: Graph) -> bool:
    """Whether the graph passes the checks on stored graphs. One built from `layers` may exceed their limits."""
    try:
        parse_graph(dump_graph(graph).encode())
    except InputError:
        return False
    return True


def parse_graph(text: bytes) -> Graph:
    """The graph that `dump_graph` wrote. Any text that is not a sound graph is an InputError."""
    if len(text) > _MAX_JSON_BYTES or text.count(b",") > _MAX_JSON_ITEMS:
        raise InputError(f"its graph is over the limit of {_MAX_JSON_BYTES >> 20} MiB or {_MAX_JSON_ITEMS:,} items")
    try:
        graph = _adapter().validate_json(text, strict=True, extra="forbid")
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        raise InputError(
            f"its graph cannot be read: {'.'.join(map(str, first['loc']))}: {first['msg']}"[:400]
        ) from None
    check_graph(graph)
    return graph


def check_graph(graph: Graph) -> None:
    nodes = graph.nodes
    _need(2 <= len(nodes) <= MAX_NODES, f"it has {len(nodes):,} nodes, and may have from 2 to {MAX_NODES:,}")
    _need(nodes[0] == ours.Input(name="input", inputs=(), shape=nodes[0].shape), "its first node is not the input")
    _need(len(nodes[0].shape) in (3, 4), "its input is neither an image nor a volume")
    _check_table(graph)
    _check_names([node.name for node in nodes], "node")
    shapes: dict[str, Shape] = {}
    for node in nodes:
        try:
            _check_axes(node, len(nodes[0].shape) - 1)
            _need(min(node.shape) > 0 and max(node.shape[1:]) <= _MAX_SIDE, f"its shape is {node.shape}")
            _need(
                math.prod(node.shape) <= _MAX_ACTIVATION, f"its output is over the limit of {_MAX_ACTIVATION:,} values"
            )
            if shapes:
                _need(all(name in shapes for name in node.inputs), "it reads a node that does not come before it")
                _check_node(node, [shapes[name] for name in node.inputs], graph)
        except InputError as error:
            raise InputError(f"node `{node.name}` ({node.op}): {error}") from None
        shapes[node.name] = node.shape
    _need(1 <= len(graph.outputs) <= _MAX_OUTPUTS, f"it must have from 1 to {_MAX_OUTPUTS} outputs")
    _check_names([output.name for output in graph.outputs], "output")
    for output in graph.outputs:
        _need(output.node in shapes and output.node != "input", f"output `{output.name}` is not the result of a layer")
        _need(0 <= output.loss_weight <= _LARGEST, f"output `{output.name}` has no sound weight in the loss")
    _need(ours.pruned(graph).nodes == nodes, "some of its nodes lead to no output")
    _check_statistics(graph)


def _need(holds: object, otherwise: str) -> None:
    if not holds:
        raise InputError(otherwise)


def _check_names(names: Sequence[str], kind: str) -> None:
    for name, count in Counter(names).items():
        is_plain = 0 < len(name) <= _MAX_NAME and name.isprintable() and "/" not in name and name != "."
        _need(is_plain, f"a {kind}'s name must be short, printable and without a slash, unlike {name[:50]!r}")
        _need(count == 1, f"more than one {kind} is called `{name}`")


def _check_axes(node: ours.Node, axes: int) -> None:
    settings = (getattr(node, key, None) for key in ("kernel", "stride", "padding", "dilation", "start", "scale"))
    counts = {len(node.shape) - 1, *(len(setting) for setting in settings if setting is not None)}
    _need(counts == {axes}, f"its shape and its settings must have the input's {axes} spatial axes")


def _check_table(graph: Graph) -> None:
    names = [name for row in graph.parameters for name in (row.name, *row.aliases)]
    _need(len(names) <= _MAX_ROWS, f"it has more than {_MAX_ROWS:,} tensors")
    _check_names(names, "tensor")
    for row in graph.parameters:
        _need(len(row.shape) <= _MAX_AXES and all(size > 0 for size in row.shape), f"`{row.name}` has no sound shape")
        _need(
            all(0 <= one <= _LARGEST for one in (row.lr_mult, row.decay_mult)), f"`{row.name}` has a wrong multiplier"
        )
        _need(row.frozen or row.dtype == "float32", f"`{row.name}` holds whole numbers, so it cannot learn")
    total = sum(math.prod(row.shape) for row in graph.parameters)
    _need(total <= MAX_ELEMENTS, f"its tensors are over the limit of {MAX_ELEMENTS:,} values")


def _check_statistics(graph: Graph) -> None:
    """Running statistics are kept apart from the weights, so no row may serve as both, or as two kinds of them."""
    uses = {name: "weight" for node in graph.nodes for name in node.parameters}
    sets: dict[str, ours.RunningTensors] = {}
    for node in graph.nodes:
        if isinstance(node, ours.Norm) and (running := node.running):
            for use, name in ("mean", running.mean), ("variance", running.variance), ("count", running.count):
                if name is not None:
                    is_alike = uses.setdefault(name, use) == use and sets.setdefault(name, running) == running
                    _need(
                        is_alike and graph.table[name].frozen, f"`{name}` is a running statistic, and has another use"
                    )


def _check_node(node: ours.AnyNode, inputs: list[Shape], graph: Graph) -> None:
    least, most = {ours.Concat: (2, _MAX_INPUTS), ours.Pointwise: (1, _MAX_INPUTS)}.get(type(node), (1, 1))
    _need(least <= len(inputs) <= most, f"it has {len(inputs)} inputs")
    source, (channels, *size) = inputs[0], node.shape
    keeps_channels, keeps_size = source[0] == channels, list(source[1:]) == size
    match node:
        case ours.Convolving():
            _need(
                node.groups > 0 and not source[0] % node.groups and not channels % node.groups, "its groups are wrong"
            )
            fits = _convolves(node, *((source, node.shape) if isinstance(node, ours.Conv) else (node.shape, source)))
        case ours.Linear():
            fits = max(size) == 1
        case ours.Pointwise():
            _check_expression(node, len(inputs), graph)
            fits = all(one[0] in (1, channels) and (max(one[1:]) == 1 or list(one[1:]) == size) for one in inputs)
            fits &= any(one[0] == channels for one in inputs) and any(list(one[1:]) == size for one in inputs)
        case ours.Norm():
            _check_norm(node)
            fits = keeps_channels and keeps_size
        case ours.Concat():
            fits = sum(one[0] for one in inputs) == channels and all(list(one[1:]) == size for one in inputs)
        case ours.Slice():
            fits = keeps_size and 0 <= node.first <= source[0] - channels
        case ours.Rearrange():
            _need(
                sorted(node.order) == list(range(len(node.view))) and len(node.view) <= _MAX_AXES, "its order is wrong"
            )
            fits = min(node.view, default=0) > 0 and math.prod(source) == math.prod(node.view) == math.prod(node.shape)
        case ours.Resize():
            fits = keeps_channels and _resizes(node, source)
        case ours.Frame():
            fits = keeps_channels and _frames(node, source)
        case ours.Pool():
            fits = keeps_channels and all(_pools(node, axis, side) for axis, side in enumerate(source[1:]))
            fits &= math.prod(node.kernel) <= MAX_ELEMENTS
        case ours.AdaptiveMaxPool():
            fits = keeps_channels
        case ours.ChannelPool():
            fits = channels == 1 and keeps_size
        case _:
            raise InputError("only the first node may be an input")
    _need(fits, f"its settings do not make {node.shape} of {', '.join(map(str, inputs[:4]))}")
    if not isinstance(node, ours.Pointwise):
        _need(len(set(node.rows)) == len(node.rows), "it uses one tensor for two purposes")
        for needed in ours.rows_for(node, source):
            row = graph.table.get(needed.name)
            is_right = row and (math.prod(row.shape), row.dtype) == (math.prod(needed.shape), needed.dtype)
            _need(is_right, f"it needs a {needed.dtype} tensor `{needed.name[:_MAX_NAME]}` of {needed.shape}")


def _within(low: int, *values: int) -> bool:
    return all(low <= value <= _MAX_SIDE for value in values)


def suits_winograd(node: ours.Convolving) -> bool:
    """Whether Winograd's algorithm can run this conv. Only its last two axes matter."""
    is_plain = node.kernel[-2:] == (3, 3) and node.stride[-2:] == node.dilation[-2:] == (1, 1)
    return is_plain and max(map(max, node.padding[-2:])) <= 2


def _convolves(node: ours.Convolving, large: Shape, small: Shape) -> bool:
    """Whether a conv with the node's settings maps an input of shape `large` to an output of shape `small`."""
    if not (_within(1, *node.kernel, *node.stride, *node.dilation) and _within(0, *sum(node.padding, ()))):
        return False
    padded = [size + sum(margins) for size, margins in zip(large[1:], node.padding, strict=True)]
    axes = zip(padded, node.kernel, node.dilation, node.stride, small[1:], strict=True)
    return (
        (node.algorithm != "winograd" or suits_winograd(node))
        and large[0] * math.prod(padded) <= MAX_ELEMENTS
        and all((size - (taps - 1) * gap - 1) // step + 1 == count for size, taps, gap, step, count in axes)
    )


def _pools(node: ours.Pool, axis: int, size: int) -> bool:
    taps, step, (low, high), count = node.kernel[axis], node.stride[axis], node.padding[axis], node.shape[1 + axis]
    if not (_within(1, taps, step) and _within(0, low, high)):
        return False
    room = size + low + high - taps
    return count in (room // step + 1, -(-room // step) + 1) and low < taps and (count - 1) * step - low < size


def _resizes(node: ours.Resize, source: Shape) -> bool:
    if node.align_corners and node.mode not in ("bilinear", "bicubic"):
        return False
    if node.mode == "bicubic" and len(source) > 3:
        return False
    if node.scale is None:
        return True
    axes = zip(node.scale, source[1:], node.shape[1:], strict=True)
    return node.mode != "area" and all(0 < scale <= _MAX_SIDE and int(size * scale) == new for scale, size, new in axes)


def _frames(node: ours.Frame, source: Shape) -> bool:
    if not (_within(1, *node.stride) and _within(-_MAX_SIDE, *node.start)):
        return False
    for start, step, count, size in zip(node.start, node.stride, node.shape[1:], source[1:], strict=True):
        last = start + (count - 1) * step
        if last > 2 * _MAX_SIDE or (node.outside == "reflect" and (start <= -size or last >= 2 * size - 1)):
            return False
    return True


def _check_norm(node: ours.Norm) -> None:
    _need(0 <= node.eps <= _LARGEST, "its eps is wrong")
    _need(node.groups > 0 and not node.shape[0] % node.groups, "its groups do not divide its channels")
    _need(node.over == "sample" or node.groups == 1, "only a norm over each sample has groups")
    _need(node.over == "batch" or not node.running, "only a norm over the batch has running statistics")
    _need(node.running or not node.use_global_stats, "it has no running statistics to use")
    _need(node.weight or not node.fix_gamma, "it has no weight to fix")
    if running := node.running:
        _need(0 <= running.momentum <= 1 and (running.count or not running.debias), "its momentum is wrong")


def _check_expression(node: ours.Pointwise, inputs: int, graph: Graph) -> None:
    _check_names([node.function], "function")
    pending: list[tuple[Expression, bool]] = [(node.expression, False)]  # each with whether it is a select's condition
    for _ in range(MAX_TERMS):
        if not pending:
            break
        term, is_condition = pending.pop()
        _need(len(term.args) == ARITY[term.op], f"`{term.op}` has {len(term.args)} arguments")
        _need((term.op == "less") == is_condition, "a `select`, and nothing else, takes a `less` as its first argument")
        _need(abs(term.value) <= _LARGEST, "a number in it is not finite")
        if term.op == "input":
            _need(term.value in range(inputs), "it reads an input that it does not have")
        elif term.op == "parameter":
            row = graph.table.get(term.name)
            is_right = row and row.dtype == "float32" and math.prod(row.shape) in (1, node.shape[0])
            _need(is_right, f"it needs a tensor `{term.name[:_MAX_NAME]}` with one value, or one for each channel")
        elif term.op == "drop":
            _need(0 <= term.value < 1 and term.name in ("value", "channel", "sample"), "its dropout is wrong")
        elif term.op == "clip":
            low, high = term.args[1:]
            _need(low.op == high.op == "constant" and low.value <= high.value, "a `clip` needs two numbers in order")
        pending += ((arg, term.op == "select" and not at) for at, arg in enumerate(term.args))
    _need(not pending, f"its expression has more than {MAX_TERMS} terms")
    read = {term.value for term in node.expression.terms() if term.op == "input"}
    _need(len(read) == inputs, "it has an input that it does not read")
