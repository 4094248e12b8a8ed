"""The worker, started by hand with and without mpiexec."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.inspection.check import check_job
from tests.comms.ranks import call, launch
from tests.trainer.fleets import SMALL
from tests.trainer.workers import LINEAR, SPEC, checkpoint, events, saved, scalar_data, story, work, write_spec


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    data = SPEC["data"] | {"augment": ["flip", {"name": "pad_crop", "padding": 1}]}
    changes = {"data": data, "checkpoint": {"every_steps": 5}}
    return {ranks: work(ranks, tmp_path_factory.mktemp("worker"), **changes) for ranks in (None, 2)}


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_run_tells_its_story(runs, ranks):
    process, run = runs[ranks]
    assert process.returncode == 0, process.stderr
    assert story(run) == "started, step 1, step 3, eval 3, step 6, eval 6, step 7, eval 7, finished 7"
    assert saved(run) == [0, 3, 5, 6, 7]
    kinds = [event["type"] for event in run.read_events()]
    assert (kinds[:2], kinds[-2:]) == (["started", "checkpoint"], ["checkpoint", "finished"])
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
    assert story(run) == "started, step 1, step 2, finished 2"
    assert saved(run) == [0, 1, 2]
    assert events(run, "started")[0]["sync_bn"] is False  # 16 samples for each rank


@pytest.mark.parametrize("ranks", [2, 4])
def test_evaluation_counts_each_sample_once(tmp_path, ranks):
    val = [1, 2, 3, 4, -5]
    save_file({"fc.weight": np.array([[1], [0]], np.float32)}, tmp_path / "start.safetensors")
    process, run = work(
        ranks,
        tmp_path,
        model=LINEAR | {"weights": "start.safetensors"},
        data=scalar_data(tmp_path / "data.npz", [1] * 4, val),
        train={"steps": 1, "batch_size": 4, "optimizer": {"name": "sgd", "lr": 0}},
    )
    assert process.returncode == 0, process.stderr
    (result,) = events(run, "eval")
    assert (result["samples"], result["accuracy"]) == (5, 0.8)
    assert result["loss"] == pytest.approx(np.logaddexp(0, np.negative(val)).mean(), rel=1e-5)


def test_a_blowup_fails_the_job_and_names_its_origin(tmp_path):
    data = scalar_data(tmp_path / "data.npz", [1] * 7 + [np.inf])
    process, run = work(2, tmp_path, model=LINEAR, data=data, train={"batch_size": 4}, guard={"on_blowup": "fail"})
    assert process.returncode == 1
    assert story(run) == "started, step 1, fail 2, failed 2"
    expected = {"rank": 1, "layer": "input", "phase": "forward", "kind": "inf", "count": 1, "action": "fail"}
    assert events(run, "blowup")[0].items() >= expected.items()
    failure = run.read_failure()
    assert (failure.code, failure.repeats, failure.message) == ("blowup", True, events(run, "failed")[0]["message"])
    assert "step 2, rank 1, layer input, phase forward" in failure.message
    assert failure.message in process.stderr
    assert "Traceback" not in process.stderr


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


def test_check_loads_neither_mpi_nor_numba():
    code = "import sys, fusefleet.trainer.inspection.check; print({'mpi4py', 'numba'} & set(sys.modules))"
    assert launch(None, "-c", code).stdout == "set()\n"
