"""Where gradients go. None is computed that no learning tensor needs."""

from collections import Counter

from fusefleet.configs.graph import BatchNorm, Graph, Node, tensor_shapes


class Flow:
    def __init__(self, graph: Graph, training: bool) -> None:
        reached = {graph.nodes[-1].name} if training else set()  # by the loss's gradient
        for node in reversed(graph.nodes):
            if node.name in reached and not node.stop_gradient:
                reached.update(node.inputs)
        shapes = tensor_shapes(graph)
        self.tensors: set[str] = set()  # the parameters that learn
        self.wanted: set[str] = set()  # the layers whose output's gradient is needed
        self.owed: Counter[str] = Counter()  # how many contributions each of those gradients gets
        for node in graph.nodes:
            if node.name in reached:
                kinds = () if node.frozen else ("bias",) if has_fixed_gamma(node) else ("weight", "bias")
                own = [name for kind in kinds if (name := f"{node.name}.{kind}") in shapes]
                self.tensors.update(own)
                self.owed.update(self.onward(node))
                if own or self.onward(node):
                    self.wanted.add(node.name)

    def onward(self, node: Node) -> list[str]:
        """The inputs to which a layer passes a gradient."""
        return [] if node.stop_gradient else [name for name in node.inputs if name in self.wanted]

    def learns(self, node: Node, kind: str) -> bool:
        return f"{node.name}.{kind}" in self.tensors


def has_fixed_gamma(node: Node) -> bool:
    return isinstance(node, BatchNorm) and node.fix_gamma
