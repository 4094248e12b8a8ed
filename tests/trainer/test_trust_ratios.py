"""LARS and LAMB follow their papers' formulas in float64, alone and on a fleet."""

import numpy as np
import pytest

from fusefleet.configs.sections.train import Lamb, Lars
from tests.comms.ranks import on_ranks
from tests.kernels import reference
from tests.kernels.harness import error
from tests.trainer.exchanging import batch_of, bits, engine_for, interrupted, saved, take
from tests.trainer.plain import HEAD, conv, make_graph, plain_step, random_state

# The weights of `b` fill more than one block of the norms' kernel.
LAYERS = [conv("a", "conv_bn", filters=16, relu=True), conv("b", "conv_bn", filters=63, relu=True), *HEAD]
GRAPH = make_graph({"layers": LAYERS, "multipliers": {"layers": "fc", "lr_mult": 2, "decay_mult": 0.5}}, (3, 4, 4))
STATE = random_state(GRAPH, np.random.default_rng(0)) | {"fc.bias": np.zeros(5, np.float32)}
CASES = {
    "lars": {"optimizer": Lars(weight_decay=0.1)},
    "lamb": {"optimizer": Lamb(weight_decay=0.1)},
    "lars, clipped": {"optimizer": Lars(weight_decay=0.1, adapt_vectors=False), "clip_norm": 0.3},
    "lamb, clipped": {"optimizer": Lamb(weight_decay=0.1, adapt_vectors=False), "clip_norm": 0.3},
}
WAYS = {"plain": {}, "sharded": {"shard_update": True}}


def by_the_paper(optimizer, clip_norm=np.inf):
    state, averages = dict(STATE), {}
    for step in (1, 2, 3, 4):
        gradients = plain_step(GRAPH, state, *batch_of(step))[1]
        scale = min(clip_norm / np.sqrt(sum((gradient**2).sum() for gradient in gradients.values())), 1)
        for name, gradient in gradients.items():
            rate, decay = (0.1, 0.05) if name.startswith("fc") else (0.05, 0.1)
            adapts = optimizer.adapt_vectors or gradient.ndim > 1
            if optimizer.name == "lars":
                new = reference.lars(state[name], gradient * scale, *averages.get(name, [0]), rate, decay, adapts)
            else:
                before = averages.get(name, [0, 0])
                new = reference.lamb(state[name], gradient * scale, *before, rate, decay, step, adapts)
            state[name], *averages[name] = new
    return state, averages


def everything(fleet):
    results = {}
    for way, comms in WAYS.items() if fleet else [("alone", {})]:
        for case, keys in CASES.items():
            with engine_for(fleet, comms, GRAPH, STATE, **keys) as engine:
                for step in (1, 2, 3, 4):
                    take(engine, fleet, step)
                results[way, case] = saved(engine)
            if "clip_norm" not in keys:
                results[way, case, "resumed"] = interrupted(engine_for(fleet, comms, GRAPH, STATE, **keys), fleet)
    return results


@pytest.fixture(scope="module")
def ranks():
    alone = everything(None)
    return [alone | own for own in on_ranks(3, everything)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", ["alone", *WAYS])
def test_each_tensor_moves_as_the_paper_says(ranks, way, case):
    (state, solver), (right, averages) = ranks[0][way, case], by_the_paper(**CASES[case])
    for name, own in averages.items():
        moved = right[name] - STATE[name]
        assert np.abs(state[name] - right[name]).max() < 3e-7 + 2e-3 * np.abs(moved).max(), name
        for kind, average in zip(("momentum", "variance"), own, strict=False):
            assert error(solver[f"{kind}/{name}"], average) < 2e-4, (kind, name)
    assert all(bits(other[way, case][0]) == bits(state) for other in ranks)


@pytest.mark.parametrize("case", ["lars", "lamb"])
@pytest.mark.parametrize("way", ["alone", *WAYS])
def test_a_resume_and_a_skipped_step_change_no_bit(ranks, way, case):
    assert list(map(bits, ranks[0][way, case, "resumed"])) == list(map(bits, ranks[0][way, case]))
