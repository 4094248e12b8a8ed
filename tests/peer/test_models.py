"""The built-in models follow their PyTorch twins for three steps. `test_training` has resnet20 and resnet18.

Rounding flips a few ReLUs, which moves a deep network's gradient by some percent. So the rate is small, and the losses
and running statistics, which are held tightly, would show any fault in the structure.
"""

import shutil
from dataclasses import replace

import pytest

from fusefleet.configs.models import builtin_layers
from tests.peer.jobs import CLASSES, Job, excess, run_ours, run_theirs

pytestmark = pytest.mark.peer

TOLERANCES = {"loss": 2e-4, "statistics": 1e-3, "weights": 0.08}
LR = 2e-4
# A random network magnifies each rounding from layer to layer, unless its residual branches are quiet, as in a trained
# one, or its ReLUs are mostly open.
QUIET = (0.14, 0.26)
RANGES = {"resnet34": {"bn2.weight": QUIET}, "mobilenet_v2": {"conv.3.weight": QUIET, ".1.bias": (1.0, 1.6)}}


def job_for(arch):
    job = Job(
        {"arch": arch},
        (64, 64),  # with the batch and the threads, as in `test_training`, whose kernels resnet34 shares
        {"optimizer": {"name": "sgd", "lr": LR, "weight_decay": 0.1}},
        threads=2,
        ranges=RANGES.get(arch, {"bn3.weight": QUIET}),
        optimizer=lambda optim, model: optim.SGD(model.parameters(), LR, 0.9, weight_decay=0.1),
    )
    if arch == "unet":
        return replace(job, size=(29, 32), per_pixel=True)
    if arch == "mobilenet_v2":  # No two libraries drop the same values.
        layers = [layer.model_dump(mode="json") for layer in builtin_layers(arch)]
        assert layers[-2]["rate"] == twin(arch).classifier[0].p
        layers[-2]["rate"] = 0
        return replace(job, model={"layers": layers}, prepare=lambda model: model.classifier[0].eval())
    return job


def twin(arch):
    from fusefleet.pytorch.peer_models import build

    return build(arch, 3, CLASSES)


def swap_the_skip(model):
    model.decoder[0].register_forward_pre_hook(lambda _, x: x[0].roll(32, 1))


def lose_a_little_gradient(model):
    """Of what one deep layer passes back, which changes no forward pass until the weights have moved."""
    layer = model.features[14] if hasattr(model, "features") else model.layer4[1]
    layer.register_forward_pre_hook(lambda _, x: 0.85 * x[0] + 0.15 * x[0].detach())


FAULTS = {"resnext50_32x4d": lose_a_little_gradient, "mobilenet_v2": lose_a_little_gradient, "unet": swap_the_skip}


DEEP = [pytest.param(arch, marks=pytest.mark.long) for arch in ("resnet34", "resnet50", "resnet101", "resnext50_32x4d")]


@pytest.mark.parametrize("arch", ["mobilenet_v2", "unet", *DEEP])
def test_steps_are_pytorchs(tmp_path, arch):
    job = job_for(arch)
    ours = run_ours(tmp_path, {arch: job})(arch)
    shutil.rmtree(tmp_path)  # up to a gigabyte
    assert excess(job, ours, run_theirs(job, twin(arch), "float32"), **TOLERANCES) == {}
    if arch in FAULTS:
        FAULTS[arch](faulty := twin(arch))
        assert "weights" in excess(job, ours, run_theirs(job, faulty, "float32"), **TOLERANCES)
