"""Every way of exchanging gradients gives one process's result, on real fleets."""

import json
from collections import defaultdict

import numpy as np
import pytest

from fusefleet.configs.sections.train import AdamW, Sgd
from fusefleet.trainer.plan.buckets import sending_order
from fusefleet.trainer.plan.losses import Objective
from tests.comms.ranks import on_ranks
from tests.kernels.harness import error
from tests.trainer.exchanging import GRAPH, STATE, batch_of, bits, distance, engine_for, interrupted, saved, take
from tests.trainer.plain import joined, plain_step

FANCY = {"optimizer": AdamW(eps=1e-3), "clip_norm": 0.5, "objective": Objective(class_weights=[1, 2, 3, 4, 5])}
WAYS = {
    "plain": {},
    "in turn": {"overlap": False},
    "sharded": {"shard_update": True},
    "bf16": {"compression": "bf16"},
    "int8": {"compression": "int8"},
    "sharded int8": {"shard_update": True, "compression": "int8"},
}


def open_engine(fleet, way, **keys):
    return engine_for(fleet, WAYS[way], **keys)


def train(fleet, way, parts=1, **keys):
    with open_engine(fleet, way, **keys) as engine:
        outcomes = [take(engine, fleet, step, parts, statistics=parts > 1) for step in (1, 2, 3, 4)]
        return [outcome.loss for outcome in outcomes], *saved(engine), outcomes[-1].reports


def mean_gradient(fleet, way):
    """Of 30 steps on one batch with unchanging weights; and the last step's alone."""
    with open_engine(fleet, way, optimizer=Sgd(momentum=0)) as engine:
        gradients = []
        for step in range(1, 31):
            take(engine, fleet, step, lr=0, batch=1)
            gradients.append(saved(engine)[1]["momentum/b.conv.weight"])
        return np.mean(gradients, 0, np.float64), gradients[-1]


def synchronised(fleet):
    """For an uneven batch, and one that only rank 0 has a share of: the loss, the gradients and the statistics."""
    results = {}
    for number in (1, 5):
        with open_engine(fleet, "plain", optimizer=Sgd()) as engine:
            results[number] = take(engine, fleet, 1, batch=number).loss, *saved(engine)
    return results


def drift(fleet):
    with open_engine(fleet, "plain") as engine, pytest.raises(OSError, match="differ") as caught:
        engine.model.parameters.weights[0] += 1e-6 * (fleet.rank == 1)
        take(engine, fleet, 1)
    fleet.wait_for_all()
    return str(caught.value)


def timeline(fleet, way):
    with open_engine(fleet, way, sync_bn=False) as engine:
        engine.start_timeline()
        for step in (1, 3):
            take(engine, fleet, step)
        return engine.end_timeline()


def everything(fleet):
    results = {way: train(fleet, way) for way in WAYS}
    results |= {f"{way}, fancy": train(fleet, way, parts=2, **FANCY) for way in ("plain", "sharded")}
    results |= {
        f"{way}, interrupted": interrupted(open_engine(fleet, way), fleet)
        for way in ("plain", "sharded", "int8", "sharded int8")
    }
    if fleet.size == 3:
        results |= {f"{way}, mean": mean_gradient(fleet, way) for way in ("plain", "bf16", "int8")}
        results |= {f"{way}, timeline": timeline(fleet, way) for way in ("plain", "in turn")} | {"drift": drift(fleet)}
        results["awaits"] = awaits(fleet)
    return results | {"host": fleet.host, "synchronised": synchronised(fleet)}


@pytest.fixture(scope="module")
def alone():
    return {"plain": train(None, "plain"), "fancy": train(None, "plain", parts=2, **FANCY)}


@pytest.fixture(scope="module")
def fleets():
    """MPICH can treat one machine as several hosts: here, one of three ranks and one of two."""
    return {3: on_ranks(3, everything), 5: on_ranks(5, everything, environment={"MPIR_CVAR_NUM_CLIQUES": "2"})}


def test_the_five_ranks_are_on_two_hosts(fleets):
    assert len({results["host"] for results in fleets[5]}) == 2


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_synchronised_bn_gives_the_whole_batch_s_result_with_uneven_and_empty_shares(fleets, ranks):
    if ranks in fleets:
        results = fleets[ranks][0]["synchronised"]
    else:
        results = on_ranks(ranks, synchronised)[0] if ranks > 1 else synchronised(None)
    for number, (loss, state, solver) in results.items():
        right_loss, gradients, values = plain_step(GRAPH, STATE, *batch_of(number))
        assert loss == pytest.approx(right_loss, rel=1e-5)
        assert error(joined(solver, [f"momentum/{name}" for name in gradients]), joined(gradients, gradients)) < 2e-5
        for name in "abc":
            y = values[f"{name}.conv"]
            for moment, right in {"mean": y.mean((0, 1, 2)), "var": y.var((0, 1, 2), ddof=1)}.items():
                key = f"{name}.bn.running_{moment}"
                assert error(state[key], 0.9 * STATE[key] + 0.1 * right) < 1e-5, key


@pytest.mark.parametrize("ranks", [3, 5])
@pytest.mark.parametrize("way", WAYS)
def test_all_ranks_get_one_process_s_result(fleets, alone, ranks, way):
    losses, state, *_ = fleets[ranks][0][way]
    assert all(bits(other[way][1]) == bits(state) for other in fleets[ranks])
    low, high = (1e-5, 0.02) if "compression" in WAYS[way] else (0, 1e-5)
    assert low <= distance(state, alone["plain"][1]) < high
    assert losses == pytest.approx(alone["plain"][0], rel=high)


@pytest.mark.parametrize("ranks", [3, 5])
@pytest.mark.parametrize("way", ["plain", "sharded"])
def test_parts_clipping_class_weights_and_statistics_span_the_fleet(fleets, alone, ranks, way):
    losses, state, solver, reports = fleets[ranks][0][f"{way}, fancy"]
    right_losses, right_state, right_solver, right_reports = alone["fancy"]
    assert losses == pytest.approx(right_losses, rel=1e-4)
    assert distance(state, right_state) < 1e-4
    assert error(joined(solver, right_solver), joined(right_solver, right_solver)) < 1e-4
    for report, right in zip(reports, right_reports, strict=True):
        for name, figures in right.tensors.items():
            assert report.tensors[name] == pytest.approx(figures, rel=1e-3, abs=1e-5), (report.layer, name)


@pytest.mark.parametrize("ranks", [3, 5])
@pytest.mark.parametrize("way", ["plain", "sharded", "int8", "sharded int8"])
def test_a_resume_and_a_skipped_step_change_no_bit(fleets, ranks, way):
    results = fleets[ranks][0]
    assert list(map(bits, results[f"{way}, interrupted"])) == list(map(bits, results[way][1:3]))
    assert ("residual/fc.weight" in results[way][2]) == ("int8" in way)


@pytest.mark.parametrize("way", ["bf16", "int8"])
def test_what_compression_takes_from_one_step_is_given_to_later_ones(fleets, way):
    (right, _), (mean, last) = (fleets[3][0][f"{name}, mean"] for name in ("plain", way))
    assert error(mean, right) < error(last, right) / 10


def test_a_rank_whose_weights_differ_is_named(fleets):
    assert {"weights of rank 1 differ" in results["drift"] for results in fleets[3]} == {True}


def spans(trace, rank=0):
    """By name: (start, end) of each."""
    found, begun = defaultdict(list), {}
    for event in json.loads(json.dumps(trace))["traceEvents"]:
        if event["pid"] == rank and event["ph"] == "X":
            found[event["name"]].append((event["ts"], event["ts"] + event["dur"]))
        elif event["pid"] == rank and event["ph"] == "b":
            begun[event["id2"]["local"]] = event["ts"]
        elif event["pid"] == rank and event["ph"] == "e":
            found[event["name"]].append((begun[event["id2"]["local"]], event["ts"]))
    return found


@pytest.mark.parametrize("rank", [0, 2])
def test_messages_start_during_backward_only_with_overlap(fleets, rank):
    overlapped, in_turn = (spans(fleets[3][0][f"{way}, timeline"], rank) for way in ("plain", "in turn"))
    assert overlapped["gradient 0"][0][0] < overlapped["b.conv weight_gradient"][0][0]
    messages = [own[0] for name, own in in_turn.items() if name.startswith("gradient")]
    assert len(messages) > 5
    assert in_turn["a.conv weight_gradient"][0][1] <= min(messages)[0]
    assert max(end for _, end in messages) <= in_turn["input forward"][1][0]


def test_the_first_layers_chunks_go_ahead_only_while_the_link_is_behind():
    chunks, ready = [[0, 1, 2], [3], [4, 5]], [0, 1, 2]
    assert sending_order(chunks, ready, [0.1] * 6) == [0, 1, 2, 3, 4, 5]
    assert sending_order(chunks, ready, [0.8] * 6) == [0, 1, 3, 4, 5, 2]
    assert sending_order(chunks, ready, [9] * 6) == [0, 4, 5, 3, 1, 2]


def awaits(fleet):
    """What rank 0 does in its second step, while the first one's messages may still be under way."""
    with open_engine(fleet, "plain", sync_bn=False) as engine:
        log, run = [], engine.program.run
        for actions in engine._exchange._before.values():
            for i, action in enumerate(actions):
                if action.func == engine._gradients.await_bucket:
                    members = engine._gradients.buckets[action.args[0]].members
                    actions[i] = lambda action=action, members=members: (log.append(members), action())
        take(engine, fleet, 1)
        log.clear()
        engine.program.run = lambda n, a, b: (log.extend(call.task.layer for call in engine.calls[a:b]), run(n, a, b))
        take(engine, fleet, 3)
        engine.settle()
        return log


def test_each_bucket_is_awaited_just_before_its_layer(fleets):
    log = fleets[3][0]["awaits"]
    awaited = [(members, log[i + 1]) for i, members in enumerate(log) if isinstance(members, tuple)]
    assert len(awaited) >= 3
    assert all(members[-1].rpartition(".")[0] == following for members, following in awaited)


def test_sixteen_ranks_on_four_hosts(alone):
    (_, first, *_), *others = on_ranks(16, train, "plain", environment={"MPIR_CVAR_NUM_CLIQUES": "4"})
    assert distance(first, alone["plain"][1]) < 1e-5
    assert all(bits(state) == bits(first) for _, state, *_ in others)
