"""When a step's allreduces start and when they are awaited, among its calls."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from fusefleet.trainer.engine import Engine, Settings
from tests.trainer.plain import HEAD, conv, fill, make_graph, random_state


class Recorder:
    """Stands where a fleet of two would, with a partner whose sums are all zero."""

    size = 2

    def __init__(self):
        self.log, self.polls = [], 0
        self._hook = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(self._poll)
        self.progress = ctypes.cast(self._hook, ctypes.c_void_p).value, 0, 0, 0

    def _poll(self, *_):
        self.polls += 1

    def broadcast(self, array):
        pass

    def sum(self, array):
        self.log.append(("verdict", None))

    def start_sum(self, array):
        kind = "moments" if array.dtype == np.float64 else "gradient"
        self.log.append((f"start {kind}", (array, array.copy())))
        return SimpleNamespace(wait=lambda: self.log.append((f"await {kind}", array)))


@pytest.fixture(scope="module")
def second_step():
    graph = make_graph({"layers": [*(conv(name, "conv_bn", filters=32, relu=True) for name in "abcd"), *HEAD]})
    rng, fleet = np.random.default_rng(0), Recorder()
    with Engine(graph, Settings(4, reproducible=True), fleet) as engine:
        run = engine.program.run

        def recorded(count, start, stop):
            fleet.log += [(call.task.phase, call.task.layer) for call in engine.calls[start:stop]]
            run(count, start, stop)

        engine.program.run = recorded
        engine.load(random_state(graph, rng))
        for step in (1, 2):
            fleet.log = []
            fill(engine, rng, 4)
            engine.step(step, 4, 4, 0.1)
    return fleet


def places(fleet, what):
    return [index for index, (kind, _) in enumerate(fleet.log) if kind == what]


def test_buckets_start_during_the_pass_that_makes_them(second_step):
    gradients = places(second_step, "start gradient")
    assert len(gradients) > 2
    assert gradients[1] < places(second_step, "backward")[-1]
    assert places(second_step, "start moments")[0] < places(second_step, "forward")[-1]
    assert second_step.polls


def test_a_bucket_is_whole_when_it_starts(second_step):
    for index in places(second_step, "start gradient") + places(second_step, "start moments"):
        now, then = second_step.log[index][1]
        np.testing.assert_array_equal(now, then)


def test_a_gradient_is_awaited_only_when_the_next_forward_pass_needs_it(second_step):
    awaited, forward = places(second_step, "await gradient"), places(second_step, "forward")
    assert len(awaited) == len(places(second_step, "start gradient"))
    assert awaited[0] < places(second_step, "update")[0]
    assert second_step.log.index(("forward", "b.conv")) < awaited[-1] < forward[-1]
