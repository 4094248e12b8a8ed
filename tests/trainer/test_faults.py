"""What the machine can do to a fleet with no coordinator: it always ends, and says why."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from fusefleet.run_folder.folder import RunFolder
from tests.comms.ranks import MPIEXEC, ROOT, call
from tests.trainer.workers import (
    TOKEN,
    Turn,
    bits,
    checkpoint,
    events,
    in_turn,
    is_gone,
    kept,
    log,
    running,
    saved,
    take_turns,
    wait_until,
    work,
    write_spec,
)

STALL_S = 3
ENDLESS = {"train": {"steps": 10**9, "log_every": 1000}, "checkpoint": {"keep_last": 1}}
LONG_EPOCHS = {"data": {"builtin": "synthetic", "samples": 20_000, "val_fraction": 0, "image_size": 8, "classes": 5}}


def test_suspension_is_no_stall_but_a_stopped_rank_is_and_a_folder_takes_one_fleet(tmp_path):
    with running(2, tmp_path, **ENDLESS, **LONG_EPOCHS, guard={"stall_seconds": STALL_S}) as (launcher, ranks, run):
        for rank in ranks:
            rank.suspend()
        since, step = time.monotonic(), run.read_statuses()[0].step
        second, _ = work(None, tmp_path, "--resume")
        assert second.returncode == 2
        assert "another fleet is running" in second.stderr
        time.sleep(max(0, since + 1.5 * STALL_S - time.monotonic()))
        for rank in ranks:
            rank.resume()
        beat = run.read_statuses()[0].beat
        wait_until(lambda: run.read_failure() or run.read_statuses()[0].beat > beat + 4)
        assert (run.read_failure(), run.read_statuses()[0].step > step) == (None, True)

        ranks[1].suspend()
        assert launcher.wait(120) != 0
        wait_until(lambda: all(map(is_gone, ranks)), 60)
    failure = run.read_failure()
    assert (failure.code, failure.rank, failure.repeats) == ("stall", 1, False)
    assert f"rank 1 (process {ranks[1].pid}" in failure.message
    assert [event["message"] for event in events(run, "failed")] == [failure.message]


def test_sigterm_to_the_launcher_saves_a_checkpoint_and_no_file_holds_the_token(tmp_path):
    with running(2, tmp_path, **ENDLESS, **LONG_EPOCHS) as (launcher, _, run):
        launcher.terminate()
        assert launcher.wait(120) == 0
    last = run.read_events()[-1]
    assert (last["type"], last["message"], last["step"]) == ("finished", "terminated", checkpoint(run).step)
    assert [path for path in run.path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()] == []


@pytest.mark.parametrize("count", [1, 2])
def test_ranks_that_lose_their_launcher_save_and_stop(tmp_path, count):
    with running(count, tmp_path, **ENDLESS, **LONG_EPOCHS) as (launcher, ranks, run):
        ranks[0].parent().kill()  # the launcher's agent on this host, which would otherwise end them
        launcher.kill()
        wait_until(lambda: all(map(is_gone, ranks)), 60)
    assert (run.read_events()[-1]["message"], run.read_failure()) == ("terminated", None)
    assert "has lost its launcher" in log(run) + log(run, count - 1)


def test_a_rank_that_was_given_up_for_lost_writes_nothing_into_the_next_launch(tmp_path):
    with running(1, tmp_path, **ENDLESS, **LONG_EPOCHS) as (launcher, _, run):
        run.clear_for_launch()
        assert launcher.wait(60) == 1
    assert (run.read_failure(), events(run, "failed")) == (None, [])
    assert "another fleet's" in (tmp_path / "output").read_text()


def hang(run):
    time.sleep(400)


def test_a_stuck_rank_is_named_and_logs_where_it_is(tmp_path):
    process, _ = call(2, in_turn, tmp_path, [Turn("stuck", {"guard": {"stall_seconds": STALL_S}}, {2: hang})])
    run = RunFolder(tmp_path / "stuck" / "run")
    assert process.returncode != 0
    assert (run.read_failure().code, run.read_failure().rank) == ("stall", 1)
    assert "made no progress" in process.stderr
    assert len(events(run, "failed")) == 1
    assert " in hang" in log(run, 1)


def burn(run):
    raise RuntimeError("the disk is on fire")


def test_an_exception_on_one_rank_ends_the_fleet_and_is_recorded(tmp_path):
    process, statuses = call(2, in_turn, tmp_path, [Turn("burnt", at={2: burn})])
    run = RunFolder(tmp_path / "burnt" / "run")
    assert (process.returncode, statuses) == (1, [])
    failure = run.read_failure()
    assert (failure.rank, failure.message, failure.repeats) == (1, "rank 1: RuntimeError: the disk is on fire", True)
    assert [event["message"] for event in events(run, "failed")] == [failure.message]
    assert "Traceback" in log(run, 1)


def in_a_container(tmp_path, script, **changes):
    """A shell script with mounts of its own. It gets a folder for a disk, and then a fleet's command."""
    private = ["unshare", "--map-root-user", "--mount"]
    probe = [*private, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs Linux's user namespaces")
    disk, spec = tmp_path / "disk", write_spec(tmp_path, **changes)
    disk.mkdir()
    fleet = [MPIEXEC, "-n", "2", sys.executable, "-m", "fusefleet.cli", "worker", spec, "--out", disk / "run"]
    command = [*private, "sh", "-c", f"disk=$1; shift; {script}", "sh", disk, "timeout", "-s", "KILL", "300", *fleet]
    return subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_too_small_a_dev_shm_is_named(tmp_path):
    process = in_a_container(tmp_path, 'mount -t tmpfs -o size=2m tmpfs /dev/shm && "$@"')
    assert process.returncode == 2
    assert "need 11 MiB of /dev/shm, which has 2 MiB" in process.stderr
    assert "--shm-size" in process.stderr


FILL_THE_DISK = """
mount -t tmpfs -o size=64m tmpfs /dev/shm && mount -t tmpfs -o size=16m tmpfs "$disk" || exit
"$@" & fleet=$!
until grep -qs '"type": "step"' "$disk/run/events.jsonl" || ! kill -0 $fleet; do sleep 0.1; done
cat /dev/zero > "$disk/filler"
wait $fleet; status=$?
cp -r "$disk/run" "$disk/../run"
exit $status
"""


def test_a_disk_without_a_free_byte_is_reported_and_64_mib_of_dev_shm_will_do(tmp_path):
    keep_all = {"keep_last": 10**6}  # so that nothing makes room
    process = in_a_container(tmp_path, FILL_THE_DISK, train=ENDLESS["train"], checkpoint=keep_all)
    run = RunFolder(tmp_path / "run")
    assert process.returncode == 1, process.stderr
    assert "the disk is full" in process.stderr
    assert run.load_checkpoint(run.stored_steps()[-1]).step >= kept(run)[-1]
    assert list(run.path.glob("checkpoints/.*")) == []
    assert (run.read_failure().code, run.read_failure().repeats, len(events(run, "failed"))) == ("disk_full", False, 1)


# One process takes all the turns below.

_disk_is_free = threading.Event()


def hold_the_disk(run):
    save = RunFolder.save_checkpoint

    def held(*arguments):
        RunFolder.save_checkpoint = save
        assert _disk_is_free.wait(100)
        return save(*arguments)

    RunFolder.save_checkpoint = held


def free_the_disk(run):
    assert saved(run) == [0]
    threading.Timer(0.5, _disk_is_free.set).start()


def no_second_snapshot_was_queued(run):
    assert 3 in saved(run)


def limit_files(run):
    room = run.find_checkpoint("latest").size - 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))


def lift_the_limit(run):
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


def exceed_the_quota(run):
    raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))


def ask_for_too_much(run):
    np.empty(1 << 60, np.uint8)


def bind_to_one_core(run):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def numba_has_no_threads(run):
    import numba

    with pytest.raises(ValueError, match="not initialized"):
        numba.threading_layer()


def cancel_in_an_evaluation_and_be_killed(run):
    from fusefleet.trainer import loop

    evaluate, patience = loop.evaluate, loop.LONG_EVALUATION_S

    def interrupted(scorer, outputs, data, split, fleet, progress, tuning):
        loop.evaluate, loop.LONG_EVALUATION_S = evaluate, patience
        run.request_stop("cancel")
        progress("evaluating", 1, 2)
        raise MemoryError

    loop.evaluate, loop.LONG_EVALUATION_S = interrupted, 0


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    turns = [
        Turn("slow", at={2: hold_the_disk, 6: free_the_disk, 7: no_second_snapshot_was_queued}),
        Turn("full", at={2: limit_files}),
        Turn("memory", at={2: ask_for_too_much}, before=lift_the_limit),
        Turn("quota", at={2: exceed_the_quota}),
        Turn("full, then mended", at={5: limit_files}),
        Turn("full, then mended", before=lift_the_limit),
        Turn("long evaluation", at={1: cancel_in_an_evaluation_and_be_killed}),
        Turn("bound", {"fleet": {"threads": "auto"}}, {7: numba_has_no_threads}, before=bind_to_one_core),
    ]
    statuses = take_turns(None, folder, turns)
    return {
        turn.name: (status, RunFolder(folder / turn.name / "run")) for turn, status in zip(turns, statuses, strict=True)
    }


def test_training_goes_on_while_one_snapshot_is_written_and_waits_before_it_takes_another(alone):
    status, run = alone["slow"]
    assert (status, saved(run)) == (0, [0, 3, 6, 7])
    assert checkpoint(run, "step-3").model["b1.num_batches_tracked"] == 3


@pytest.mark.parametrize(
    ("name", "code", "said", "repeats"),
    [
        ("full", "disk_full", "limit on a file's size", True),
        ("quota", "disk_full", "quota is used up", True),
        ("memory", "out_of_memory", "out of memory", False),
    ],
)
def test_a_lack_of_room_is_named_and_a_fixed_limit_is_not_worth_a_restart(alone, name, code, said, repeats):
    status, run = alone[name]
    failure = run.read_failure()
    assert (status, failure.code, said in failure.message, failure.repeats) == (1, code, True, repeats)
    assert run.read_events()[-1]["type"] == "failed"
    assert ([path.name for path in run.path.glob("checkpoints/*")], saved(run)) == (["step-0.h5"], [0])


def test_a_stop_during_a_long_evaluation_is_saved_at_once(alone):
    status, run = alone["long evaluation"]
    assert (status, saved(run), events(run, "eval")) == (1, [0, 3], [])


def test_once_there_is_room_the_run_ends_with_the_same_bits(alone):
    status, run = alone["full, then mended"]
    assert (status, len(events(run, "failed")), run.read_failure()) == (0, 1, None)
    assert bits(run) == bits(alone["slow"][1])


def test_threads_follow_the_affinity_mask_and_none_is_numbas(alone):
    status, run = alone["bound"]
    assert (status, events(run, "started")[0]["threads"]) == (0, 1)
