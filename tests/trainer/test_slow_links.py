"""Local steps and PowerSGD follow their papers in float64, on one host and on two, and resume exactly."""

import numpy as np
import pytest

from fusefleet.comms import low_rank
from fusefleet.configs.sections.train import Lamb, Sgd
from fusefleet.trainer.engine import BlowUp
from tests.comms.ranks import on_ranks
from tests.kernels import reference
from tests.kernels.harness import error
from tests.trainer.exchanging import GRAPH, STATE, batch_of, bits, distance, engine_for, interrupted, saved, take
from tests.trainer.plain import plain_step

STEPS, WARMUP = 7, 2
LOCAL, POWER = {"local_steps": 3}, {"compression": "powersgd", "powersgd_rank": 2}
WAYS = {
    "local": (LOCAL, {"sync_bn": False}),
    "local, clipped": (LOCAL | {"overlap": False}, {"sync_bn": False, "clip_norm": 0.5}),
    "local, lamb": (LOCAL, {"sync_bn": False, "optimizer": Lamb(weight_decay=0.01)}),
    "powersgd": (POWER, {}),
    "plain": ({}, {}),
}
MATRICES = ["a.conv.weight", "b.conv.weight", "c.conv.weight"]  # `fc.weight` is too small to gain by factors


def open_engine(fleet, way, **changes):
    comms, keys = WAYS[way]
    return engine_for(fleet, comms, **{"comms_warmup": WARMUP} | keys | changes)


def train(fleet, way, steps=range(1, STEPS + 1), start=None, looks=False, **changes):
    """The checkpoint after each step, or only after the last."""
    with open_engine(fleet, way, **changes) as engine:
        if start:
            engine.load(*(start if fleet.rank == 0 else [None]))
        seen = {}
        for step in steps:
            take(engine, fleet, step)
            if looks:
                seen[step] = saved(engine)
                engine.images[:], engine.labels[:] = 1, 0
                seen[step, "logits"] = engine.evaluate(1).logits.copy()
        return seen if looks else saved(engine)


def messages(fleet):
    with open_engine(fleet, "local") as engine:
        kinds = []
        for step in range(1, 9):
            engine.start_timeline()
            take(engine, fleet, step)
            events = engine.end_timeline()["traceEvents"]
            kinds.append({event["name"].split()[0] for event in events if event.get("cat") == "message"})
        return kinds


def overflow(fleet):
    """An error that is finite on each rank, but whose factors are not. Then training starts over."""
    with open_engine(fleet, "powersgd") as engine:
        for step in (1, 2):
            take(engine, fleet, step)
        state, solver = saved(engine)
        huge = {name: np.full_like(own, 3e38) for name, own in solver.items() if name.startswith("powersgd/error/b")}
        engine.load(*([state, solver | huge] if fleet.rank == 0 else [None]))
        take(engine, fleet, 3)
        with pytest.raises(BlowUp) as caught:
            take(engine, fleet, 4)
        engine.load(*([state, solver] if fleet.rank == 0 else [None]))
        for step in range(3, STEPS + 1):
            take(engine, fleet, step)
        return (caught.value.step, caught.value.layer, caught.value.phase), saved(engine)


def everything(fleet, earlier=None):
    results = {way: train(fleet, way) for way in WAYS if way != "plain"}
    for way in ("local", "powersgd"):
        results[way, "watched"] = train(fleet, way, looks=True)
        for step in (1, 3, 5):  # in the warm-up, between two averages, and just after one
            results[way, step] = interrupted(open_engine(fleet, way), fleet, step, STEPS)
        if earlier:
            results[way, "moved"] = train(fleet, way, range(5, STEPS + 1), earlier[way])
    start = results["local", "watched"][4]
    results["longer warm-up"] = train(fleet, "local", range(5, STEPS + 1), start, comms_warmup=STEPS)
    results["plain"] = train(fleet, "plain", range(1, WARMUP + 1))
    return results | {"messages": messages(fleet), "overflow": overflow(fleet)}


@pytest.fixture(scope="module")
def fleets():
    """The four ranks are on two hosts, and also go on from the checkpoints of the two."""
    two = on_ranks(2, everything)
    earlier = {way: two[0][way, "watched"][4] for way in ("local", "powersgd")}
    return {2: two, 4: on_ranks(4, everything, earlier, environment={"MPIR_CVAR_NUM_CLIQUES": "2"})}


def all_bits(checkpoint):
    return list(map(bits, checkpoint))


def mean(states):
    return {name: np.mean([state[name] for state in states], 0) for name in states[0]}


def post_local(ranks, steps, warmup=WARMUP, start=(STATE, {}), optimizer=Sgd(), clip_norm=np.inf, sync_bn=False):  # noqa: B008
    """Lin et al.'s algorithm. Each rank's weights, with its BN layers seeing only its own share."""
    states, apart = [{name: start[0][name] for name in STATE} for _ in range(ranks)], 0
    solvers = [{name: [start[1].get(f"momentum/{name}", 0), 0] for name in STATE} for _ in range(ranks)]
    for step in steps:
        (images, labels), gradients = batch_of(step), []
        for state, mine in zip(states, np.array_split(np.arange(len(labels)), ranks), strict=True):
            share = mine if len(mine) else [0]
            own = plain_step(GRAPH, state, images[share], labels[share])[1]
            gradients.append({name: value * len(mine) * ranks / len(labels) for name, value in own.items()})
        gradients = gradients if step > warmup else [mean(gradients)] * ranks
        for state, solver, own in zip(states, solvers, gradients, strict=True):
            scale = min(clip_norm / (np.sqrt(sum((value**2).sum() for value in own.values())) + 1e-6), 1)
            for name, value in own.items():
                if optimizer.name == "lamb":
                    new = reference.lamb(state[name], value * scale, *solver[name], 0.05, 0.01, step, True)
                else:
                    new = reference.sgd(state[name], value * scale, np.array(solver[name][0]), 0.05, 0.9, 0.01, False)
                state[name], *solver[name] = new
        apart += step > warmup
        if apart == 3:
            states, apart = [mean(states) for _ in range(ranks)], 0
    return states


def learned(state, like):
    """Its weights, with the running statistics of `like`, of which the references know nothing."""
    return {name: like[name] if "running" in name else state[name] for name in STATE}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("way", ["local", "local, clipped", "local, lamb"])
def test_each_rank_follows_post_local_sgd_and_the_model_is_their_mean(fleets, ranks, way):
    (state, solver), right = fleets[ranks][0][way], post_local(ranks, range(1, STEPS + 1), **WAYS[way][1])
    for rank, own in enumerate(right):
        got = {name: solver.get(f"local/weights/{name}", [None] * ranks)[rank] for name in STATE}
        assert distance(learned(got, STATE), own) < 1e-3
    assert distance(learned(state, STATE), mean(right)) < 1e-3 < distance(right[0], mean(right)) / 10
    assert all(bits(other[way][0]) == bits(state) for other in fleets[ranks])
    assert error(solver["momentum/fc.weight"], solver["local/momentum/fc.weight"].mean(0)) < 1e-6


@pytest.mark.parametrize("ranks", [2, 4])
def test_after_the_warm_up_only_weights_travel_and_only_at_every_third_step(fleets, ranks):
    assert fleets[ranks][0]["messages"] == [{"gradient"}] * 2 + [set(), set(), {"weights"}] * 2


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("way", ["local", "powersgd"])
def test_evaluations_resumes_and_skipped_steps_change_no_bit(fleets, ranks, way):
    results = fleets[ranks][0]
    for other in (results[way, "watched"][STEPS], *(results[way, step] for step in (1, 3, 5))):
        assert all_bits(other) == all_bits(results[way])


def test_every_rank_evaluates_the_mean(fleets):
    for step in (4, 5):
        state = fleets[4][0]["local", "watched"][step][0]
        right = plain_step(GRAPH, state, np.ones((1, 4, 4, 3)), np.zeros(1, int), training=False)[2]["fc"]
        assert all(error(own["local", "watched"][step, "logits"], right) < 1e-5 for own in fleets[4])


def test_another_fleet_or_a_longer_warm_up_goes_on_from_the_mean(fleets):
    start, steps = fleets[2][0]["local", "watched"][4], range(5, STEPS + 1)
    moved, warming = fleets[4][0]["local", "moved"][0], fleets[2][0]["longer warm-up"][0]
    assert distance(learned(moved, STATE), learned(mean(post_local(4, steps, start=start)), STATE)) < 1e-3
    assert distance(learned(warming, STATE), learned(post_local(2, steps, STEPS, start)[0], STATE)) < 1e-3


def as_matrix(tensor):
    """[filters, rows], with the rows in the order of a stored factor."""
    return tensor.transpose(0, 2, 3, 1).reshape(len(tensor), -1)


@pytest.mark.parametrize("ranks", [2, 4])
def test_each_step_is_powersgd_s_with_error_feedback_and_a_warm_start(fleets, ranks):
    seen = fleets[ranks][0]["powersgd", "watched"]
    for step in range(WARMUP + 2, STEPS + 1):
        (state, before), after = seen[step - 1], seen[step][1]
        for name, gradient in plain_step(GRAPH, state, *batch_of(step))[1].items():
            used = after[f"momentum/{name}"] - 0.9 * before[f"momentum/{name}"] - 0.01 * state[name]
            if name not in MATRICES:
                assert error(used, gradient) < 1e-4, name
                continue
            matrix = as_matrix(gradient + before[f"powersgd/error/{name}"].sum(0))
            p = np.linalg.qr(matrix @ before[f"powersgd/factor/{name}"].T)[0]
            q, factor = matrix.T @ p, after[f"powersgd/factor/{name}"]
            assert error(as_matrix(used), p @ q.T) < 1e-4, name
            assert error(as_matrix(after[f"powersgd/error/{name}"].sum(0)), matrix - p @ q.T) < 1e-4, name
            assert error(factor.T @ factor @ q, q) < 1e-4, name
    assert all(bits(other["powersgd"][0]) == bits(seen[STEPS][0]) for other in fleets[ranks])


def test_powersgd_begins_after_its_warm_up(fleets):
    seen, state = fleets[2][0]["powersgd", "watched"], fleets[2][0]["plain"][0]
    assert bits(seen[WARMUP][0]) == bits(state)
    assert [seen[step][1]["powersgd/error/b.conv.weight"].any() for step in (WARMUP, WARMUP + 1)] == [False, True]


def test_powersgd_gives_the_same_result_on_any_fleet_and_across_a_change_of_fleet(fleets):
    for other in (fleets[4][0]["powersgd"], fleets[4][0]["powersgd", "moved"]):
        assert distance(other[0], fleets[2][0]["powersgd"][0]) < 1e-4


@pytest.mark.parametrize("ranks", [2, 4])
def test_factors_that_overflow_are_caught_and_leave_no_trace_after_a_rollback(fleets, ranks):
    assert {own["overflow"][0] for own in fleets[ranks]} == {(3, "b.conv", "reduce")}
    assert all_bits(fleets[ranks][0]["overflow"][1]) == all_bits(fleets[ranks][0]["powersgd"])


def test_vectors_that_add_no_direction_become_zeros_at_any_scale():
    for scale in (1e-30, 1, 1e30):
        vectors = np.float32(scale) * np.array([[3, 4, 0], [0, 0, 0], [6, 8, 0], [3, 4, 1]], np.float32)
        low_rank.orthonormalise(vectors)
        assert np.allclose(vectors, [[0.6, 0.8, 0], [0, 0, 0], [0, 0, 0], [0, 0, 1]], atol=1e-6)
