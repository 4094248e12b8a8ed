"""Finds which layers' values and gradients are needed, so that no others are computed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from fusefleet.configs.graph import AnyNode, Concat, Graph, Node, Norm


class Flow:
    def __init__(self, graph: Graph, training: bool) -> None:
        predicting = _ancestors(graph, [graph.logits.name], past_stops=True)
        self.predicting = tuple(node for node in graph.nodes if node.name in predicting)  # all that inference runs
        losses = [output.node for output in graph.outputs if training and output.loss_weight]
        reached = _ancestors(graph, losses, past_stops=False)
        self.fixed = {node.weight for node in graph.nodes if isinstance(node, Norm) and node.fix_gamma}
        self.uses: Counter[str] = Counter()  # for each parameter that learns, the layers that differentiate it
        self.wanted: set[str] = set()  # the layers whose output's gradient is needed
        for node in graph.nodes:
            if node.name in reached:
                own = [name for name in node.parameters if not graph.table[name].frozen and name not in self.fixed]
                self.uses.update(own)
                if own or self.onward(node):
                    self.wanted.add(node.name)

    def onward(self, node: Node) -> list[str]:
        """The inputs to which a layer passes a gradient."""
        return [] if node.stop_gradient else [name for name in node.inputs if name in self.wanted]


def _ancestors(graph: Graph, ends: Iterable[str], past_stops: bool) -> set[str]:
    found = set(ends)
    for node in reversed(graph.nodes):
        if node.name in found and (past_stops or not node.stop_gradient):
            found.update(node.inputs)
    return found


def with_nested_concats(graph: Graph) -> Graph:
    """Makes a concat whose first inputs are an earlier concat's read that concat, so a dense block copies nothing."""
    earlier: dict[tuple[str, ...], str] = {}
    nodes: list[AnyNode] = []
    for node in graph.nodes:
        nodes.append(node)
        if isinstance(node, Concat) and not node.stop_gradient:
            inputs = node.inputs
            if count := next((n for n in range(len(inputs) - 1, 1, -1) if inputs[:n] in earlier), 0):
                nodes[-1] = replace(node, inputs=(earlier[inputs[:count]], *inputs[count:]))
            earlier[inputs] = node.name
    return replace(graph, nodes=tuple(nodes))
