"""What a spec says of how a graph learns: frozen layers, multipliers, and the outputs that have a loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import filter as matching

from fusefleet.configs import ops
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import suggest
from fusefleet.configs.graph import AnyNode, Graph, Norm, pruned
from fusefleet.configs.sections.model import ModelSpec


def with_solver_keys(graph: Graph, model: ModelSpec, owners: Mapping[str, ops.Layer] | None = None) -> Graph:
    """Applies `freeze` and the multipliers. A later pattern overrides an earlier one, and a layer's own key wins.

    `owners` maps each node's name to the spec's layer that it comes from.
    """
    owners = owners or {}
    frozen = _select(model.freeze, graph, owners, "model.freeze")
    rules = [(_select(rule.layers, graph, owners, "model.multipliers"), rule) for rule in model.multipliers]
    table = dict(graph.table)
    for node in graph.nodes:
        for name in node.parameters:
            row, is_vector = table[name], name != getattr(node, "weight", None) or isinstance(node, Norm)
            for rule in (*(rule for chosen, rule in rules if name in chosen), owners.get(node.name)):
                if rule and rule.lr_mult:
                    row = replace(row, lr_mult=rule.lr_mult[is_vector])
                if rule and rule.decay_mult:
                    row = replace(row, decay_mult=rule.decay_mult[is_vector])
            table[name] = replace(row, frozen=row.frozen or name in frozen)

    def settled(node: AnyNode) -> AnyNode:
        if not isinstance(node, Norm):
            return node
        node = replace(node, sync=model.batch_norm.sync) if model.file else node
        return replace(node, use_global_stats=True) if node.running and node.running.mean in frozen else node

    return replace(graph, nodes=tuple(map(settled, graph.nodes)), parameters=tuple(table.values()))


def _select(patterns: Sequence[str], graph: Graph, owners: Mapping[str, ops.Layer], key: str) -> set[str]:
    """The rows that the patterns choose. As in a tree of PyTorch modules, `layer1` also selects `layer1.0.conv1`."""
    if not patterns:
        return set()
    rows: dict[str, tuple[str, ...]] = {layer.name: () for layer in owners.values()}
    rows |= {node.name: node.rows for node in graph.nodes[1:]}
    layers = list(rows)
    if not owners:  # A module's tensor can be used outside the module that holds it, and under several names.
        rows |= {name: (row.name,) for row in graph.parameters for name in (row.name, *row.aliases)}
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := matching(rows, pattern) + matching(rows, f"{pattern}.*")):
            raise InputError(f"{key}: `{pattern}` matches no layer; {suggest(pattern, layers)}")
        chosen.update(row for name in found for row in rows[name])
    return chosen


def with_output_weights(graph: Graph, weights: Sequence[float] | None) -> Graph:
    """Sets the outputs' loss weights, and drops the outputs with no loss and the layers that only they need."""
    outputs = graph.outputs
    if weights is not None:
        if len(weights) != len(outputs):
            names = ", ".join(output.name for output in outputs)
            raise InputError(f"train.output_weights: give one number for each of the model's outputs: {names}")
        outputs = tuple(replace(one, loss_weight=weight) for one, weight in zip(outputs, weights, strict=True))
    outputs = (outputs[0], *(output for output in outputs[1:] if output.loss_weight))
    classes, *size = graph.logits.shape
    for output in outputs:
        if (shape := graph[output.node].shape)[0] != classes or max(size) == 1 < max(shape[1:]):
            raise InputError(
                f"train.output_weights: output `{output.name}` is {'×'.join(map(str, shape))}, which does not score "
                f"the first one's {classes} classes; give it the weight 0"
            )
    return pruned(replace(graph, outputs=outputs))


def refuse_if_nothing_learns(graph: Graph) -> None:
    reached = {output.node for output in graph.outputs if output.loss_weight}  # by the loss's gradient
    for node in reversed(graph.nodes):
        if node.name in reached and not all(graph.table[name].frozen for name in node.parameters):
            return
        if node.name in reached and not node.stop_gradient:
            reached.update(node.inputs)
    raise InputError(
        "the model has nothing to learn, as every layer with weights is in `model.freeze` or behind a "
        "`stop_gradient`; leave one free"
    )
