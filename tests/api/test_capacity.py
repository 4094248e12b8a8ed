"""Fleets on machines other than this one."""

import pytest

from fusefleet.api.limits import Limits
from fusefleet.api.scheduling.capacity import Capacity
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.system.topology import Topology, read_memory
from tests.api.harness import tiny_spec

# Two sockets of four cores; CPU n + 8 is the sibling of CPU n.
SOCKETS = tuple(tuple((core, core + 8) for core in range(first, first + 4)) for first in (0, 4))
MEMORY = 64 << 30


def size(capacity, **fleet):
    return capacity.size(validate_spec(tiny_spec(fleet=fleet, train={"batch_size": 128})))


def test_auto_fills_the_machine_within_the_limit():
    assert size(Capacity(Topology(SOCKETS), MEMORY)) == (2, 4)
    assert size(Capacity(Topology(SOCKETS), MEMORY, max_ranks=1)) == (1, 8)


def test_more_ranks_than_cores_need_the_operators_leave():
    with pytest.raises(InputError, match=r"9 ranks .* limit is 8, on 8 usable"):
        size(Capacity(Topology(SOCKETS), MEMORY), ranks=9)
    assert size(Capacity(Topology(SOCKETS), MEMORY, max_ranks=9), ranks=9) == (9, 1)


def test_fleets_get_whole_cores_that_no_other_has():
    capacity = Capacity(Topology(SOCKETS), MEMORY)
    first = capacity.place(3, busy=())
    assert first == (0, 1, 2, 8, 9, 10)
    assert capacity.place(2, busy=first) == (3, 4, 11, 12)
    assert capacity.place(6, busy=first) is None


def test_a_fleet_larger_than_the_machine_runs_alone():
    capacity = Capacity(Topology(SOCKETS), MEMORY)
    assert capacity.place(20, busy=()) == tuple(range(16))
    assert capacity.place(20, busy=(7,)) is None


def test_under_a_quota_fleets_share_out_the_whole_machine():
    capacity = Capacity(Topology(SOCKETS, quota=2.0), MEMORY)
    first = capacity.place(1, busy=())
    second = capacity.place(1, busy=first)
    assert sorted(first + second) == list(range(16))
    assert capacity.place(1, busy=first + second) is None


def test_the_operator_can_lower_the_limits_but_not_raise_them():
    small, large = (Capacity.of_this_machine(Limits(cores=n, memory=f"{n}GiB")) for n in (1, 10**6))
    assert (small.topology.usable_cores, small.memory) == (1, 1 << 30)
    assert large.topology.usable_cores == Capacity.of_this_machine(Limits()).topology.usable_cores
    assert large.memory == pytest.approx(0.95 * read_memory())


@pytest.mark.parametrize(
    ("cgroup", "folder", "name"), [("0::/a/b", "", "memory.max"), ("4:memory:/a/b", "memory", "memory.limit_in_bytes")]
)
def test_memory_follows_the_tightest_cgroup_above(tmp_path, cgroup, folder, name):
    files = {"proc/self/cgroup": cgroup, f"sys/fs/cgroup/{folder}/a/{name}": "1048576"}
    for path, text in (files | {f"sys/fs/cgroup/{folder}/a/b/{name}": "max"}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert read_memory(tmp_path) == 1 << 20
