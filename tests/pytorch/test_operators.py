"""Each operator on its own, where nothing hides an error: in the graph, in ONNX, and in a step of training."""

import copy

import pytest

torch = pytest.importorskip("torch")

from fusefleet.checkpoints.format import CheckpointData, Preprocessing
from fusefleet.configs import graph
from fusefleet.configs.spec import validate_spec
from fusefleet.pytorch.conversion import to_model_file
from fusefleet.pytorch.replay import replay
from tests.pytorch.comparing import TIGHT, Case, errors_of, excess, take_first_steps
from tests.pytorch.modules import MODULES, SHAPE, make
from tests.trainer.untrained import onnx_session

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:Using padding=.same.")]
torch.set_num_threads(1)

# These turn on how tensors are shared, skipped or kept, which no test of the kernels shows.
QUICK = ("called_twice", "tied", "unused", "partly_frozen", "blur", "batch_norm_without_momentum", "frozen_batch_norm")


@pytest.fixture(scope="module")
def converted():
    return {name: (module := make(name), to_model_file(module, SHAPE)) for name in MODULES}


@pytest.mark.parametrize("name", MODULES)
def test_the_graph_has_the_modules_values_and_gradients(converted, name):
    module, model = copy.deepcopy(converted[name][0]).double(), converted[name][1]
    state = {name: torch.tensor(array).double() for name, array in model.tensors.items()} | dict(
        module.named_parameters()
    )
    learning = [one for one in module.parameters() if one.requires_grad]
    assert {row.name for row in model.graph.parameters if not row.frozen} == {
        name for name, one in module.named_parameters() if one.requires_grad
    }
    images, slope = torch.randn(7, *SHAPE).double(), torch.randn(7, 5).double()
    results = replay(model.graph, state, images, training=True)[0].flatten(1), module(images)
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
    gradients = (torch.autograd.grad(y, learning, slope, allow_unused=True) for y in results)
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-7)  # PyTorch has some constants in float32


@pytest.mark.parametrize("name", MODULES)
def test_onnxruntime_gives_the_modules_logits(converted, name):
    module, model = converted[name]
    untrained = CheckpointData(
        step=0,
        model=model.tensors,
        solver={},
        classes=tuple("abcde"),
        spec=validate_spec({"model": {"file": "net"}, "data": {"builtin": "synthetic"}}),
        preprocessing=Preprocessing(input_shape=SHAPE, scale=1, mean=(0,) * 3, std=(1,) * 3),
        data_fingerprint="",
        graph=model.graph,
    )
    images = torch.randn(4, *SHAPE)
    (logits,) = onnx_session(untrained).run(None, {"image": images.numpy()})
    torch.testing.assert_close(torch.tensor(logits), copy.deepcopy(module).eval()(images), rtol=1e-4, atol=2e-5)


def test_these_modules_have_every_kind_of_node(converted):
    assert {type(node) for _, model in converted.values() for node in model.graph.nodes} == set(graph.AnyNode.__args__)


def failures(folder, names, ranks):
    cases = {name: Case(make(name), SHAPE) for name in names}
    runs = take_first_steps(folder, cases, ranks)
    found = {name: excess(errors_of(case, runs[name], inference=not ranks), TIGHT) for name, case in cases.items()}
    return {name: errors for name, errors in found.items() if errors}


def test_shared_unused_and_frozen_tensors_take_pytorchs_step(tmp_path):
    assert failures(tmp_path, QUICK, None) == {}


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("ranks", [None, 2])
def test_every_operator_takes_pytorchs_step(tmp_path, ranks):
    assert failures(tmp_path, MODULES, ranks) == {}
