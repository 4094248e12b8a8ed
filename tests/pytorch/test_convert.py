"""What `convert` and `load` promise, apart from each operator's numbers."""

import copy
import io
import re

import h5py
import numpy as np
import pytest
import safetensors.numpy

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F

from fusefleet.checkpoints.export import export
from fusefleet.checkpoints.model_file import read_model_file
from fusefleet.configs.graph import Norm, Pointwise
from fusefleet.configs.layers import build_graph
from fusefleet.configs.sections.model import ModelSpec
from fusefleet.pytorch import InputError, convert, load
from fusefleet.pytorch.conversion import to_model_file
from fusefleet.pytorch.peer_models import build
from tests.pytorch.comparing import TIGHT, Case, errors_of, excess, kernels_of, take_first_steps
from tests.pytorch.modules import SHAPE, WIDTH, Around, Blur, call, conv, make
from tests.trainer.workers import checkpoint

pytestmark = pytest.mark.peer
torch.set_num_threads(1)


def graph_of(module):
    return to_model_file(module, SHAPE).graph


def drops_of(module):
    terms = (term for node in graph_of(module).nodes if isinstance(node, Pointwise) for term in node.expression.terms())
    return [(term.name, pytest.approx(term.value)) for term in terms if term.op == "drop"]


def test_a_module_in_eval_mode_is_converted_for_training_and_left_as_it_was(tmp_path):
    module = Around(call, nn.Sequential(nn.BatchNorm2d(WIDTH, eps=0.01, momentum=0.3), nn.Dropout(0.2))).eval()
    before, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        convert(module, SHAPE, tmp_path / "net.safetensors")
    assert torch.equal(random, torch.get_rng_state())
    assert not any(part.training for part in module.modules())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    model = read_model_file(tmp_path / "net.safetensors")
    torch.testing.assert_close(
        {name: torch.tensor(one) for name, one in model.tensors.items()}, dict(before), rtol=0, atol=0
    )
    norm = model.graph["parts.0.0"]
    assert (norm.use_global_stats, norm.eps, norm.running.momentum) == (False, 0.01, 0.3)
    assert drops_of(module) == [("value", 0.2)]
    assert not any(node.stop_gradient for node in model.graph.nodes)


def test_a_norm_that_its_module_keeps_in_eval_mode_stays_frozen():
    class Frozen(Around):
        def train(self, mode=True):
            super().train(mode).parts.eval()
            return self

    (norm,) = (node for node in graph_of(Frozen(call, nn.BatchNorm2d(WIDTH))).nodes if isinstance(node, Norm))
    assert norm.use_global_stats


class Always(nn.Module):
    def forward(self, x):
        return F.dropout(x)


class Depth(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return self.mask(x, (len(x), 1, 1, 1)) if self.training else x


@pytest.mark.parametrize(
    ("layer", "drop"),
    [
        (nn.Dropout2d(0.3), ("channel", 0.3)),
        (Always(), ("value", 0.5)),
        (nn.Dropout(0.4, inplace=True), ("value", 0.4)),
        (Depth(lambda x, shape: x * x.new_empty(shape).bernoulli_(0.8).div_(0.8)), ("sample", 0.2)),
        (Depth(lambda x, shape: x.div(0.9) * (0.9 + torch.rand(shape)).floor_()), ("sample", 0.1)),
        (Depth(lambda x, shape: (torch.rand(shape) > 0.25).float() / 0.75 * x), ("sample", 0.25)),
    ],
)
def test_each_way_of_dropping_keeps_its_rate(layer, drop):
    assert drops_of(Around(call, layer)) == [drop]


class Unconvertible(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, WIDTH, 1), nn.Linear(WIDTH, 5)
        self.gate = Around(lambda x: x if x.mean() > 0 else -x)
        self.mixer = nn.ModuleDict({"attention": nn.MultiheadAttention(WIDTH, 2, batch_first=True)})
        self.memory, self.again = nn.LSTM(WIDTH, WIDTH, batch_first=True), nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, images):
        x = self.stem(images).flatten(2).transpose(1, 2)
        x = self.mixer["attention"](x, x, x, need_weights=False)[0]
        x = self.again(self.memory(x)[0])[0]
        x.sort()  # which reaches no output
        return self.head((x @ x.transpose(1, 2) @ x).mean(1).sin()) + self.gate(images)


def test_one_refusal_lists_every_unsupported_operator_with_its_module(tmp_path):
    with pytest.raises(InputError) as refusal:
        convert(Unconvertible(), SHAPE, tmp_path / "net.safetensors")
    found = {
        re.split(r" \(|:", line.strip())[0]: line.rpartition(": in ")[2] for line in str(refusal.value).splitlines()[1:]
    }
    assert found == {
        "scaled_dot_product_attention": "`mixer.attention`",
        "lstm": "`memory`",
        "gru": "`again`",
        "matmul": "the module's own forward",
        "sin": "the module's own forward",
        "a branch on a tensor's value": "`gate`",
    }
    assert not list(tmp_path.iterdir())


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, slope: -slope)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(WIDTH, 1, 1))

    def forward(self, x):
        return x - self.level.add_(0.1)


@pytest.mark.parametrize(
    ("middle", "complaint"),
    [
        (lambda x: x - x.mean(0), "mixes the samples"),
        (lambda x: x.flip(0), "mixes the samples"),
        (lambda x: x / len(x), "another batch size"),
        (Depth(lambda x, _: 2 * x), r"in eval\(\) mode"),
        (lambda x: x * x.tolist()[0][0][0][0], "a tensor's value"),
        (lambda x: x + torch.randn_like(x), "randn_like"),
        (lambda x: x.long().float(), "whole numbers"),
        (lambda x: x + torch.arange(10.0), "differs between pixels"),
        (Reversal.apply, "not the derivatives"),
        (Counting(), "changes `middle.level`"),
        (nn.InstanceNorm2d(WIDTH, track_running_stats=True), "track_running_stats"),
        (nn.utils.parametrizations.weight_norm(conv()), "`middle"),
    ],
)
def test_what_would_train_differently_is_refused(middle, complaint):
    with pytest.raises(InputError, match=complaint):
        graph_of(Around(middle))


def test_a_wrong_shape_is_explained():
    with pytest.raises(InputError, match=r"fails on a batch of shape \(2, 4, 9, 10\), in `stem`"):
        to_model_file(make("relu"), (4, 9, 10))
    with pytest.raises(InputError, match="For images give three, with no batch"):
        to_model_file(make("relu"), (1, 3, 9, 10))


class Deep(nn.Module):
    """It also scores coarser maps, in training."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 1)
        self.heads = nn.ModuleDict({name: nn.Conv2d(4, 3, 1) for name in ("out", "second", "third")})

    def forward(self, x):
        x = self.stem(x)
        return {name: head(F.avg_pool2d(x, step)) for step, (name, head) in enumerate(self.heads.items(), 1)}


def weighted_loss(weights):
    def loss(outputs, masks):
        resized = (F.interpolate(masks[:, None].float(), y.shape[2:])[:, 0].long() for y in outputs.values())
        return sum(
            w * F.cross_entropy(y, own) for w, y, own in zip(weights, outputs.values(), resized, strict=True) if w
        )

    return loss


def ending(last, outputs=5):
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, outputs), last)


def with_shared_and_constant_tensors():
    module = make("tied")
    module.stem = nn.Sequential(module.stem, nn.Upsample(scale_factor=2), Blur())
    return module


def cases():
    torch.manual_seed(0)
    probabilities = {"logits": None}
    return {
        "softmax": Case(ending(nn.Softmax(1)), SHAPE, loss=lambda p, y: F.nll_loss(p.log(), y), **probabilities),
        "log_softmax": Case(ending(nn.LogSoftmax(1)), SHAPE, loss=F.nll_loss, **probabilities),
        "one_sigmoid": Case(
            ending(nn.Sigmoid(), 1),
            SHAPE,
            classes=2,
            loss=lambda p, y: F.binary_cross_entropy(p[:, 0], y.double()),
            **probabilities,
        ),
        "sigmoids": Case(
            ending(nn.Sigmoid()),
            SHAPE,
            loss=lambda p, y: F.binary_cross_entropy(p, F.one_hot(y, 5).double()),
            **probabilities,
        ),
        "first_output": Case(Deep(), SHAPE),
        "weighted_outputs": Case(
            Deep(), SHAPE, loss=weighted_loss([1, 0, 0.25]), train={"output_weights": [1, 0, 0.25]}
        ),
        "shared": Case(with_shared_and_constant_tensors(), SHAPE),
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    made = cases()
    runs = take_first_steps(tmp_path_factory.mktemp("runs"), made)
    return {name: (case, runs[name]) for name, case in made.items()}


@pytest.mark.parametrize(
    "name", ["softmax", "log_softmax", "one_sigmoid", "sigmoids", "first_output", "weighted_outputs"]
)
def test_the_loss_is_the_authors(trained, name):
    assert excess(errors_of(*trained[name]), TIGHT) == {}


def test_outputs_are_named_by_key_or_by_place():
    class Listed(Deep):
        def forward(self, x):
            return list(super().forward(x).values())

    assert [(one.name, one.loss_weight) for one in graph_of(Deep()).outputs] == [
        ("out", 1),
        ("second", 0),
        ("third", 0),
    ]

    class Stacked(Deep):
        def forward(self, x):
            return torch.stack([F.interpolate(y, x.shape[2:]) for y in super().forward(x).values()], 1)

    assert [graph_of(Stacked()).outputs[0].node, len(graph_of(Stacked()).outputs)] == ["heads.out", 3]
    assert [one.name for one in graph_of(Listed()).outputs] == ["0", "1", "2"]


def test_a_checkpoint_and_its_export_are_the_modules_state_dict(trained):
    case, run = trained["shared"]
    loaded = load(copy.deepcopy(case.module), run.find_checkpoint("latest").path).state_dict()
    assert not torch.equal(loaded["parts.1.weight"], case.module.parts[1].weight)
    export(checkpoint(run), "safetensors", file := io.BytesIO())
    with h5py.File(run.find_checkpoint("latest").path) as stored:
        for state in {name: one[()] for name, one in stored["model"].items()}, safetensors.numpy.load(file.getvalue()):
            assert state.keys() == loaded.keys()
            assert all(np.array_equal(state[name], loaded[name]) for name in state)


def test_load_changes_nothing_of_a_module_that_does_not_fit(trained):
    other = ending(nn.Softmax(1), 4)
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(InputError, match=r"wrong shape: 3.weight is \(5, 4\) but the module's is \(4, 4\)"):
        load(other, trained["softmax"][1].find_checkpoint("latest").path)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)


def test_a_converted_resnet50_plans_to_the_same_kernels_as_the_built_in_one():
    converted = to_model_file(build("resnet50", 3, 10), (3, 64, 64)).graph
    assert kernels_of(converted) == kernels_of(build_graph(ModelSpec(arch="resnet50"), (3, 64, 64), 10))
