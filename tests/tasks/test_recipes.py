"""EMA, Muon, balanced sampling, progressive resizing, `eval_every` and `time_budget`, on real fleets."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from fusefleet.checkpoints.run_state import RunState
from fusefleet.configs.errors import InputError
from fusefleet.configs.layers import build_graph
from fusefleet.configs.resizing import resized
from fusefleet.configs.sections.model import ModelSpec
from fusefleet.configs.spec import validate_spec
from fusefleet.run_folder.folder import RunFolder
from fusefleet.trainer import budget
from fusefleet.trainer.job import open_job
from fusefleet.trainer.schedule import learning_rate
from tests.trainer.fleets import SMALL
from tests.trainer.photos import noise
from tests.trainer.workers import SPEC, CopyOf, Turn, bits, checkpoint, events, take_turns

AUGMENT = ["affine", "elastic", "cutmix", "random_erasing", "gaussian_noise", "rot90"]
EVERYTHING = {
    "model": SMALL | {"batch_norm": {"sync": True}},
    "data": SPEC["data"] | {"sampling": "balanced", "augment": AUGMENT},
    "train": {"steps": 8, "optimizer": "muon", "ema": 0.9, "resolution": {"start": 0.5}, "eval_every": 4, "tta": True},
}
AVERAGED = {"train": {"ema": 0.5, "steps": 14}, "checkpoint": {"every_steps": 1}}
TIMED = {"train": {"steps": None, "time_budget": "2s", "schedule": {"name": "cosine"}, "eval_every": 100}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, local = tmp_path_factory.mktemp("recipes"), {"comms": {"local_steps": 3, "warmup_steps": 1}}
    turns = [
        Turn("whole", EVERYTHING),
        Turn("local", AVERAGED | local),
        Turn("local paused", AVERAGED | local, {5: "pause"}),
    ]
    turns += [Turn("paused", EVERYTHING, {step: "pause"}) for step in (1, 3, 4)]
    turns += [Turn("paused", EVERYTHING), Turn("local paused", AVERAGED | local)]
    turns += [Turn("sharded", AVERAGED | {"comms": {"shard_update": True}}), Turn("summed", AVERAGED)]
    turns += [Turn("timed", TIMED, {5: "pause"}), Turn("timed", TIMED)]
    longer = {"train": TIMED["train"] | {"time_budget": "3s"}}
    assert not any(take_turns(2, folder, [*turns, Turn("longer", longer, before=CopyOf("timed"))]))
    assert take_turns(1, folder, [Turn("alone", EVERYTHING), Turn("averaged", AVERAGED)]) == [0, 0]
    return lambda name: RunFolder(folder / name / "run")


def test_they_resume_with_the_same_bits(runs):
    assert [event["step"] for event in events(runs("paused"), "resumed")] == [1, 3, 4]
    assert bits(runs("paused")) == bits(runs("whole"))
    assert bits(runs("local paused")) == bits(runs("local"))


@pytest.mark.parametrize("pair", [("alone", "whole"), ("sharded", "summed")])
def test_they_do_not_depend_on_the_fleet(runs, pair):
    first, second = (checkpoint(runs(name)).model for name in pair)
    for name, tensor in first.items():
        np.testing.assert_allclose(tensor, second[name], atol=2e-4, err_msg=name)


def test_eval_every_takes_the_place_of_epochs(runs):
    assert [event["step"] for event in events(runs("whole"), "eval")] == [4, 8]


def test_the_average_starts_at_the_first_update_and_has_statistics_of_its_own(runs):
    average = None
    for step in range(1, 15):
        saved = checkpoint(runs("averaged"), f"step-{step}")
        raw, share = saved.solver["raw/c1.weight"], max(0.5, 9 / (step + 8))
        average = raw if average is None else average + share * (raw - average)
        np.testing.assert_allclose(saved.model["c1.weight"], average, atol=1e-6)
    job = open_job(saved.spec, progress=lambda *_: None)
    samples = np.concatenate([batch.samples for batch in job.batches(7)])
    rule, pixels = job.data.preprocessing, job.samples.images.array[job.samples.rows[samples]]
    padded = np.pad((pixels * rule.scale - rule.mean) / rule.std, ((0, 0), (1, 1), (1, 1), (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    outputs = np.einsum("nyxcij,fcij->nyxf", patches, average).reshape(-1, len(average))
    np.testing.assert_allclose(saved.model["b1.running_var"], outputs.var(0, ddof=1), rtol=1e-4)
    assert not np.allclose(saved.model["b1.running_var"], saved.solver["raw/b1.running_var"], rtol=0.01)


def test_a_time_budget_ends_at_the_lowest_rate_across_a_pause_and_can_be_raised(runs):
    for name in ("timed", "longer"):
        last = events(runs(name), "step")[-1]
        assert last["lr"] < 0.02 and last["step"] == events(runs(name), "eval")[-1]["step"]
        assert checkpoint(runs(name)).run_state.progress == 1
    assert checkpoint(runs("longer")).step > checkpoint(runs("timed")).step


@pytest.mark.parametrize("seconds_at", [lambda _: 0.5, lambda step: 0.1 if step < 300 else 2, lambda _: 500])
def test_the_schedule_follows_the_clock_on_a_host_that_slows_down(monkeypatch, seconds_at):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=20.0)  # which starting up has taken
    monkeypatch.setattr(budget, "time", clock)
    job = open_job(validate_spec(SPEC | {"train": {"time_budget": "10m"}}))
    own, run_state, rates = budget.TimeBudget(job, SimpleNamespace(all_gather=lambda value: [value]), 0), RunState(), []
    own.start(0, run_state)
    while run_state.progress < 1:
        rates.append(learning_rate(job.spec.train, step := len(rates) + 1, own.total_steps(step)))
        clock.now += seconds_at(step)
        run_state = own.after(step, seconds_at(step), run_state)
    assert rates[-1] < 0.05 * max(rates) and len(rates) >= 10
    assert 580 < clock.now < 600 or (seconds_at(1) == 500 and len(rates) < 15)


def test_balanced_sampling_evens_the_classes_out_once(tmp_path):
    labels = np.repeat([0, 1, 2], [90, 24, 6])
    np.savez(tmp_path / "d.npz", images=noise(0, (120, 8, 8)), labels=labels)

    def job_with(sampling, weights):
        data = {"path": str(tmp_path / "d.npz"), "val_fraction": 0, "sampling": sampling}
        return open_job(validate_spec({"model": SMALL, "data": data, "train": {"class_weights": weights}}))

    job = job_with("balanced", "balanced")
    for batch in itertools.islice(job.batches(), 3):
        assert len(set(batch.samples)) == 120  # so that repeats are augmented apart
        assert np.abs(np.bincount(labels[batch.samples % 120]) - 40).max() <= 8
    assert job.objective.class_weights == pytest.approx([1, 1, 1])
    assert job_with("uniform", "balanced").objective.class_weights == pytest.approx([40 / 90, 40 / 24, 40 / 6])
    assert "a second time" in job_with("balanced", [1, 4, 15]).notes[-1]


@pytest.mark.parametrize("arch", ["resnet18", "mobilenet_v2", "airnet_s", "unet"])
def test_a_converted_graph_is_resized_as_it_would_be_built(arch):
    whole, small = (
        build_graph(ModelSpec(arch=arch), (3, side, side), 5, per_pixel=arch == "unet") for side in (128, 96)
    )
    assert resized(whole, (96, 96)) == small


def test_a_model_whose_weights_depend_on_the_size_cannot_be_resized():
    linear = {"layers": [{"name": "fc", "op": "linear", "features": "classes"}]}
    with pytest.raises(InputError, match="cannot train at 4×4: its weights depend on the size"):
        open_job(validate_spec(SPEC | {"model": linear, "train": {"resolution": {}}}))
    with pytest.raises(InputError, match="`fc` needs images of the size"):
        resized(build_graph(ModelSpec.model_validate(linear), (3, 8, 8), 5), (4, 4))
