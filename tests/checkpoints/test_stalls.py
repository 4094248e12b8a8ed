from dataclasses import replace

import pytest

from fusefleet.run_folder.folder import RankStatus
from fusefleet.run_folder.stalls import PATIENCE_S, StallWatch

LIMIT = 10


class Scene:
    """A fleet whose hosts' clocks are far apart, and a watch over it."""

    def __init__(self, ranks=3, phase="training"):
        self.now = 0.0
        self.watch = StallWatch(LIMIT, ranks, lambda: self.now)
        self.statuses = [RankStatus(rank=r, host="h", pid=r, phase=phase, time=1e6 * r) for r in range(ranks)]

    def play(self, seconds, *parts):
        """Each rank `works`, `waits`, `spins`, is `silent` or is `absent`. Gives the stall, and when it was seen."""
        for second in range(1, int(seconds) + 1):
            self.now += 1
            self.statuses = [
                status
                if part == "silent"
                else replace(
                    status, beat=status.beat + 1, work=status.work + (part == "works"), waiting=part == "waits"
                )
                for status, part in zip(self.statuses, parts, strict=True)
            ]
            if stall := self.watch.look([s for s, part in zip(self.statuses, parts, strict=True) if part != "absent"]):
                return stall, second
        return None


@pytest.mark.parametrize("others", ["waits", "spins"])
def test_a_silent_rank_is_named_even_if_it_stopped_while_waiting(others):
    scene = Scene()
    scene.play(1, "works", "works", "works")
    scene.play(2, others, others, "waits")
    stall, second = scene.play(100, others, others, "silent")
    assert (stall.rank, stall.code, stall.repeats) == (2, "stall", False)
    assert LIMIT - 2 <= second <= LIMIT + 1


@pytest.mark.parametrize(("phase", "allowed"), [("training", LIMIT), ("compiling", PATIENCE_S)])
def test_a_rank_that_lives_but_does_nothing_is_named(phase, allowed):
    stall, second = Scene(phase=phase).play(1000, "waits", "spins", "waits")
    assert (stall.rank, second) == (1, allowed + 2)


def test_waiting_for_a_rank_that_works_is_no_stall_and_does_not_count_later():
    scene = Scene()
    assert scene.play(1000, "waits", "works", "waits") is None
    assert scene.play(LIMIT - 1, "spins", "waits", "waits") is None


def test_time_in_which_the_watcher_was_suspended_does_not_count():
    scene = Scene()
    scene.play(1, "works", "works", "works")
    scene.now += 1e5
    assert scene.play(3, "silent", "silent", "silent") is None
    assert scene.play(100, "works", "works", "works") is None


@pytest.mark.parametrize(("last", "message"), [("waits", "check the network"), ("absent", "rank 2 has stalled")])
def test_there_is_no_endless_wait_when_no_heartbeat_is_to_blame(last, message):
    assert message in Scene().play(1000, "waits", "waits", last)[0].message


def test_a_rank_that_is_done_may_fall_silent():
    scene = Scene(ranks=2)
    scene.statuses[1] = replace(scene.statuses[1], phase="done")
    assert scene.play(1000, "works", "silent") is None
