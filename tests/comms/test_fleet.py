import ctypes
import time

import numpy as np
import psutil
import pytest

from tests.comms.ranks import call, launch, on_ranks


def noise(rank):
    return np.random.default_rng(rank).standard_normal((301, 1001), np.float32)


def collectives(fleet):
    sent, first, second = noise(fleet.rank), noise(fleet.rank), np.array([2**40 + fleet.rank])
    fleet.broadcast(sent)
    pending = [fleet.start_sum(first), fleet.start_sum(second)]
    for message in reversed(pending):
        message.wait()
    fleet.sum(np.zeros(0))
    with pytest.raises(ValueError, match="contiguous"):
        fleet.sum(first[:, ::2])
    return {
        "place": (fleet.rank, fleet.size, fleet.local_rank, fleet.local_size, fleet.host),
        "broadcast": sent,
        "floats": first,
        "integer": second.item(),
        "gathered": fleet.all_gather({"name": "é" * fleet.rank}),
        "rows": (rows := fleet.gather(noise(fleet.rank))),
        "scattered": fleet.scatter(None if rows is None else -rows, mine := noise(0)) or mine,
    }


@pytest.mark.parametrize("ranks", [None, 3, 5])
def test_collectives(ranks):
    size, results = ranks or 1, on_ranks(ranks, collectives)
    for rank, result in enumerate(results):
        assert result["place"] == (rank, size, rank, size, 0)
        assert np.array_equal(result["broadcast"], noise(0))
        np.testing.assert_allclose(result["floats"], sum(map(noise, range(size))), atol=1e-5)
        assert result["floats"].tobytes() == results[0]["floats"].tobytes()
        assert result["integer"] == size * 2**40 + sum(range(size))
        assert result["gathered"] == [{"name": "é" * other} for other in range(size)]
        assert np.array_equal(result["scattered"], -noise(rank))
    assert np.array_equal(results[0]["rows"], list(map(noise, range(size))))


def sum_by_polling(fleet):
    poll = ctypes.CFUNCTYPE(None)(fleet.progress)
    array = np.ones(1 << 22, np.float32)
    pending = fleet.start_sum(array)
    time.sleep(0.2)
    arrived_unaided = bool((array == fleet.size).all())
    for _ in range(5000):
        if arrived := bool((array == fleet.size).all()):
            break
        poll()
        time.sleep(0.001)
    pending.wait()
    return arrived_unaided, arrived


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_progress_function_alone_moves_a_large_sum(ranks):
    assert on_ranks(ranks, sum_by_polling) == [(False, True)] * ranks


def wait_for_a_late_rank(fleet):
    naps, sleep = [], time.sleep
    time.sleep = lambda seconds: (naps.append(seconds), sleep(seconds))
    if fleet.rank == 1:
        sleep(1)
    fleet.sum(np.zeros(1))
    return len(naps), fleet.waited_s


def test_a_waiting_rank_sleeps_and_counts_the_time():
    (naps, waited), (_, late_rank_waited) = on_ranks(2, wait_for_a_late_rank)
    assert naps > 0
    assert waited > late_rank_waited


def huge_messages(fleet):
    array = np.full(2**31 + 5, fleet.rank + 1, np.int8)
    fleet.sum(array)
    summed = array.min(), array.max()
    array += fleet.rank
    fleet.broadcast(array)
    return (*summed, array.min(), array.max())


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="needs 8 GiB of free memory")
def test_messages_over_2_gib():
    assert on_ranks(2, huge_messages) == [(3, 3, 3, 3)] * 2


def fail_on_the_last_rank(fleet):
    if fleet.rank == fleet.size - 1:
        raise RuntimeError("the disk is on fire")
    fleet.sum(np.zeros(1))


@pytest.mark.parametrize("ranks", [2, 3])
def test_an_exception_on_one_rank_ends_the_fleet(ranks):
    process, results = call(ranks, fail_on_the_last_rank)
    assert (process.returncode, results) == (1, [])
    assert f"rank {ranks - 1} failed" in process.stderr
    assert "the disk is on fire" in process.stderr


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, "srun started 4 ranks, but the MPI library (MPICH) sees 1"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "MPI4PY_MPIABI": "mpich"}, "MPI4PY_MPIABI=mpich asks for another"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "Open MPI's mpiexec"),
    ],
)
def test_a_foreign_launcher_is_refused(environment, message):
    process, results = call(None, collectives, environment=environment)
    assert (process.returncode, results) == (1, [])
    assert message in process.stderr


def test_importing_loads_no_mpi():
    process = launch(None, "-c", "import sys, fusefleet.comms.fleet; print('mpi4py' in sys.modules)")
    assert process.stdout == "False\n"
