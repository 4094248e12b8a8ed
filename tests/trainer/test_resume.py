"""Stopping and going on. One fleet of two ranks takes all these turns."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from fusefleet.run_folder.folder import RunFolder
from tests.checkpoints.examples import VERSION_1
from tests.comms.ranks import call
from tests.trainer.fleets import SMALL
from tests.trainer.workers import (
    LINEAR,
    SPEC,
    CopyOf,
    Turn,
    bits,
    checkpoint,
    events,
    in_turn,
    kept,
    log,
    saved,
    scalar_data,
    story,
    take_turns,
    work,
)

AUGMENTED = {"data": SPEC["data"] | {"augment": ["flip", {"name": "pad_crop", "padding": 1}]}}
ADAMW = {"train": {"optimizer": {"name": "adamw"}, "schedule": "cosine"}}
STOPS = {  # how, before which step, and the message; steps 3 and 6 end an epoch
    "pause": ("pause", 2, "paused"),
    "cancel": ("cancel", 3, "cancelled"),
    "interrupt": (signal.SIGINT, 4, "paused"),
    "warning": (signal.SIGUSR1, 5, "terminated"),
    "terminate": (signal.SIGTERM, 6, "terminated"),
}


def flip_a_bit(run):
    path = run.find_checkpoint("latest").path
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def wreck_the_end(run):
    """What a power cut could leave."""
    run.clear_for_launch()
    flip_a_bit(run)
    path = run.find_checkpoint("step-3").path
    path.write_bytes(path.read_bytes()[:1000])
    with (run.path / "events.jsonl").open("a") as file:
        file.write('{"seq": 99, "ty')


def lose_the_index(run):
    (run.path / "checkpoints.json").write_text("[{")


def move_the_data(run):
    Path(run.path.parents[1] / "scalars.npz").rename(run.path.parents[1] / "moved.npz")


def pause_while_compiling(run):
    from fusefleet.trainer.reports.reporter import Reporter

    preparing = Reporter.preparing

    def interrupted(self, phase, done, total):
        if phase in ("tuning", "compiling"):
            Reporter.preparing = preparing
            signal.raise_signal(signal.SIGINT)
        preparing(self, phase, done, total)

    Reporter.preparing = interrupted


def version_1(folder):
    """The job that made the fixture, with one step more."""
    data = scalar_data(folder / "version-1.npz", [1, -2, 3, -4, 5, 6, 7, 8])
    return {"model": LINEAR, "data": data, "train": {"steps": 3, "batch_size": 4}}


def plant_version_1(run):
    (run.path / "checkpoints").mkdir(parents=True)
    shutil.copy(VERSION_1, run.path / "checkpoints" / "step-2.h5")


def turns(folder):
    save_file({"fc.weight": np.array([[1], [0]], np.float32)}, folder / "start.safetensors")
    scalars = {  # always right, so the accuracy never improves
        "model": LINEAR | {"weights": str(folder / "start.safetensors")},
        "data": scalar_data(folder / "scalars.npz", [1] * 8),
        "train": {"steps": 20, "batch_size": 4, "early_stopping": {"patience": 2}},
        "checkpoint": {"tie_break": "earlier"},
    }
    moved = scalars | {"data": scalars["data"] | {"path": str(folder / "moved.npz")}}
    other = scalars | {"data": scalar_data(folder / "other.npz", [1] * 7 + [2])}
    longer = AUGMENTED | {"train": {"steps": 9, "optimizer": {"name": "sgd", "lr": 0.01}}}
    wider = AUGMENTED | {"model": {"layers": [SMALL["layers"][0] | {"filters": 7}, *SMALL["layers"][-2:]]}}
    return {
        "at once": [Turn("at once", before="pause", reason="queued")],
        "compiling": [Turn("compiling", AUGMENTED, before=pause_while_compiling)],
        "whole": [Turn("whole", AUGMENTED)],
        "stops": [
            *(Turn("stops", AUGMENTED, {step: how}) for how, step, _ in STOPS.values()),
            Turn("stops", AUGMENTED),
        ],
        "saving": [Turn("saving", AUGMENTED | {"checkpoint": {"every_steps": 1, "keep_last": 1, "keep_every": 2}})],
        "damaged": [
            Turn("damaged", AUGMENTED | {"checkpoint": {"every_steps": 2}}, {4: "pause"}),
            Turn("damaged", AUGMENTED, before=wreck_the_end, reason="after a power cut"),
        ],
        "at the end": [
            Turn("at the end", AUGMENTED, before=CopyOf("whole")),
            Turn("at the end", AUGMENTED, before=lose_the_index),
        ],
        "longer": [Turn("longer", longer, before=CopyOf("whole"))],
        "refused": [
            Turn("model", wider, before=CopyOf("whole")),
            Turn("seed", AUGMENTED | {"seed": 1}, before=CopyOf("whole")),
        ],
        "patience": [
            Turn("patience", scalars, {5: "pause"}),
            Turn("data", other, before=CopyOf("patience")),
            Turn("patience", moved, before=move_the_data),
            Turn("patience", moved),
            Turn("more patience", moved | {"train": moved["train"] | {"steps": 30}}, before=CopyOf("patience")),
        ],
        "adamw": [Turn("adamw", ADAMW), Turn("adamw, paused", ADAMW, {4: "pause"}), Turn("adamw, paused", ADAMW)],
        "version 1": [Turn("version 1", version_1(folder), before=plant_version_1)],
        "killed": [Turn("killed", AUGMENTED)],
        "half": [Turn("half", AUGMENTED, {4: "pause"})],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resume")


@pytest.fixture(scope="module")
def statuses(folder):
    groups = turns(folder)
    killed, _ = call(2, in_turn, folder, [Turn("killed", AUGMENTED, {5: signal.SIGKILL})])
    assert killed.returncode != 0
    flat = iter(take_turns(2, folder, [turn for group in groups.values() for turn in group]))
    return {name: [next(flat) for _ in group] for name, group in groups.items()}


@pytest.fixture
def runs(folder, statuses):
    return lambda name: RunFolder(folder / name / "run")


def test_every_stop_saves_a_checkpoint_and_says_what_it_was(runs, statuses):
    run = runs("stops")
    expected = [(step, message) for _, step, message in STOPS.values()]
    assert statuses["stops"] == [0] * 6
    assert [(event["step"], event["message"]) for event in events(run, "finished")] == [*expected, (7, "")]
    assert [(event["step"], event["reason"]) for event in events(run, "resumed")] == [
        (step, "resumed by hand") for step, _ in expected
    ]
    assert kept(run) == [0, 2, 3, 4, 5, 6, 7]


def test_resume_gives_the_same_bits_and_the_same_evaluations(runs):
    assert bits(runs("stops")) == bits(runs("whole"))
    told = [[(e["step"], e["epoch"], e["loss"]) for e in events(runs(name), "eval")] for name in ("stops", "whole")]
    assert told[0] == told[1]
    assert log(runs("stops")).count("following the stored plan") == 5
    assert log(runs("stops")).count("tuning") == 1


def test_so_does_adamw_with_its_counter_and_a_schedule(runs):
    assert bits(runs("adamw, paused")) == bits(runs("adamw"))
    assert checkpoint(runs("adamw")).solver["updates"].dtype == np.int64


def test_so_does_a_resume_after_a_rank_was_killed(runs):
    assert len(events(runs("killed"), "resumed")) == 1
    assert bits(runs("killed")) == bits(runs("whole"))


def test_after_sigterm_the_evaluation_is_left_for_the_resume(runs):
    assert story(runs("stops")).endswith("step 6, finished 6, started, resumed 6, eval 6, step 7, eval 7, finished 7")
    assert checkpoint(runs("stops"), "step-6").metrics == checkpoint(runs("whole"), "step-6").metrics


def test_saving_changes_no_bit_and_pruning_keeps_what_was_asked_for(runs):
    run = runs("saving")
    assert bits(run) == bits(runs("whole"))
    assert saved(run) == list(range(8))
    assert kept(run) == sorted({runs("whole").find_checkpoint("best").step, 6, 7})


@pytest.mark.parametrize("name", ["at once", "compiling"])
def test_a_stop_before_training_is_honoured_at_once(runs, statuses, name):
    assert (statuses[name], story(runs(name))) == ([0], "finished 0")
    assert events(runs(name), "finished")[0]["message"] == "paused"


def test_damaged_checkpoints_are_named_and_passed_over(runs):
    run = runs("damaged")
    assert [(event["step"], event["reason"]) for event in events(run, "resumed")] == [(2, "after a power cut")]
    assert bits(run) == bits(runs("whole"))
    for name in ("step-4", "step-3"):
        assert any(f"{name}.h5 is damaged" in event["message"] for event in events(run, "note"))
        assert (run.path / "checkpoints" / f"{name}.damaged").exists()
    seqs = [event["seq"] for event in run.read_events()]
    assert seqs == list(range(1, len((run.path / "events.jsonl").read_text().splitlines()) + 1))


def test_a_run_at_its_end_just_finishes_and_mends_its_index(runs, statuses):
    assert statuses["at the end"] == [0, 0]
    assert story(runs("at the end")) == story(runs("whole")) + ", resumed 7, finished 7" * 2
    listed = [[(c.sha256, c.score) for c in runs(name).list_checkpoints()] for name in ("at the end", "whole")]
    assert listed[0] == listed[1]


def test_a_finished_run_can_go_on_for_longer_at_a_lower_rate(runs):
    run = runs("longer")
    assert story(run).endswith("finished 7, started, resumed 7, step 9, eval 9, finished 9")
    assert events(run, "step")[-1]["lr"] == 0.01
    assert "`train.optimizer.lr` was 0.1 and is now 0.01" in log(run)


@pytest.mark.parametrize(
    ("name", "message"),
    [("model", "`model.layers.0.filters` was 6 and is now 7"), ("seed", "`seed` was 0"), ("data", "other.npz is not")],
)
def test_a_changed_job_is_refused_and_nothing_is_lost(runs, statuses, name, message):
    assert (statuses["refused"], statuses["patience"][1]) == ([2, 2], 2)
    run, failure = runs(name), runs(name).read_failure()
    assert (failure.code, failure.repeats) == ("bad_input", True)
    assert message in failure.message
    assert run.read_events()[-1]["type"] == "finished"
    assert [run.load_checkpoint(step).step for step in kept(run)] == saved(run)


def test_early_stopping_remembers_across_a_pause_and_data_may_move(runs):
    run = runs("patience")
    assert [event["step"] for event in events(run, "eval")] == [2, 4, 6]
    early = (6, "stopped early: accuracy has not improved for 2 epochs")
    assert [(event["step"], event["message"]) for event in events(run, "finished")] == [(5, "paused"), early, early]
    assert run.find_checkpoint("best").step == 2


def test_a_run_that_stopped_early_gets_new_patience_with_a_new_length(runs):
    assert [event["step"] for event in events(runs("more patience"), "eval")] == [2, 4, 6, 8, 10]


def test_resume_on_another_number_of_ranks_agrees_to_rounding(runs, folder):
    process, run = work(None, folder / "half", "--resume", **AUGMENTED)
    assert process.returncode == 0, process.stderr
    assert "ranks was 2 and is now 1" in log(run)
    assert "agree to rounding" in process.stderr
    trained = checkpoint(run).model
    for name, expected in checkpoint(runs("whole")).model.items():
        np.testing.assert_allclose(trained[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)


def test_a_version_1_checkpoint_can_be_resumed(runs):
    assert story(runs("version 1")) == "started, resumed 2, step 3, eval 3, finished 3"
    weight, x = np.array([0.05459428, -0.400638]), np.array([1, -2, 3, -4])
    gradient = (x / (1 + np.exp(x * (weight[0] - weight[1])))).mean()
    expected = weight - 0.1 * (0.9 * 7.264979 + gradient) * np.array([-1, 1])
    assert checkpoint(runs("version 1")).model["fc.weight"].ravel() == pytest.approx(expected, rel=1e-5)
