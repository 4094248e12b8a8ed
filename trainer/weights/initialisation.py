"""A model's first weights, drawn from the job's seed."""

import math
from collections import Counter

import numpy as np

from fusefleet.configs.graph import Convolving, ConvTranspose, Frame, Graph, Linear, Node, Norm, Pointwise
from fusefleet.configs.models import IMAGE_SIZES, builtin_layers
from fusefleet.configs.ops import ConvBnLayer, Init
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.dataset import JobData
from fusefleet.trainer.weights.whitening import whiten

State = dict[str, np.ndarray]  # a PyTorch state dict
COUNTER = ".num_batches_tracked"

_TORCHVISION = Init(name="he", fan="out")
_PYTORCH = Init(name="uniform")
_PARTIAL_INITS = ("identity", "whiten")  # these overwrite only some filters; the rest keep PyTorch's default


def random_state(graph: Graph, spec: JobSpec, data: JobData | None = None) -> State:
    """By default as torchvision's ResNets start: He's normal by fan-out for convs, PyTorch's defaults for the rest.

    A whitening conv is measured on the `data`, and is random without that.
    """
    state = {row.name: np.zeros(row.shape, row.dtype) for row in graph.parameters}
    own = {
        f"{layer.name}.conv" if isinstance(layer, ConvBnLayer) else layer.name: layer.init
        for layer in spec.model.layers
        or (builtin_layers(str(spec.model.arch)) if spec.model.arch in IMAGE_SIZES else ())
        if layer.init is not None
    }
    zero_gammas = _branch_ends(graph) if spec.model.zero_gamma else set()
    learning = [node for node in graph.nodes if node.parameters]
    heads = {learning[-1].name, *(output.node for output in graph.outputs)} if learning else set()
    for node in learning:
        # A stream for each layer, so that editing one layer leaves the others' weights as they were.
        random = np.random.default_rng([spec.seed, *node.name.encode()])
        weight = state[f"{node.name}.weight"]
        if isinstance(node, Norm) and node.running:
            state[node.running.variance][:] = 1
        if not isinstance(node, Convolving | Linear):  # a norm's gamma, or a PReLU's slope
            usual = float(node.name not in zero_gammas) if isinstance(node, Norm) else 0.25
            _draw(weight, own.get(node.name, Init(name="constant", value=usual)), 1, 1, random)
            continue
        chosen = own.get(node.name, spec.model.init)
        # By fan-out, the few filters of a conv that gives the logits would make them huge.
        default = _PYTORCH if isinstance(node, Linear) or node.name in heads else _TORCHVISION
        fan_in, fan_out = _fans(node, weight)
        _draw(
            weight, _PYTORCH if chosen and chosen.name in _PARTIAL_INITS else chosen or default, fan_in, fan_out, random
        )
        if chosen and chosen.name == "identity":
            _fill_dirac(weight, getattr(node, "groups", 1))
        elif chosen and chosen.name == "whiten" and data:
            whiten(weight, data)
        if node.bias and chosen is None:
            bound = 1 / math.sqrt(fan_in)
            state[f"{node.name}.bias"][:] = random.uniform(-bound, bound, node.shape[0])
    return state


def _fill_dirac(weight: np.ndarray, groups: int) -> None:
    """Makes each group's first filters copy one input channel each, as PyTorch's `dirac_` does."""
    middle = tuple(side // 2 for side in weight.shape[2:])
    for own in np.split(weight, groups):
        count = min(own.shape[:2])
        own[:count] = 0
        own[(range(count), range(count), *middle)] = 1


def _fans(node: Convolving | Linear, weight: np.ndarray) -> tuple[float, float]:
    """How many inputs reach an output, and how many filters and taps read an input."""
    if isinstance(node, Linear):
        return weight.shape[1], weight.shape[0]
    across = len(weight) * math.prod(node.kernel)  # PyTorch's fan-out takes no notice of groups
    if isinstance(node, ConvTranspose):  # Its taps are shared out among stride² output pixels.
        return across / node.groups / math.prod(map(min, node.stride, node.kernel)), weight[0].size
    return weight[0].size, across


def _draw(weight: np.ndarray, init: Init, fan_in: float, fan_out: float, random: np.random.Generator) -> None:
    fans = {"in": fan_in, "out": fan_out, "mean": (fan_in + fan_out) / 2}
    fan = fans[init.fan or ("mean" if init.name == "xavier" else "in")]
    if init.name in ("he", "gaussian"):
        random.standard_normal(dtype=np.float32, out=weight)
        weight *= math.sqrt((2 if init.name == "he" else 1) / fan) if init.std is None else init.std
    elif init.name in ("xavier", "uniform"):
        bound = math.sqrt(3 if init.name == "xavier" else 1) / math.sqrt(fan)
        random.random(dtype=np.float32, out=weight)
        weight -= 0.5
        weight *= 2 * (bound if init.std is None else math.sqrt(3) * init.std)
    if init.value:
        weight += init.value


def _branch_ends(graph: Graph) -> set[str]:
    """The BNs that end the longest branch into an add, and feed nothing else."""
    nodes = {node.name: node for node in graph.nodes}
    readers = Counter(name for node in graph.nodes for name in node.inputs)
    depths: dict[str, int] = {}
    ends = set()
    for node in graph.nodes:
        depths[node.name] = max((depths[name] for name in node.inputs), default=0) + (not isinstance(node, Frame))
        if isinstance(node, Pointwise) and node.function == "add":
            end = nodes[max(node.inputs, key=depths.__getitem__)]
            while _passes_zeros(end) and readers[end.name] == 1:
                end = nodes[end.inputs[0]]
            if isinstance(end, Norm) and end.weight and readers[end.name] == 1 and not end.fix_gamma:
                ends.add(end.name)
    return ends


def _passes_zeros(node: Node) -> bool:
    """Whether the node is a BN's stride or stochastic depth, both of which keep a zero input at zero."""
    return isinstance(node, Frame) or (isinstance(node, Pointwise) and node.function == "drop_path")
