"""The worker, started by hand with and without mpiexec."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.checkpoints.run_folder import RunFolder
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.check import check_job
from tests.comms.ranks import call, launch
from tests.trainer.fleets import SMALL

LINEAR = {"layers": [{"name": "fc", "op": "linear", "features": "classes", "bias": False}]}
SPEC = {  # 17 samples to train on: each epoch ends with a batch of one
    "model": SMALL,
    "data": {"builtin": "synthetic", "samples": 34, "val_fraction": 0.5, "image_size": 8, "classes": 5},
    "train": {"steps": 7, "batch_size": 8, "log_every": 3, "reproducible": True, "optimizer": {"lr": 0.1}},
    "fleet": {"threads": 1},
    "checkpoint": {"keep_last": 100},
}


def write_spec(folder, **changes):
    """Keys are merged into their section, but a model or data replaces the whole one."""
    merged = {name: new if name in ("model", "data") else SPEC[name] | new for name, new in changes.items()}
    (folder / "spec.json").write_text(json.dumps(SPEC | merged))
    return folder / "spec.json"


def work(ranks, folder, **changes):
    spec = write_spec(folder, **changes)
    return launch(ranks, "-m", "fusefleet.cli", "worker", spec, "--out", folder / "run"), RunFolder(folder / "run")


def events(run, kind):
    return [event for event in run.read_events() if event["type"] == kind]


def story(run):
    return ", ".join(f"{event['type']} {event.get('step', '')}".strip() for event in run.read_events())


def checkpoint(run, name):
    return read_checkpoint(run.find_checkpoint(name).path)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    data = SPEC["data"] | {"augment": ["flip", {"name": "pad_crop", "padding": 1}]}
    changes = {"data": data, "checkpoint": {"every_steps": 5}}
    return {ranks: work(ranks, tmp_path_factory.mktemp("worker"), **changes) for ranks in (None, 2)}


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_run_tells_its_story(runs, ranks):
    process, run = runs[ranks]
    assert process.returncode == 0, process.stderr
    assert story(run) == (
        "started, checkpoint 0, step 1, step 3, eval 3, checkpoint 3, checkpoint 5, step 6, eval 6, checkpoint 6, "
        "step 7, eval 7, checkpoint 7, finished 7"
    )
    assert [(event["epoch"], event["samples"]) for event in events(run, "eval")] == [(1, 17), (2, 17), (3, 17)]
    assert process.stderr.count("finished: step=7") == 1


@pytest.mark.parametrize("ranks", [None, 2])
def test_each_rank_leaves_a_log_and_a_status_and_checkpoints_hold_the_plan(runs, ranks):
    _, run = runs[ranks]
    plan = checkpoint(run, "step-0").plan
    assert (plan["ranks"], plan["threads"], plan["sync_bn"]) == (ranks or 1, 1, True)
    assert [(status.rank, status.step) for status in run.read_statuses()] == [(r, 7) for r in range(ranks or 1)]
    for rank in range(ranks or 1):
        assert f"plan: {json.dumps(plan)}" in run.log_path(rank).read_text()
    last = checkpoint(run, "latest")
    assert last.metrics["accuracy"] == events(run, "eval")[-1]["accuracy"]
    assert last.solver["momentum/fc.weight"].any()


def test_the_result_does_not_depend_on_the_fleet(runs):
    (_, one), (_, two) = runs[None], runs[2]
    for kind in ("step", "eval"):
        losses = [[event["loss"] for event in events(run, kind)] for run in (one, two)]
        assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    trained = checkpoint(two, "latest").model
    assert trained["b1.num_batches_tracked"] == 7
    for name, expected in checkpoint(one, "latest").model.items():
        np.testing.assert_allclose(trained[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)


def test_checkpoints_by_the_clock_and_no_evaluation(tmp_path):
    data = SPEC["data"] | {"samples": 200, "val_fraction": 0}
    train = {"steps": 2, "batch_size": 32}
    process, run = work(2, tmp_path, model=LINEAR, data=data, train=train, checkpoint={"every_minutes": 1e-12})
    assert process.returncode == 0, process.stderr
    assert story(run) == "started, checkpoint 0, step 1, checkpoint 1, step 2, checkpoint 2, finished 2"
    assert events(run, "started")[0]["sync_bn"] is False  # 16 samples for each rank


def scalar_data(folder, train, val=None):
    """Images of one pixel, all labelled 0."""
    arrays = {}
    for split, values in {"train": train, "val": val or [1]}.items():
        arrays[f"{split}/images"] = np.array(values, np.float32).reshape(-1, 1, 1)
        arrays[f"{split}/labels"] = np.zeros(len(values), np.int64)
    np.savez(folder / "data.npz", **arrays)
    return {"path": "data.npz", "classes": 2, "shuffle": False}


@pytest.mark.parametrize("ranks", [2, 4])
def test_evaluation_counts_each_sample_once(tmp_path, ranks):
    val = [1, 2, 3, 4, -5]
    save_file({"fc.weight": np.array([[1], [0]], np.float32)}, tmp_path / "start.safetensors")
    process, run = work(
        ranks,
        tmp_path,
        model=LINEAR | {"weights": "start.safetensors"},
        data=scalar_data(tmp_path, [1] * 4, val),
        train={"steps": 1, "batch_size": 4, "optimizer": {"lr": 0}},
    )
    assert process.returncode == 0, process.stderr
    (result,) = events(run, "eval")
    assert (result["samples"], result["accuracy"]) == (5, 0.8)
    assert result["loss"] == pytest.approx(np.logaddexp(0, np.negative(val)).mean(), rel=1e-5)


def test_a_blowup_fails_the_job_and_names_its_origin(tmp_path):
    data = scalar_data(tmp_path, [1] * 7 + [np.inf])
    process, run = work(2, tmp_path, model=LINEAR, data=data, train={"batch_size": 4})
    assert process.returncode == 1
    assert story(run) == "started, checkpoint 0, step 1, blowup 2, failed 2"
    expected = {"rank": 1, "layer": "input", "phase": "forward", "kind": "inf", "count": 1, "action": "fail"}
    assert events(run, "blowup")[0].items() >= expected.items()
    failure = run.read_failure()
    assert (failure.code, failure.message) == ("blowup", events(run, "failed")[0]["message"])
    assert "step 2, rank 1, layer input, phase forward" in failure.message
    assert failure.message in process.stderr
    assert "Traceback" not in process.stderr


def test_a_blowup_in_the_update_ends_cleanly_and_saves_nothing_bad(tmp_path):
    process, run = work(2, tmp_path, train={"optimizer": {"lr": 1e30, "weight_decay": 1e10}})
    assert process.returncode == 1
    assert story(run) == "started, checkpoint 0, step 1, blowup 1, failed 1"
    assert events(run, "blowup")[0]["phase"] == "update"
    assert process.stderr.endswith("try a lower learning rate, or a warm-up\n")


def disturbed(fleet, spec, out, what):
    """A worker to which something happens on the last rank, just before its second step."""
    from fusefleet.trainer import loop, worker

    learning_rate = loop.learning_rate

    def intrude(train, step, total_steps):
        if step == 2 and fleet.rank == fleet.size - 1:
            if what == "exception":
                raise RuntimeError("the disk is on fire")
            RunFolder(out).request_cancel() if what == "cancel" else os.kill(os.getpid(), signal.SIGINT)
        if step == 2:
            fleet.all_gather(None)  # rank 0 must not look for the request before it is there
        return learning_rate(train, step, total_steps)

    loop.learning_rate = intrude
    return worker.run_worker(spec, out)


@pytest.mark.parametrize("what", ["cancel", "interrupt"])
def test_cancel_saves_a_checkpoint_and_stops(tmp_path, what):
    process, statuses = call(2, disturbed, write_spec(tmp_path), tmp_path / "run", what)
    run = RunFolder(tmp_path / "run")
    assert statuses == [0, 0], process.stderr
    assert story(run) == "started, checkpoint 0, step 1, step 2, checkpoint 2, finished 2"
    assert events(run, "finished")[0]["message"] == "cancelled"
    assert checkpoint(run, "latest").model["b1.num_batches_tracked"] == 2


def test_an_exception_on_one_rank_ends_the_fleet_and_is_recorded(tmp_path):
    process, statuses = call(2, disturbed, write_spec(tmp_path), tmp_path / "run", "exception")
    run = RunFolder(tmp_path / "run")
    assert (process.returncode, statuses) == (1, [])
    failure = run.read_failure()
    assert (failure.rank, failure.message) == (1, "rank 1: RuntimeError: the disk is on fire")
    assert [event["message"] for event in events(run, "failed")] == [failure.message]
    assert "Traceback" in run.log_path(1).read_text()


@pytest.mark.parametrize(
    ("ranks", "changes", "message"),
    [
        (None, {"train": {"epocs": 1}}, "epocs"),
        (2, {"data": {"path": "absent.npz"}}, "absent.npz"),
        (2, {"model": SMALL | {"weights": "absent.safetensors"}}, "absent.safetensors"),
    ],
)
def test_bad_input_is_named_once_and_leaves_nothing(tmp_path, ranks, changes, message):
    process, run = work(ranks, tmp_path, **changes)
    assert process.returncode == 2
    assert message in process.stderr
    assert process.stderr.count("error:") == 1
    assert "Traceback" not in process.stderr
    assert not run.path.exists()


def without_the_spec_on_rank_1(fleet, spec, out):
    from fusefleet.trainer.worker import run_worker

    return run_worker(Path("absent.yaml") if fleet.rank else spec, out)


def test_bad_input_on_one_rank_stops_all(tmp_path):
    process, statuses = call(2, without_the_spec_on_rank_1, write_spec(tmp_path), tmp_path / "run")
    assert statuses == [2, 2]
    assert "on rank 1: absent.yaml" in process.stderr
    assert not (tmp_path / "run").exists()


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "notes.txt").touch()
    process, run = work(2, tmp_path)
    assert process.returncode == 2
    assert "is not empty" in process.stderr
    assert [path.name for path in run.path.iterdir()] == ["notes.txt"]


def test_check_gives_the_facts():
    spec = SPEC | {"model": {"arch": "resnet18"}, "train": {"epochs": 4, "batch_size": 8}}
    spec["data"] = SPEC["data"] | {"image_size": 32, "classes": 1000}
    facts = json.loads(json.dumps(check_job(validate_spec(spec))))
    assert facts["parameters"] == 11_689_512  # torchvision's figure
    assert facts["train_samples"] + facts["val_samples"] == 34
    assert facts["total_steps"] == 4 * -(-facts["train_samples"] // 8)


def test_check_reads_the_weights(tmp_path):
    save_file({"fc.weight": np.zeros((2, 2), np.float32)}, tmp_path / "start.safetensors")
    with pytest.raises(InputError, match=r"fc\.weight is \(2, 2\)"):
        check_job(validate_spec(SPEC | {"model": LINEAR | {"weights": str(tmp_path / "start.safetensors")}}))


def test_check_loads_neither_mpi_nor_the_compiler():
    code = "import sys, fusefleet.trainer.check; print({'mpi4py', 'numba', 'llvmlite'} & set(sys.modules))"
    assert launch(None, "-c", code).stdout == "set()\n"
