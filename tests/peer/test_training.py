"""From the same weights and batches, we take PyTorch's steps.

In a deep network rounding flips a few ReLUs, which moves a gradient by some percent. So the ResNets are held tightly
only in their first forward pass, and a small network, where nothing flips, holds the solver and the sharing tightly.
"""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from fusefleet.configs.sections.train import Sgd
from tests.trainer.fleets import SMALL, assert_same_bits, random_run, train_on

pytestmark = pytest.mark.peer


@dataclass(frozen=True)
class Tolerance:
    loss: float
    statistics: float  # like `weights`, relative to the length of a tensor's whole change
    weights: float


EXACT = Tolerance(loss=1e-5, statistics=1e-4, weights=1e-4)
ONE_DEEP_STEP = Tolerance(loss=2e-5, statistics=2e-4, weights=0.05)
DEEP_STEPS = Tolerance(loss=2e-4, statistics=1e-3, weights=0.1)

SGD, NESTEROV = Sgd(weight_decay=0.1), Sgd(momentum=0.8, nesterov=True)
SHARES = {1: [(8,), (8,), (5,)], 2: [(4, 4), (4, 0), (3, 2)], 3: [(4, 4, 3), (2, 2, 0), (0, 4, 2)]}


def cases(ranks):
    shares, resnet20 = SHARES[ranks], {"arch": "resnet20"}
    deep = {"resnet20": random_run(resnet20, 32, shares, lr=0.001, optimizer=SGD)}
    if ranks == 1:
        deep["resnet18"] = random_run({"arch": "resnet18"}, 64, shares, lr=0.0002, optimizer=SGD, threads=2)
    else:
        deep["resnet20, sync"] = random_run(resnet20, 32, shares, lr=0.001, optimizer=SGD, sync_bn=True)
    return {
        "small": (random_run(SMALL, 8, shares, optimizer=SGD), EXACT),
        "small, sync, nesterov": (random_run(SMALL, 8, shares, optimizer=NESTEROV, sync_bn=True), EXACT),
        **{name: (run, DEEP_STEPS) for name, run in deep.items()},
        **{f"{name}, one step": (replace(run, steps=run.steps[:1]), ONE_DEEP_STEP) for name, run in deep.items()},
    }


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{} ranks".format)
def trained(request):
    named = cases(request.param)
    return named, train_on(request.param, {name: run for name, (run, _) in named.items()})


def errors(run, ours, theirs):
    """The worst error of each kind that a Tolerance names."""

    def relative(actual, expected):
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    changes = {name: relative(ours.state[name] - old, theirs.state[name] - old) for name, old in run.state.items()}
    momenta = [relative(ours.momentum[name], expected) for name, expected in theirs.momentum.items()]
    return {
        "loss": np.abs(np.divide(ours.losses, theirs.losses) - 1).max(),
        "statistics": np.max([error for name, error in changes.items() if name not in theirs.momentum]),
        "weights": np.max([changes[name] for name in theirs.momentum] + momenta),
    }


def excess(run, ours, theirs, tolerance):
    return {kind: error for kind, error in errors(run, ours, theirs).items() if not error <= getattr(tolerance, kind)}


def test_losses_weights_and_statistics_match(trained):
    from tests.peer import reference

    named, results = trained
    found = {}
    for name, (run, tolerance) in named.items():
        assert results[name][0].blowup is None, name
        assert_same_bits(results[name])
        found[name] = excess(run, results[name][0], reference.train(run), tolerance)
    assert found == {name: {} for name in named}


SOLVER_FAULTS = [{"weight_decay": 0.0}, {"momentum": 0.5}, {"nesterov": True}]


@pytest.mark.parametrize(
    "fault", [*({"optimizer": SGD.model_copy(update=keys)} for keys in SOLVER_FAULTS), {"sync_bn": True}]
)
def test_the_loosest_tolerance_notices_a_fault(fault):
    from tests.peer import reference

    run, tolerance = cases(2)["resnet20"]
    assert excess(run, reference.train(replace(run, settings=run.settings | fault)), reference.train(run), tolerance)
