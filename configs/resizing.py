"""`train.resolution`: the sizes that a run goes through, and a converted model's graph at another size."""

from dataclasses import replace

from fusefleet.configs import graph as g
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Graph, PerAxis
from fusefleet.configs.sections.train import Resolution

STAGES = 3  # smaller sizes before the full one; each has kernels of its own to compile


def sizes_for(resolution: Resolution, size: PerAxis) -> list[PerAxis]:
    """Each stage's size. A side shrinks in units of about an eighth, so that strides divide it as at full size."""

    def side(whole: int, share: float) -> int:
        unit = 1 << max((whole // 6).bit_length() - 1, 0)
        return whole - min(round(whole * (1 - share) / unit), (whole - 1) // unit) * unit

    shares = (resolution.start + (1 - resolution.start) * stage / STAGES for stage in range(STAGES))
    return [tuple(side(whole, share) for whole in size) for share in shares]


def stage_at(resolution: Resolution, progress: float) -> int:
    """The stage at this share of the run. `STAGES` or more means the full size."""
    return int(progress / resolution.until * STAGES)


def resized(graph: Graph, size: PerAxis) -> Graph:
    """The graph for inputs of another size.

    A global pool stays global. A resize follows the layer whose size it matched, or else keeps its ratio.
    """
    sizes: dict[str, PerAxis] = {}
    pixel = (1,) * len(size)
    became = {pixel: pixel}  # maps an old size to its new size
    nodes: list[g.AnyNode] = []
    for node in graph.nodes:
        old, new = (graph[node.inputs[0]].shape[1:], sizes[node.inputs[0]]) if node.inputs else (size, size)
        if isinstance(node, g.Pool) and node.shape[1:] == pixel and node.kernel == old:
            node, old = replace(node, kernel=new, stride=new), new
        own = _size(node, old, new, became)
        given = {sizes[name] for name in node.inputs if isinstance(node, g.Concat) or graph[name].shape[1:] != pixel}
        if isinstance(node, g.Pointwise):
            own = max(given, default=pixel)
        if len(given) > 1 or min(own) < 1 or (isinstance(node, g.Linear | g.Rearrange) and old != new):
            raise InputError(f"`{node.name}` needs images of the size that the model was converted for")
        sizes[node.name] = own
        became.setdefault(node.shape[1:], own)
        nodes.append(replace(node, shape=(node.shape[0], *own)))
    return replace(graph, nodes=tuple(nodes))


def _size(node: g.AnyNode, old: PerAxis, new: PerAxis, became: dict[tuple[int, ...], PerAxis]) -> PerAxis:
    if isinstance(node, g.Linear | g.Rearrange | g.AdaptiveMaxPool) or (
        isinstance(node, g.Resize) and node.mode == "area"
    ):
        return node.shape[1:]
    if isinstance(node, g.Resize) and node.scale is None and node.shape[1:] in became:
        return became[node.shape[1:]]

    def side(axis: int) -> int:
        was, grown = node.shape[1 + axis], new[axis] - old[axis]
        match node:
            case g.Conv():
                reach = node.dilation[axis] * (node.kernel[axis] - 1) + 1
                return (new[axis] + sum(node.padding[axis]) - reach) // node.stride[axis] + 1
            case g.ConvTranspose():
                return was + grown * node.stride[axis]
            case g.Pool():
                room = sum(node.padding[axis]) - node.kernel[axis]
                return was + (new[axis] + room) // node.stride[axis] - (old[axis] + room) // node.stride[axis]
            case g.Frame():
                return was + grown // node.stride[axis]
            case g.Resize():
                return was * new[axis] // old[axis]
        return new[axis]

    return tuple(map(side, range(len(new))))
