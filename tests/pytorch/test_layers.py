"""A spec's activations, norms and resizing layers mean what PyTorch's modules of the same names do."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn

from fusefleet.configs.graph_check import check_graph
from fusefleet.configs.layers import build_graph
from fusefleet.configs.spec import validate_spec
from fusefleet.pytorch.replay import replay
from fusefleet.trainer.weights.initialisation import random_state

pytestmark = pytest.mark.peer


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


TWINS = [
    ({"op": "silu"}, nn.SiLU()),
    ({"op": "gelu"}, nn.GELU()),
    ({"op": "gelu", "approximate": "tanh"}, nn.GELU("tanh")),
    ({"op": "sigmoid"}, nn.Sigmoid()),
    ({"op": "tanh"}, nn.Tanh()),
    ({"op": "leaky_relu"}, nn.LeakyReLU()),
    ({"op": "leaky_relu", "slope": 0.2}, nn.LeakyReLU(0.2)),
    ({"op": "prelu"}, nn.PReLU()),
    ({"op": "prelu", "per_channel": True}, nn.PReLU(6)),
    ({"op": "elu", "alpha": 0.5}, nn.ELU(0.5)),
    ({"op": "mish"}, nn.Mish()),
    ({"op": "hardswish"}, nn.Hardswish()),
    ({"op": "hardsigmoid"}, nn.Hardsigmoid()),
    ({"op": "instance_norm"}, nn.InstanceNorm2d(6)),
    ({"op": "instance_norm", "affine": True, "eps": 0.1}, nn.InstanceNorm2d(6, 0.1, affine=True)),
    ({"op": "group_norm", "groups": 3}, nn.GroupNorm(3, 6)),
    (
        {"op": "layer_norm", "affine": False},
        Calling(lambda x: nn.functional.layer_norm(x.movedim(1, 3), [6]).movedim(3, 1)),
    ),
    ({"op": "drop_path"}, nn.Identity()),
    ({"op": "adaptive_avg_pool", "size": [3, 4]}, nn.AdaptiveAvgPool2d((3, 4))),
    ({"op": "resize", "size": [9, 5]}, nn.Upsample((9, 5))),
    ({"op": "resize", "size": 11, "mode": "bilinear", "align_corners": True}, nn.Upsample(11, None, "bilinear", True)),
    ({"op": "slice", "start": 2, "stop": 5}, Calling(lambda x: x[:, 2:5])),
    ({"op": "multiply", "inputs": ["input", "input"]}, Calling(lambda x: x * x)),
]


@pytest.mark.parametrize(("keys", "twin"), TWINS, ids=[keys["op"] for keys, _ in TWINS])
def test_a_layer_starts_and_computes_as_its_twin(keys, twin):
    layers = [{"name": "it", **keys}, {"name": "fc", "op": "linear", "features": "classes"}]
    spec = validate_spec({"model": {"layers": layers}, "data": {"builtin": "synthetic"}})
    check_graph(graph := build_graph(spec.model, (6, 7, 8), 5))
    state = {name: torch.tensor(array).double() for name, array in random_state(graph, spec).items()}
    own = {name.removeprefix("it."): tensor for name, tensor in state.items() if name.startswith("it.")}
    torch.testing.assert_close(own, dict(twin.double().state_dict()))
    images = 3 * torch.randn(2, 6, 7, 8).double()
    theirs = nn.functional.linear(twin(images).flatten(1), state["fc.weight"], state["fc.bias"])
    torch.testing.assert_close(replay(graph, state, images)[0].flatten(1), theirs)
