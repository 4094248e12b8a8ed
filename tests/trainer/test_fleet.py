"""What a step means when ranks share it."""

from dataclasses import replace

import numpy as np
import pytest

from fusefleet.configs.sections.train import Sgd
from tests.trainer.fleets import SMALL, Run, assert_same_bits, random_run, scalars, train, train_on

FC = {"name": "fc", "op": "linear", "features": "classes", "bias": False}
FIRST_LOGIT = {"fc.weight": np.array([[1], [0]], np.float32)}  # the logits are (x, 0)
UNEVEN = {2: [(3, 2), (4, 0), (1, 4)], 3: [(4, 4, 3), (1, 1, 0), (0, 4, 1)]}


def normalising(step, sync):
    state = {f"bn.{part}": np.ones(1, np.float32) for part in ("weight", "running_var")}
    state |= {f"bn.{part}": np.zeros(1, np.float32) for part in ("bias", "running_mean")}
    state |= {"bn.num_batches_tracked": np.array(0)} | FIRST_LOGIT
    return Run({"layers": [{"name": "bn", "op": "batch_norm"}, FC]}, 2, state, [step], {"sync_bn": sync})


def alone(run):
    return replace(run, steps=[replace(step, shares=(len(step.labels),)) for step in run.steps])


def small_runs(ranks):
    return {
        "own": random_run(SMALL, 8, UNEVEN[ranks], optimizer=Sgd(weight_decay=0.1)),
        "sync": random_run(SMALL, 8, UNEVEN[ranks], optimizer=Sgd(weight_decay=0.1), sync_bn=True),
        "one busy rank": random_run(SMALL, 8, [(0,) * (ranks - 1) + (4,)] * 2),
    }


def known_runs():
    three_and_one = scalars([1, 2, 3, 10], [1, 1, 1, 1], (3, 1))
    return {
        "linear": Run({"layers": [FC]}, 2, FIRST_LOGIT, [three_and_one]),
        "bn sync": normalising(three_and_one, sync=True),
        "bn own": normalising(three_and_one, sync=False),
        "bn one value": normalising(scalars([5], [1], (1, 0)), sync=False),
    }


@pytest.fixture(scope="module")
def pair():
    return train_on(2, known_runs() | small_runs(2))


@pytest.fixture(scope="module", params=[2, 3])
def fleet(request, pair):
    """The small network's results on each rank, and on a single process that takes whole batches."""
    runs = small_runs(request.param)
    single = {name: [train(None, alone(run))] for name, run in runs.items()}
    return pair if request.param == 2 else train_on(request.param, runs), single


def mean_loss(first_logits):
    """With logits (x, 0) and the label 1."""
    return np.logaddexp(first_logits, 0).mean()


def test_the_gradient_is_the_mean_over_samples_not_over_ranks(pair):
    x = np.array([1.0, 2, 3, 10])
    gradient = (x / (1 + np.exp(-x))).mean()
    for result in pair["linear"]:
        assert result.losses == pytest.approx([mean_loss(x)], rel=1e-5)
        assert result.state["fc.weight"].ravel() == pytest.approx([1 - 0.1 * gradient, 0.1 * gradient], rel=1e-5)


def test_synchronised_bn_normalises_with_the_global_batch(pair):
    normalised = (np.array([1, 2, 3, 10]) - 4) / np.sqrt(12.5 + 1e-5)
    assert pair["bn sync"][0].losses == pytest.approx([mean_loss(normalised)], rel=1e-5)


def test_unsynchronised_bn_normalises_each_share_and_turns_a_lone_value_into_beta(pair):
    normalised = np.array([-1, 0, 1, 0]) / np.sqrt(2 / 3 + 1e-5)
    assert pair["bn own"][0].losses == pytest.approx([mean_loss(normalised)], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "mean", "variance"), [("bn sync", 0.4, 2.56667), ("bn own", 0.4, 2.56667), ("bn one value", 0.5, 1)]
)
def test_running_statistics_take_the_global_batch(pair, name, mean, variance):
    for result in pair[name]:
        assert result.state["bn.running_mean"] == pytest.approx([mean], rel=1e-5)
        assert result.state["bn.running_var"] == pytest.approx([variance], rel=1e-5)
        assert result.state["bn.num_batches_tracked"] == 1


@pytest.mark.parametrize("name", ["own", "sync"])
def test_all_ranks_hold_the_same_bits(fleet, name):
    shared, _ = fleet
    assert [result.blowup for result in shared[name]] == [None] * len(shared[name])
    assert_same_bits(shared[name])


@pytest.mark.parametrize("name", ["sync", "one busy rank"])
def test_the_fleet_matches_one_process(fleet, name):
    shared, single = (results[name][0] for results in fleet)
    assert shared.losses == pytest.approx(single.losses, rel=1e-5)
    for tensor, expected in single.state.items():
        np.testing.assert_allclose(shared.state[tensor], expected, rtol=1e-4, atol=1e-5, err_msg=tensor)


def test_without_sync_it_does_not(fleet):
    shared, single = (results["own"][0] for results in fleet)
    assert shared.losses[0] != pytest.approx(single.losses[0], rel=1e-3)
