"""Modules with three spatial axes: converted, trained for a step and exported, beside PyTorch in float64."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F

from fusefleet.checkpoints.export.onnx_model import to_onnx
from fusefleet.checkpoints.format import CheckpointData, Preprocessing
from fusefleet.configs.graph import pruned
from fusefleet.configs.learning import with_output_weights
from fusefleet.configs.spec import validate_spec
from fusefleet.pytorch.conversion import to_model_file
from fusefleet.pytorch.outputs import named_tensors
from fusefleet.trainer.engine import Engine
from tests.kernels.harness import error
from tests.pytorch.comparing import without_dropout
from tests.trainer.fleets import momentum
from tests.trainer.plain import joined, settings

pytestmark = pytest.mark.peer


def onnx_logits(graph, tensors, images):
    import onnxruntime

    shape, task = graph.nodes[0].shape, "segmentation" if max(graph.logits.shape[1:]) > 1 else "classification"
    rule = Preprocessing(input_shape=shape, scale=1.0, mean=(0.0,) * shape[0], std=(1.0,) * shape[0], resize="none")
    spec = validate_spec({"model": {"file": "net.safetensors"}, "data": {"builtin": "synthetic", "task": task}})
    known = {"classes": ("a", "b", "c"), "preprocessing": rule, "spec": spec, "graph": graph}
    model = to_onnx(graph, CheckpointData(step=0, model=tensors, solver={}, data_fingerprint="", **known), {})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options).run(None, {"image": images})[0]


def errors_beside_float64(module, shape, **keys):
    """Of the logits, the export's logits, and one step's loss and gradient."""
    model, theirs = to_model_file(module, shape), copy.deepcopy(module).double()
    graph, images = pruned(with_output_weights(model.graph, None)), torch.randn(2, *shape)

    def logits():
        return next(iter(named_tensors(theirs(images.double()), images.ndim).values()))

    theirs.eval()
    right = logits().detach().numpy()
    labels = torch.randint(right.shape[1], right[:, 0].shape)
    theirs.train()
    (loss := F.cross_entropy(logits(), labels)).backward()
    gradients = {name: one.grad.numpy() for name, one in theirs.named_parameters() if one.grad is not None}
    with Engine(graph, settings(capacity=2, **keys)) as engine:
        engine.load(model.tensors)
        engine.images[:], engine.labels[:] = images.movedim(1, -1), labels
        errors = {"logits": error(np.moveaxis(engine.evaluate(2).logits, -1, 1), right)}
        errors["loss"] = abs(engine.step(1, 2, 2, 0.1).loss / loss.item() - 1)
        engine.settle()
        got, wanted = joined(momentum(engine), gradients), joined(gradients, gradients)
    errors["gradient"] = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    return errors | {"onnx": error(onnx_logits(graph, model.tensors, images.numpy()), right)}


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv3d(2, 4, (1, 3, 3), padding=(0, 1, 1), padding_mode="replicate")
        self.norm, self.act = nn.GroupNorm(2, 4), nn.PReLU(4)
        self.up = nn.ConvTranspose3d(4, 3, 3, stride=(1, 2, 2), padding=1, output_padding=(0, 1, 1))

    def forward(self, x):
        x = self.act(self.norm(self.stem(x)))
        x = x * x.mean((2, 3, 4), keepdim=True).sigmoid()
        coarse = self.up(F.max_pool3d(x, 2, ceil_mode=True))[:, :, :, 1:]
        return F.interpolate(coarse, x.shape[2:], mode="trilinear"), coarse


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.mix = nn.Conv3d(2, 8, 1), nn.BatchNorm3d(8), nn.LayerNorm(8)
        self.fc = nn.Linear(24, 3)

    def forward(self, x):
        x = self.mix(self.norm(self.stem(x)).permute(0, 2, 3, 4, 1)).permute(0, 4, 1, 2, 3)
        x = F.avg_pool3d(F.interpolate(x, scale_factor=(1.5, 1, 2)), 3, 2, 1, ceil_mode=True)
        x = F.adaptive_max_pool3d(F.adaptive_avg_pool3d(x, (3, 3, 2)), (2, 1, 2))
        return self.fc(torch.cat([x[:, :2], x[:, 4:].flip(2)], 1).flatten(1))


@pytest.mark.parametrize("kind", [Segmenter, Classifier])
def test_a_module_of_volumes_follows_float64(kind):
    torch.manual_seed(0)
    assert max(errors_beside_float64(kind(), (2, 5, 6, 4)).values()) < 2e-5


def library_model(name):
    if name == "nnunet":
        pytest.importorskip("dynamic_network_architectures")
        from benchmarks.library_models import build

        return build("nnunet3d", 1, 3)
    nets = pytest.importorskip("monai.networks.nets")
    if name == "UNet":
        return nets.UNet(3, 1, 3, (16, 32, 64), (2, 2), num_res_units=2)
    return nets.SegResNet(3, in_channels=1, out_channels=3)


@pytest.mark.long
@pytest.mark.parametrize("name", ["nnunet", "UNet", "SegResNet"])
def test_a_library_s_network_follows_float64(name):
    torch.manual_seed(0)
    errors = errors_beside_float64(without_dropout(library_model(name)), (1, 16, 24, 16), threads=2)
    assert errors.pop("gradient") < 0.02  # rounding flips a few ReLUs
    assert max(errors.values()) < 1e-4
