"""Skips, rollbacks and giving up. One fleet of two ranks takes all these turns."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from fusefleet.run_folder.folder import RunFolder
from tests.trainer.workers import (
    LINEAR,
    CopyOf,
    Turn,
    bits,
    checkpoint,
    events,
    kept,
    saved,
    scalar_data,
    story,
    take_turns,
)


def spoil_the_solver_once(run):
    from fusefleet.trainer.engine import Engine

    solver_state, calls = Engine.solver_state, []

    def spoiled(engine):
        calls.append(state := solver_state(engine))
        if len(calls) == 3:
            Engine.solver_state = solver_state
            state["momentum/fc.weight"][0] = np.inf
        return state

    Engine.solver_state = spoiled


def turns(folder):
    random = np.random.default_rng(0)
    images, labels = random.standard_normal((24, 8, 8, 3), np.float32), random.integers(5, size=24)
    arrays = {"val/images": images[:4].copy(), "val/labels": labels[:4], "train/images": images, "train/labels": labels}
    images.flat[-1] = np.inf  # on the last rank, in the step that ends each epoch and the run
    np.savez(folder / "one.npz", **arrays)
    one_bad = {
        "data": {"path": str(folder / "one.npz"), "classes": 5, "shuffle": False},
        "train": {"steps": 6, "log_every": 1},
        "checkpoint": {"every_steps": 1},
    }

    save_file({"fc.weight": np.array([[1], [0]], np.float32)}, folder / "start.safetensors")
    model = LINEAR | {"weights": str(folder / "start.safetensors")}
    any_scale = {"pixel_range": "type"}  # the splits are on different scales on purpose

    def scalars(name, values, lr=0.1, **changes):
        """Each step's four samples have one of the values."""
        data = scalar_data(folder / f"{name}.npz", np.repeat(values, 4)) | any_scale
        train = {"steps": len(values), "batch_size": 4, "log_every": 1, "optimizer": {"name": "sgd", "lr": lr}}
        return {"model": model, "data": data, "train": train, "checkpoint": {"every_steps": 1}} | changes

    three_bad = [1, 1, 1, np.nan, np.nan, np.nan, 1]
    hopeless = scalars("hopeless", three_bad, checkpoint={"every_steps": 1, "keep_last": 2})
    patient = scalars("hopeless", three_bad, lr=0.3, guard={"max_skips": 4})
    # The third update is 1e40, which is too much for float32.
    too_fast = scalars("too fast", [0, 0, -1e10, 1, 1], lr=1e30, guard={"lr_factor": 1e-20})
    too_fast["checkpoint"] = {"every_steps": 2}

    def overflowing(name, values, val=(1e10,), **changes):
        """The second step makes weights of 5e29, which overflow on a sample of 1e10."""
        spec = scalars(name, values, lr=1e30, guard={"lr_factor": 1e-20}) | changes
        data = scalar_data(folder / f"{name}.npz", np.repeat(values, 4), val)
        if not val:
            np.savez(data["path"], **{key: array for key, array in np.load(data["path"]).items() if "train" in key})
        return spec | {"data": data | any_scale | {"val_fraction": 0}}

    return [
        Turn("ends in skips", overflowing("skips", [0, -1, 1e10, 1e10])),
        Turn("ends in skips, unvalidated", overflowing("unvalidated", [0, -1, 1e10], val=())),
        Turn("ends too large", overflowing("large", [0, -1])),
        Turn("ends too large, for good", overflowing("large", [0, -1], guard={"lr_factor": 1})),
        Turn("bad validation", overflowing("validation", [0, 0], val=(1, np.nan))),
        Turn("one bad", one_bad),
        Turn("one bad, paused", one_bad, {3: "pause"}),
        Turn("one bad, paused", one_bad),
        Turn("hopeless", hopeless),
        Turn("hopeless, paused", hopeless, {5: "pause"}),
        Turn("hopeless, paused", hopeless, {4: "pause"}),
        Turn("hopeless, paused", hopeless),
        Turn("second chance", patient, before=CopyOf("hopeless")),
        Turn("too fast", too_fast),
        Turn("too fast, paused", too_fast, {5: "pause"}),
        Turn("too fast, at once", too_fast | {"guard": {"on_blowup": "fail"}}),
        Turn("bad solver", scalars("plain", [1, 1, 1]), before=spoil_the_solver_once),
    ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery")
    taken = turns(folder)
    statuses = take_turns(2, folder, taken)
    return {
        turn.name: (status, RunFolder(folder / turn.name / "run")) for turn, status in zip(taken, statuses, strict=True)
    }


def test_a_bad_step_is_skipped_even_at_the_end_of_an_epoch_and_of_the_run(runs):
    status, run = runs["one bad"]
    assert status == 0
    assert story(run) == "started, step 1, step 2, skip 3, eval 3, step 4, step 5, skip 6, eval 6, finished 6"
    origin = {"rank": 1, "layer": "input", "kind": "inf", "count": 1, "samples": ["20", "21", "22", "23"]}
    assert events(run, "blowup")[0].items() >= origin.items()


def test_a_skipped_step_changes_no_bit(runs):
    _, run = runs["one bad"]
    assert bits(run, "step-1") != bits(run, "step-2") == bits(run, "step-3")
    assert {"b1.running_var", "momentum/c1.weight"} <= bits(run).keys()


def test_a_pause_at_a_skipped_step_resumes_exactly(runs):
    _, run = runs["one bad, paused"]
    assert "skip 3, eval 3, finished 3, started, resumed 3, step 4" in story(run)
    assert bits(run) == bits(runs["one bad"][1])


def test_repeated_blowups_roll_back_ever_further_and_slower_and_then_fail(runs):
    status, run = runs["hopeless"]
    assert status == 1
    assert story(run) == (
        "started, step 1, step 2, step 3, skip 4, skip 5, rollback 6, resumed 3, skip 4, skip 5, rollback 6, "
        "resumed 2, step 3, skip 4, skip 5, fail 6, failed 6"
    )
    assert [event["lr"] for event in events(run, "step")] == [0.1, 0.1, 0.1, 0.025]
    assert kept(run) == [2, 4, 5]  # one from before the trouble is kept on top of `keep_last`


def test_the_diagnosis_says_where_what_and_what_to_try(runs):
    _, run = runs["hopeless"]
    failure = run.read_failure()
    assert (failure.code, failure.repeats) == ("blowup", True)
    assert failure.message == events(run, "failed")[0]["message"]
    for part in ("NaN at step 6, rank 0, layer input, phase forward", "`images`", "samples 20, 21", "2 of 2", "mend"):
        assert part in failure.message
    for line in (run.path / "events.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_skips_and_rollbacks_are_remembered_across_pauses(runs):
    (status, paused), (_, whole) = runs["hopeless, paused"], runs["hopeless"]
    told = [[(event["step"], event["action"]) for event in events(run, "blowup")] for run in (paused, whole)]
    assert (status, len(events(paused, "finished"))) == (1, 2)
    assert told[0] == told[1]
    assert bits(paused) == bits(whole)


def test_a_failed_run_resumes_at_exactly_the_new_rate(runs):
    status, run = runs["second chance"]
    assert status == 0
    assert story(run).endswith("failed 6, started, resumed 5, skip 6, step 7, eval 7, finished 7")
    assert (events(run, "step")[-1]["lr"], run.read_failure()) == (0.3, None)
    assert "`train.optimizer.lr` was 0.1 and is now 0.3" in events(run, "resumed")[-1]["changes"]


def test_a_bad_update_is_rolled_back_and_the_run_recovers(runs):
    status, run = runs["too fast"]
    assert status == 0
    assert story(run) == (
        "started, step 1, step 2, step 3, rollback 3, resumed 2, step 3, step 4, step 5, eval 5, finished 5"
    )
    (blowup,) = events(run, "blowup")
    assert (blowup["phase"], blowup["samples"]) == ("update", ["8", "9", "10", "11"])
    assert events(run, "step")[-1]["lr"] == pytest.approx(1e10)


def test_a_request_to_stop_at_the_last_step_lets_the_run_end(runs):
    assert events(runs["too fast, paused"][1], "finished")[0]["message"] == ""


def test_with_on_blowup_fail_the_first_one_ends_the_job(runs):
    status, run = runs["too fast, at once"]
    assert (status, story(run), kept(run)) == (1, "started, step 1, step 2, step 3, fail 3, failed 3", [0, 2])
    assert run.read_failure().message.endswith("try a lower learning rate, or a warm-up")


def test_state_that_is_not_finite_is_never_written(runs):
    status, run = runs["bad solver"]
    assert (status, saved(run)) == (0, [0, 1, 2, 3])
    assert story(run) == "started, step 1, step 2, rollback 2, resumed 1, step 2, step 3, eval 3, finished 3"
    assert events(run, "blowup")[0]["tensor"] == "momentum/fc.weight"


@pytest.mark.parametrize(
    ("name", "trouble"),
    [
        ("ends in skips", "skip 3, skip 4, eval 4, rollback 4, resumed 1, step 2, step 3, step 4, eval 4, finished 4"),
        ("ends in skips, unvalidated", "skip 3, rollback 3, resumed 1, step 2, step 3, finished 3"),
        ("ends too large", "eval 2, rollback 2, resumed 1, step 2, eval 2, finished 2"),
    ],
)
def test_a_run_that_would_end_with_weights_that_overflow_rolls_back(runs, name, trouble):
    status, run = runs[name]
    assert (status, story(run)) == (0, f"started, step 1, step 2, {trouble}")
    assert np.abs(checkpoint(run).model["fc.weight"]).max() < 1e25


def test_a_run_that_can_only_end_so_fails(runs):
    status, run = runs["ends too large, for good"]
    assert (status, run.read_failure().code) == (1, "blowup")
    assert "`val_loss`" in run.read_failure().message and 2 not in kept(run)


def test_a_bad_validation_image_causes_no_rollback(runs):
    status, run = runs["bad validation"]
    assert (status, story(run)) == (0, "started, step 1, step 2, eval 2, finished 2")
