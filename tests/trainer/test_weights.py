import numpy as np
import pytest
from safetensors.numpy import save_file

from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import tensor_shapes
from fusefleet.configs.layers import build_graph
from fusefleet.configs.sections.model import ModelSpec
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.weights import initial_state

GRAPH = build_graph(ModelSpec(arch="resnet20"), (3, 32, 32), 100)


def state_of(seed=0, weights=None):
    model = {"arch": "resnet20", "weights": weights and str(weights)}
    return initial_state(GRAPH, validate_spec({"seed": seed, "model": model, "data": {"builtin": "synthetic"}}))


def test_a_fresh_state_is_torchvisions():
    state = state_of()
    assert {name: tensor.shape for name, tensor in state.items()} == tensor_shapes(GRAPH)
    assert all(tensor.dtype == (np.float32 if tensor.ndim else np.int64) for tensor in state.values())
    assert state["layer3.0.conv1.weight"].std() == pytest.approx((2 / (64 * 9)) ** 0.5, rel=0.02)  # 32 to 64: fan-out
    for name in ("fc.weight", "fc.bias"):
        assert (state[name].min(), state[name].max()) == pytest.approx((-1 / 8, 1 / 8), rel=0.1)
    parts = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    assert [np.unique(state[f"bn1.{part}"]).item() for part in parts] == [1, 0, 0, 1, 0]


def test_the_seed_decides_and_layers_differ():
    np.testing.assert_equal(state_of(1), state := state_of(1))
    assert (state["conv1.weight"] != state_of(2)["conv1.weight"]).all()
    assert (state["layer1.0.conv1.weight"] != state["layer1.0.conv2.weight"]).all()


def test_weights_load_with_or_without_their_counters(tmp_path):
    state = state_of(5) | {"bn1.num_batches_tracked": np.array(9)}
    saved = {name: tensor for name, tensor in state.items() if tensor.ndim}
    save_file(saved | {"bn1.num_batches_tracked": np.array([9])}, tmp_path / "w.safetensors")
    loaded = state_of(weights=tmp_path / "w.safetensors")
    assert list(loaded) == list(state)
    for name, tensor in state.items():
        np.testing.assert_array_equal(loaded[name], tensor, strict=True)


def test_every_misfit_is_named_at_once(tmp_path):
    state = state_of() | {"head.bias": np.zeros(1), "fc.bias": np.zeros(10)}
    del state["bn1.running_var"]
    state["conv1.weight"][-1, -1, -1, -1] = np.inf
    save_file(state, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=r"w\.safetensors does not fit") as caught:
        state_of(weights=tmp_path / "w.safetensors")
    assert str(caught.value).splitlines()[1:] == [
        "  missing: bn1.running_var",
        "  not in the model: head.bias",
        "  of the wrong shape: fc.bias is (10,) but the model needs (100,)",
        "  holding NaN or Inf: conv1.weight",
    ]
