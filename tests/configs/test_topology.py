import math
import os

import pytest

from fusefleet.system.topology import Placement, place_rank, read_topology, resolve_fleet


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def machine(root, nodes=1, l3s=1, cores=4, smt=1):
    """A fake /sys with `l3s` caches to a node and `cores` to a cache, siblings numbered last as on x86."""
    total = nodes * l3s * cores
    for cpu in range(total * smt):
        core, folder = cpu % total, f"sys/devices/system/cpu/cpu{cpu}"
        first = core - core % cores
        files = {
            f"node{core // (l3s * cores)}/cpulist": "",
            "topology/thread_siblings_list": ",".join(str(core + n * total) for n in range(smt)),
            "cache/index2/level": 2,
            "cache/index2/shared_cpu_list": core,
            "cache/index3/level": 3,
            "cache/index3/shared_cpu_list": f"{first}-{first + cores - 1}",
        }
        write(root / folder, files)
    return range(total * smt)


def limit(root, cpus):
    write(root, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{int(cpus * 100000)} 100000"})


def place_all(root, masks, threads="auto"):
    return [place_rank(read_topology(mask, root), masks, rank, threads) for rank, mask in enumerate(masks)]


def test_this_machine_follows_the_affinity_mask():
    assert read_topology().cpus == sorted(os.sched_getaffinity(0))


def test_cores_are_grouped_by_node_and_cache(tmp_path):
    topology = read_topology(machine(tmp_path, nodes=2, cores=2, smt=2), tmp_path)
    assert topology.domains == (((0, 4), (1, 5)), ((2, 6), (3, 7)))
    assert topology.usable_cores == 4


def test_without_sysfs_every_cpu_is_a_core(tmp_path):
    topology = read_topology({0, 3}, tmp_path)
    assert (topology.domains, topology.quota) == ((((0,), (3,)),), math.inf)


@pytest.mark.parametrize(
    ("cgroup", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("3:cpu,cpuacct:/j", {"cpu,cpuacct/j/cpu.cfs_quota_us": 100000, "cpu,cpuacct/j/cpu.cfs_period_us": 50000}, 2),
        ("3:cpu:/docker/unseen", {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ("3:cpu:/\n2:cpuset:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, math.inf),
    ],
)
def test_quota(tmp_path, cgroup, files, quota):
    write(tmp_path, {"proc/self/cgroup": cgroup})
    write(tmp_path / "sys/fs/cgroup", files)
    assert read_topology({0}, tmp_path).quota == quota


@pytest.mark.parametrize(
    ("ranks", "threads", "batch", "expected"),
    [
        ("auto", "auto", 256, (8, 4)),
        ("auto", "auto", 127, (4, 8)),  # 7 ranks would have enough samples, but would cut caches in two
        ("auto", "auto", 8, (1, 32)),
        ("auto", 16, 256, (2, 16)),
        (3, "auto", 8, (3, 10)),
        (64, "auto", 8, (64, 1)),
        (5, 7, 8, (5, 7)),
    ],
)
def test_resolve_fleet(tmp_path, ranks, threads, batch, expected):
    topology = read_topology(machine(tmp_path, nodes=2, l3s=4, cores=4, smt=2), tmp_path)
    assert resolve_fleet(ranks, threads, batch, topology) == expected


@pytest.mark.parametrize(("quota", "expected"), [(0.5, (1, 1)), (3.5, (1, 3)), (8, (2, 4))])
def test_a_quota_shrinks_the_fleet(tmp_path, quota, expected):
    mask = machine(tmp_path, l3s=8)
    limit(tmp_path, quota)
    assert resolve_fleet("auto", "auto", 256, read_topology(mask, tmp_path)) == expected


def test_ranks_divide_a_mask_that_they_inherit(tmp_path):
    mask = machine(tmp_path, nodes=2, cores=2, smt=2)
    assert place_all(tmp_path, [mask, mask]) == [Placement(2, (0, 1)), Placement(2, (2, 3))]
    assert place_all(tmp_path, [mask, mask], 3) == [Placement(3, (0, 1, 4)), Placement(3, (2, 3, 6))]


def test_a_launchers_binding_is_respected(tmp_path):
    machine(tmp_path, cores=8)
    assert place_all(tmp_path, [{5}, {2, 3}]) == [Placement(1, (5,)), Placement(2, (2, 3))]


@pytest.mark.parametrize(
    ("masks", "threads"),
    [
        pytest.param([range(4)] * 5, 1, id="more ranks than cores"),
        pytest.param([range(4)] * 3, 2, id="more threads than cores"),
        pytest.param([range(3), range(1, 4)], 1, id="masks overlap in part"),
        pytest.param([range(4)], 2, id="room for another job"),
    ],
)
def test_no_pinning(tmp_path, masks, threads):
    machine(tmp_path)
    assert set(place_all(tmp_path, masks, threads)) == {Placement(threads, ())}


def test_ranks_share_a_quota_and_do_not_pin(tmp_path):
    mask = machine(tmp_path, cores=8)
    limit(tmp_path, 6)
    assert place_all(tmp_path, [mask, mask]) == [Placement(3, ())] * 2
