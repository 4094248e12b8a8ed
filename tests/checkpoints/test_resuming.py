import errno
import fcntl

import h5py
import pytest

from fusefleet.checkpoints.run_state import Rollbacks, RunState
from fusefleet.configs.errors import InputError
from fusefleet.configs.events import Finished
from fusefleet.configs.resume_rules import refuse_changes
from fusefleet.configs.spec import validate_spec
from fusefleet.run_folder import lock
from fusefleet.run_folder.folder import RankStatus, RunFolder
from fusefleet.run_folder.resuming import find_resume_point, find_rollback_point
from tests.checkpoints.examples import checkpoint

SPEC = checkpoint().spec


@pytest.fixture
def run(tmp_path):
    run = RunFolder.create(tmp_path / "run")
    for step in (10, 20, 30):
        run.save_checkpoint(checkpoint(step, metrics={"accuracy": 1 / step, "loss": 1 / step}))
    return run


def steps(run):
    return [info.step for info in run.list_checkpoints()]


def test_a_resume_finishes_a_rollback_that_a_crash_interrupted(run, monkeypatch):
    rollbacks = Rollbacks(total=1, used=1, lr_factor=0.5, lr=SPEC.train.optimizer.lr, target=20, trouble=33)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "resume_from", lambda *_: 1 / 0)
        run.roll_back(rollbacks, SPEC.checkpoint)
    found = find_resume_point(run, SPEC, pytest.fail)
    assert (found.step, found.run_state.rollbacks, steps(run)) == (20, rollbacks, [10, 20, 30])
    run.resume_from(found.step, SPEC.checkpoint)
    assert steps(run) == run.stored_steps() == [10, 20]

    run.save_checkpoint(checkpoint(30, run_state=found.run_state))
    assert find_resume_point(run, SPEC, pytest.fail).step == 30


@pytest.mark.parametrize(
    ("first_bad_step", "last", "expected"),
    [
        (31, Rollbacks(), 30),
        (30, Rollbacks(), 20),
        (35, Rollbacks(used=1, target=20, trouble=33), 10),  # the same trouble again
        (35, Rollbacks(used=1, target=10, trouble=13), 20),
        (12, Rollbacks(used=1, target=10, trouble=13), 10),
        (5, Rollbacks(), 10),
    ],
)
def test_where_a_rollback_goes(run, first_bad_step, last, expected):
    assert find_rollback_point(run, SPEC, first_bad_step, RunState(rollbacks=last), pytest.fail).step == expected


def test_a_rollback_passes_over_a_damaged_checkpoint(run):
    with run.find_checkpoint("latest").path.open("ab") as file:
        file.write(b"\0")  # HDF5 would not notice
    warnings = []
    assert find_rollback_point(run, SPEC, 31, RunState(), warnings.append).step == 20
    assert "step-30.h5 is damaged" in warnings[0]


def test_rollbacks_neither_pass_nor_end_a_finished_run_that_goes_on(run):
    run.save_checkpoint(checkpoint(40, run_state=RunState(stale=5)))
    longer = SPEC.model_copy(update={"train": SPEC.train.model_copy(update={"epochs": 20})})
    run_state = find_resume_point(run, longer, pytest.fail).run_state
    repeat = RunState(floor=run_state.floor, rollbacks=Rollbacks(used=1, target=40, trouble=43))
    back = find_rollback_point(run, longer, 43, repeat, pytest.fail)
    assert (back.step, back.run_state) == (40, RunState(stale=0, floor=40))


def test_a_failed_read_or_a_newer_format_is_not_damage(run, monkeypatch):
    def unreadable(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(h5py, "File", unreadable)
        find_resume_point(run, SPEC, pytest.fail)
    with h5py.File(run.find_checkpoint("latest").path, "r+") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(InputError, match="upgrade fusefleet"):
        find_resume_point(run, SPEC, pytest.fail)


def test_a_step_that_cannot_be_saved_again_stays_listed(run):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        run.save_checkpoint(checkpoint(30), full)
    assert steps(run) == [10, 20, 30]
    assert run.load_checkpoint(30).metrics


def test_a_resume_notices_that_the_best_is_damaged(run):
    run.find_checkpoint("best").path.write_bytes(b"")
    run.resume_from(30, SPEC.checkpoint)
    assert run.find_checkpoint("best").step == 20


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_afresh(run):
    for info in run.list_checkpoints():
        info.path.write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)no checkpoint can be read.*step-30\.h5.*step-10\.h5"):
        find_resume_point(run, SPEC, pytest.fail)


def test_a_new_best_by_scores_the_kept_checkpoints_again(run):
    assert run.find_checkpoint("best").step == 10
    run.resume_from(30, SPEC.checkpoint.model_copy(update={"best_by": "loss"}))
    assert run.find_checkpoint("best").step == 30


def test_a_bad_batch_at_the_end_of_every_epoch_does_not_stop_pruning(run):
    for step in range(40, 100, 10):
        run.save_evaluation(step, {"step": step})
        run.save_checkpoint(checkpoint(step, policy={"keep_last": 1}, run_state=RunState(skips=1)))
    assert steps(run) == [10, 70, 80, 90]
    assert sorted(run.path.glob("evaluations/*")) == [run.evaluation_path(step) for step in (70, 80, 90)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train": {"batch_size": 64}}, "`train.batch_size` was 128 and is now 64"),
        ({"train": {"optimizer": "adamw"}}, "`train.optimizer.name` was sgd"),
        ({"data": {"builtin": "synthetic", "shuffle": False}}, "`data.shuffle` was true and is now false"),
        ({"model": {"arch": "resnet20", "weights": "a.safetensors"}}, "`model.weights` was unset"),
    ],
)
def test_what_a_resume_may_not_change(change, named):
    with pytest.raises(InputError, match=named):
        refuse_changes(SPEC, validate_spec({"model": {"arch": "resnet20"}, "data": {"builtin": "synthetic"}} | change))


def test_resume_does_not_take_over_a_folder_of_other_things(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match="it holds no run"):
        RunFolder.create(tmp_path, resume=True)


def test_without_locks_everything_works_and_a_live_fleet_is_known_by_its_heartbeat(run, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def beat(seconds):
        run.write_status(RankStatus(rank=0, host="a", pid=1, phase="training", beat=7))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(lock.time, "sleep", beat)
    run.write_status(RankStatus(rank=0, host="a", pid=1, phase="training"))
    with pytest.raises(InputError, match="another fleet is running"), lock.locked(run):
        pass
    monkeypatch.setattr(lock.time, "sleep", lambda seconds: None)
    with lock.locked(run):
        run.save_checkpoint(checkpoint(40))
        assert (run.append_event(Finished(step=40, outcome="completed")), run.load_checkpoint(40).step) == (1, 40)


def test_a_stopped_writer_cannot_hold_up_the_events_for_ever(run, monkeypatch):
    monkeypatch.setattr("fusefleet.run_folder.event_log.LOCK_S", 0.05)
    with (run.path / "events.jsonl").open("ab") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        assert run.append_event(Finished(step=1, outcome="completed")) == 1
