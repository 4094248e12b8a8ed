"""Every loss and its gradient against PyTorch in float64, on one rank and on three with uneven shares and parts."""

import numpy as np
import pytest

from tests.comms.ranks import on_ranks
from tests.tasks.objectives import CASES, COUNT, convs, stepped

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.peer


def dice(logits, hot, counted, weights, background):
    chances = (logits.softmax(1) if logits.shape[1] > 1 else logits.sigmoid()) * counted
    losses = 1 - (2 * (chances * hot).sum((2, 3)) + 1e-5) / ((chances + hot).sum((2, 3)) + 1e-5)
    return (losses * weights.flatten())[:, int(not background) :].mean()


def focal(logits, hot, spec, softmax):
    if softmax:
        shares = torch.tensor([1 - spec.alpha] + [spec.alpha] * (logits.shape[1] - 1)).view(-1, 1, 1)
        return -shares * (1 - logits.softmax(1)) ** spec.gamma * logits.log_softmax(1) * hot
    wrong = torch.where(hot > 0, 1 - logits.sigmoid(), logits.sigmoid())
    shares = torch.where(hot > 0, spec.alpha, 1 - spec.alpha)
    return shares * wrong**spec.gamma * F.binary_cross_entropy_with_logits(logits, hot, reduction="none")


def loss_of(case, logits, labels):
    spec, classes = case.spec, logits.shape[1]
    given, positive = (own and torch.tensor(own).double() for own in (case.class_weights, case.positive_weights))
    weights = torch.ones(classes, 1, 1) if given is None or classes == 1 else given.view(-1, 1, 1)
    if labels.is_floating_point():
        counted, hot = ~labels.isnan()[..., None, None], labels.nan_to_num()[..., None, None].double()
    else:
        labels = labels.view(COUNT, *logits.shape[2:])
        counted = (labels >= 0)[:, None].expand_as(logits)
        hot = F.one_hot(labels.clamp(0), max(classes, 2)).permute(0, 3, 1, 2)[:, -classes:].double() * counted
    if spec.name in ("cross_entropy", "dice", "dice_ce"):
        pair = torch.cat([0 * logits, logits], 1) if classes == 1 else logits
        entropy = F.cross_entropy(pair, labels, given, ignore_index=-1, label_smoothing=case.smoothing)
        overlap = spec.name != "cross_entropy" and dice(logits, hot, counted, weights, spec.background)
        return entropy * (spec.name != "dice") + overlap
    if spec.name == "bce":
        soft, positive = (
            hot * (1 - case.smoothing) + case.smoothing / 2,
            None if positive is None else positive.view(-1, 1, 1),
        )
        each = F.binary_cross_entropy_with_logits(logits, soft, pos_weight=positive, reduction="none")
    elif spec.name == "focal":
        each = focal(logits, hot, spec, not case.sigmoid)
    else:
        distance, keys = getattr(F, f"{spec.name}_loss"), spec.model_dump(exclude={"name"})
        each = distance(logits.sigmoid() if case.sigmoid else logits, hot, reduction="none", **keys)
    return (each * weights)[counted].mean()


def expected(case):
    state, images, labels = case.inputs()
    tensors = {name: torch.tensor(value).double().requires_grad_() for name, value in state.items()}
    images, labels, loss = torch.tensor(images).double().permute(0, 3, 1, 2), torch.tensor(labels), 0
    for node, output in zip(convs(case.graph), case.graph.outputs, strict=True):
        logits = F.conv2d(images, tensors[node.weight], tensors[node.bias], node.stride)
        own = labels[:, ::2, ::2].contiguous() if node.stride == (2, 2) else labels
        loss = loss + output.loss_weight * loss_of(case, logits, own)
    loss.backward()
    return loss.item(), {name: tensor.grad.numpy() for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def results():
    uneven = [[(0, 1), (2,), ()], [(3,), (4, 5), (6,)]]
    return stepped(None, [[range(COUNT)]]), on_ranks(3, stepped, uneven)[2]


@pytest.mark.parametrize("name", CASES)
def test_a_loss_and_its_gradient(results, name):
    right_loss, right = expected(CASES[name])
    tolerance = 0.02 if CASES[name].precision == "bf16" else 2e-5
    for loss, gradients in (own[name] for own in results):
        assert loss == pytest.approx(right_loss, rel=tolerance)
        for key, gradient in right.items():
            assert np.abs(gradients[key] - gradient).max() < tolerance * np.abs(gradient).max(), key


@pytest.mark.long
def test_these_formulas_are_monai_s():
    losses = pytest.importorskip("monai.losses")
    torch.manual_seed(0)
    logits, labels = torch.randn(COUNT, 4, 6, 5).double(), torch.randint(3, (COUNT, 6, 5))
    weights, common = torch.tensor(CASES["focal"].class_weights).double(), {"to_onehot_y": True}
    theirs = {
        "dice": losses.DiceLoss(softmax=True, **common),
        "dice_ce": losses.DiceCELoss(False, softmax=True, weight=weights, **common),
        "focal": losses.FocalLoss(gamma=1.5, alpha=0.25, weight=weights, use_softmax=True, **common),
    }
    for name, loss in theirs.items():
        assert loss_of(CASES[name], logits, labels).item() == pytest.approx(loss(logits, labels[:, None]).item()), name
    one = losses.DiceCELoss(sigmoid=True)(logits[:, :1], (labels > 0)[:, None].double())
    assert loss_of(CASES["one logit, dice_ce"], logits[:, :1], (labels > 0).long()).item() == pytest.approx(one.item())
    logits, flags = logits[:, :, :1, :1], (logits[:, :, 1, 1] > 0).double()
    sigmoid = losses.FocalLoss(alpha=0.25)(logits, flags[..., None, None])
    assert loss_of(CASES["sigmoid focal"], logits, flags).item() == pytest.approx(sigmoid.item())
