"""From a spec's layers to the graph of primitive nodes, with every shape inferred and checked."""

import math
from collections.abc import Mapping
from dataclasses import replace

from fusefleet.configs import ops
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import suggest
from fusefleet.configs.graph import (
    AnyNode,
    Conv,
    Graph,
    Input,
    Node,
    Output,
    Parameter,
    Shape,
    rows_for,
    single_pixel,
    tensor_shapes,
)
from fusefleet.configs.graph_check import MAX_ELEMENTS
from fusefleet.configs.learning import refuse_if_nothing_learns, with_solver_keys
from fusefleet.configs.lowering import lower, show
from fusefleet.configs.models import builtin_layers
from fusefleet.configs.sections.model import ModelSpec
from fusefleet.configs.spec import JobSpec


def build_graph(model: ModelSpec, input_shape: Shape, classes: int, *, per_pixel: bool = False) -> Graph:
    """`input_shape` is one sample's (C, H, W) or (C, D, H, W). With `per_pixel`, each pixel gets its own logits."""
    layers = model.layers or builtin_layers(str(model.arch), input_shape[0])
    image = Input(name="input", inputs=(), shape=input_shape)
    nodes: dict[str, AnyNode] = {"input": image}
    outputs: dict[str, Node] = {"input": image}  # by layer name: the last of the layer's nodes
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
    extras = [layer.name for layer in layers[:-1] if layer.output]
    for name in extras:
        _check_extra_output(name, outputs[name], outputs[above])
    for name in outputs:
        if name not in read and name not in (above, *extras):
            raise InputError(f"layer `{name}` feeds no later layer; remove it, or name it in another's `inputs`")
    if layers[-1].op == "sigmoid":
        raise InputError(f"the last layer, `{above}`, must give logits, since the loss squashes them itself; remove it")
    rows = (row for name, layer in owners.items() for row in _rows(nodes[name], nodes, layer))
    named = (
        Output(name=str(number), node=outputs[name].name, loss_weight=0 if number else 1)
        for number, name in enumerate([above, *extras])
    )
    graph = Graph(tuple(nodes.values()), tuple(rows), tuple(named))
    graph = with_solver_keys(graph, model, owners)
    _check_tensors(graph)
    refuse_if_nothing_learns(graph)
    return graph


def _rows(node: Node, nodes: Mapping[str, Node], layer: ops.Layer) -> list[Parameter]:
    if isinstance(layer, ops.PreluLayer) and not layer.per_channel:
        return [Parameter(name=node.parameters[0], shape=(1,))]
    rows = rows_for(node, nodes[node.inputs[0]].shape)
    if layer.init and layer.init.name == "whiten" and isinstance(node, Conv):
        rows[0] = replace(rows[0], frozen=True)
    return rows


def for_task(graph: Graph, spec: JobSpec, classes: int) -> Graph:
    """The graph with its outputs marked `sigmoid`, if the task, the loss or a single logit calls for that."""
    kind, logits = spec.data.kind, graph.logits.shape[0]
    if kind.has_targets and logits != classes:
        raise InputError(f"the model has {logits} outputs, but the data has {classes} targets; give it one for each")
    if kind.is_numeric or not (kind.has_targets or spec.loss.name == "bce" or logits < classes):
        return graph
    return replace(graph, outputs=tuple(replace(output, sigmoid=True) for output in graph.outputs))


def scores_classes(logits: int, classes: int) -> bool:
    """Whether there is a logit for each class, or a single logit for the second of two classes."""
    return logits == classes or (logits, classes) == (1, 2)


def _check_logits(last: str, shape: Shape, input_shape: Shape, classes: int, per_pixel: bool) -> None:
    maps, vector = (classes, *input_shape[1:]), (classes, *single_pixel(input_shape))
    if shape[1:] == (maps if per_pixel else vector)[1:] and scores_classes(shape[0], classes):
        return
    if per_pixel:
        advice = "use `arch: unet`, or end with a conv of `filters: classes` at the images' own size"
    elif shape == maps:
        advice = "for a label on each pixel, set `data.task: segmentation`"
    else:
        advice = "end with `{name: fc, op: linear, features: classes}`"
    need = f"for each pixel need {show(maps)}" if per_pixel else f"need {show(vector)}"
    raise InputError(f"the last layer, `{last}`, gives {show(shape)}, but {classes} classes {need}; {advice}")


def _check_extra_output(name: str, node: Node, logits: Node) -> None:
    if isinstance(node, Input) or node.shape[0] != logits.shape[0]:
        raise InputError(
            f"layer `{name}` has `output: true`, so it must give {logits.shape[0]} logits as the last layer does; "
            "make it a conv of `filters: classes`"
        )


def _check_tensors(graph: Graph) -> None:
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(graph).items()}
    if not sizes:
        raise InputError("the model has nothing to learn; add a conv or linear layer")
    if sum(sizes.values()) > MAX_ELEMENTS:
        raise InputError(
            f"the model has {sum(sizes.values()):,} weights, over the limit of {MAX_ELEMENTS:,}; "
            f"its largest tensor is `{max(sizes, key=sizes.__getitem__)}`"
        )
