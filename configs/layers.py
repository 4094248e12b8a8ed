"""From a spec's layers to the graph of primitive nodes, with every shape inferred and checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import filter as matching

from fusefleet.configs import ops
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import suggest
from fusefleet.configs.graph import AnyNode, Graph, Input, Node, Norm, Output, Shape, rows_for, tensor_shapes
from fusefleet.configs.lowering import lower, show
from fusefleet.configs.models import builtin_layers
from fusefleet.configs.sections.model import ModelSpec

MAX_ELEMENTS = 2**31 - 1  # in one sample's activation, and in all of a model's tensors together


def build_graph(model: ModelSpec, input_shape: Shape, classes: int, *, per_pixel: bool = False) -> Graph:
    """`input_shape` is one image's (channels, height, width). With `per_pixel`, each pixel gets its own logits."""
    layers = model.layers or builtin_layers(str(model.arch))
    image = Input(name="input", inputs=(), shape=input_shape)
    nodes: dict[str, AnyNode] = {"input": image}
    outputs: dict[str, Node] = {"input": image}  # by layer name; a conv_bn's is the last of its nodes
    owners: dict[str, ops.Layer] = {}  # by node name

    def find(name: str) -> Node:
        if name not in outputs:
            raise InputError(f"no layer above it is called `{name}`; {suggest(name, outputs)}")
        return outputs[name]

    above, read = "input", set[str | None]()
    for layer in layers:
        inputs = (above,) if layer.inputs is None else layer.inputs
        try:
            if layer.name in outputs:
                raise InputError("this name is taken; give each layer its own")
            made = lower(layer, [find(name) for name in inputs], find, model.batch_norm, classes)
            for node in made:
                if node.name in nodes:
                    raise InputError(f"`{node.name}` is also the name of a part of a layer; rename one of the two")
                if math.prod(node.shape) > MAX_ELEMENTS:
                    raise InputError(f"its output of {show(node.shape)} is over the limit of {MAX_ELEMENTS:,} values")
                nodes[node.name], owners[node.name] = node, layer
        except InputError as error:
            raise InputError(f"layer `{layer.name}` ({layer.op}): {error}") from None
        outputs[layer.name] = made[-1] if made else outputs[inputs[0]]
        read.update(inputs, [layer.residual] if isinstance(layer, ops.ConvBnLayer) else [])
        above = layer.name
    _check_logits(above, outputs[above].shape, input_shape, classes, per_pixel)
    for name in outputs:
        if name not in read and name != above:
            raise InputError(f"layer `{name}` feeds no later layer; remove it, or name it in another's `inputs`")
    rows = (row for node in nodes.values() if node.inputs for row in rows_for(node, nodes[node.inputs[0]].shape))
    graph = Graph(tuple(nodes.values()), tuple(rows), (Output(name="0", node=outputs[above].name),))
    graph = _with_solver_keys(model, graph, owners, [layer.name for layer in layers])
    _check_tensors(graph)
    return graph


def _with_solver_keys(model: ModelSpec, graph: Graph, owners: Mapping[str, ops.Layer], layer_names: list[str]) -> Graph:
    """Apply `freeze` and the multipliers. A later pattern overrides an earlier one, and a layer's own key both."""
    names = list(dict.fromkeys([*layer_names, *owners]))
    frozen = _select(model.freeze, names, "model.freeze")
    rules = [(_select(rule.layers, names, "model.multipliers"), rule) for rule in model.multipliers]
    table = dict(graph.table)
    for node in graph.nodes:
        for name in node.parameters:
            row, is_vector = table[name], len(table[name].shape) == 1
            for rule in (*(rule for chosen, rule in rules if node.name in chosen), owners[node.name]):
                if lr_mult := getattr(rule, "lr_mult", None):
                    row = replace(row, lr_mult=lr_mult[is_vector])
                if decay_mult := getattr(rule, "decay_mult", None):
                    row = replace(row, decay_mult=decay_mult[is_vector])
            table[name] = replace(row, frozen=row.frozen or node.name in frozen)
    nodes = (
        replace(node, use_global_stats=True)
        if isinstance(node, Norm) and node.running and node.name in frozen
        else node
        for node in graph.nodes
    )
    return Graph(tuple(nodes), tuple(table.values()), graph.outputs)


def _select(patterns: Sequence[str], names: list[str], key: str) -> set[str]:
    """As in a tree of PyTorch modules, `layer1` also selects `layer1.0.conv1`."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = matching(names, pattern) + matching(names, f"{pattern}.*")
        if not found:
            raise InputError(f"{key}: `{pattern}` matches no layer; {suggest(pattern, names)}")
        chosen.update(found)
    return chosen


def _check_logits(last: str, shape: Shape, input_shape: Shape, classes: int, per_pixel: bool) -> None:
    maps, vector = (classes, *input_shape[1:]), (classes, 1, 1)
    if shape == (maps if per_pixel else vector):
        return
    if per_pixel:
        advice = "use `arch: unet`, or end with a conv of `filters: classes` at the images' own size"
    elif shape == maps:
        advice = "for a label on each pixel, set `data.task: segmentation`"
    else:
        advice = "end with `{name: fc, op: linear, features: classes}`"
    need = f"for each pixel need {show(maps)}" if per_pixel else f"need {show(vector)}"
    raise InputError(f"the last layer, `{last}`, gives {show(shape)}, but {classes} classes {need}; {advice}")


def _check_tensors(graph: Graph) -> None:
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(graph).items()}
    if not sizes:
        raise InputError("the model has nothing to learn; add a conv or linear layer")
    if sum(sizes.values()) > MAX_ELEMENTS:
        raise InputError(
            f"the model has {sum(sizes.values()):,} weights, over the limit of {MAX_ELEMENTS:,}; "
            f"its largest tensor is `{max(sizes, key=sizes.__getitem__)}`"
        )
    reached = {graph.logits.name}  # by the loss's gradient
    for node in reversed(graph.nodes):
        if node.name in reached and not all(graph.table[name].frozen for name in node.parameters):
            return
        if node.name in reached and not node.stop_gradient:
            reached.update(node.inputs)
    raise InputError(
        "the model has nothing to learn, as every layer with weights is in `model.freeze` or behind a "
        "`stop_gradient`; leave one free"
    )
