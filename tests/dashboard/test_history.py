"""The downsampled curves, against a plain list of every step."""

import json
import math
import random

import numpy as np
import pytest

from fusefleet.api.dashboard import history, step_series
from fusefleet.api.dashboard.history import History


def append(path, *events):
    with path.open("a") as file:
        file.writelines(json.dumps(event and {"seq": 1} | event) + "\n" for event in events)


def caught_up(kept, low=0, high=math.inf):
    kept.catch_up()
    while (curves := kept.curves(low, high))["read"] < 1:
        kept.catch_up()
    return curves


@pytest.mark.parametrize("seed", range(4))
def test_curves_keep_the_spikes_and_forget_what_was_undone(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(step_series, "MAX_BUCKETS", 32)
    monkeypatch.setattr(step_series, "MAX_POINTS", 20)
    monkeypatch.setattr(history, "BYTES_AT_ONCE", 3000)
    draw, kept, truth, step = random.Random(seed), History(path := tmp_path / "events.jsonl"), {}, 0
    undone = []
    for _ in range(25):
        every = draw.choice([1, 1, 3])
        fresh = {step + every * n: draw.randrange(10**5) for n in range(1, draw.randrange(2, 120))}
        append(path, *({"type": "step", "step": n, "loss": loss} for n, loss in fresh.items()))
        truth, step = truth | fresh, max(fresh)

        whole = caught_up(kept)["step"]
        loss = whole["loss"]
        assert len(whole["step"]) <= 20 and whole["step"] == sorted(set(whole["step"]))
        assert max(loss.get("max", loss["mean"])) == max(truth.values())
        assert min(loss.get("min", loss["mean"])) == min(truth.values())
        assert kept._tracks["step"]._table[:, step_series.EVENTS].sum() == len(truth)
        assert len(kept._tracks["step"]._table) <= 32
        if undone:
            assert max(whole["undone"]["loss"].get("max", whole["undone"]["loss"]["mean"])) == max(undone)

        low = draw.randrange(step)
        near = caught_up(kept, low, low + 10)["step"]
        points = dict(zip(near["step"], near["loss"]["mean"], strict=True))
        assert {n: loss for n, loss in truth.items() if low <= n <= low + 10}.items() <= points.items() <= truth.items()

        if draw.random() < 0.6:
            step = max(step - draw.randrange(80), 0)
            if draw.random() < 0.7:  # else the steps just repeat
                append(path, {"type": "resumed", "step": step})
            append(path, {"type": "step", "step": (step := step + 1), "loss": 5})
            undone += [loss for n, loss in truth.items() if n >= step]
            truth = {n: loss for n, loss in truth.items() if n < step} | {step: 5}


def test_damage_nulls_and_half_a_line_are_stepped_over(tmp_path):
    kept = History(path := tmp_path / "events.jsonl")
    assert caught_up(kept)["step"]["step"] == []
    append(path, {"type": "eval", "step": 1, "loss": None, "accuracy": 0.5}, [], {"type": "step", "step": "x"})
    with path.open("ab", buffering=0) as file:
        file.write(b'\0\0\0\n{"seq": 1, "type": "eval", "step": 2, "lo')
        assert caught_up(kept)["eval"]["accuracy"] == {"mean": [0.5]}
        file.write(b'ss": 3e38}\n')
    assert caught_up(kept)["eval"]["loss"] == {"mean": [None, 3e38]}


def test_snapshots_of_the_layers_are_few_and_spread_over_the_run(tmp_path):
    kept = History(path := tmp_path / "events.jsonl")
    append(path, *({"type": "layer_stats", "step": n, "layer": name} for n in range(1, 2001) for name in "ab"))
    append(path, {"type": "resumed", "step": 1900})
    kept.catch_up()
    steps = kept.layers(None)["steps"]
    assert len(steps) <= history.MAX_SNAPSHOTS and np.diff([0, *steps, 1901]).min() > 0
    assert np.diff([0, *steps, 1900]).max() < 40
    found = kept.layers(1000)
    assert [(one["step"], one["layer"]) for one in found["layers"]] == [(found["step"], "a"), (found["step"], "b")]


@pytest.mark.parametrize("buckets", [1000, 64])
def test_a_steps_smoothed_loss_is_the_same_at_any_zoom(buckets, tmp_path, monkeypatch):
    monkeypatch.setattr(step_series, "MAX_BUCKETS", buckets)
    losses = np.r_[1e38, np.linspace(9, 1, 499) + np.random.default_rng(0).normal(0, 0.2, 499)]
    kept = History(path := tmp_path / "events.jsonl")
    append(path, *({"type": "step", "step": n, "loss": loss} for n, loss in enumerate(losses.tolist(), 1)))
    kept.catch_up()
    for low, high in ((0, math.inf), (250, 350), (299, 301)):
        curve = kept.curves(low, high, smooth=100)["step"]
        smooth = dict(zip(curve["step"], curve["loss"]["smooth"], strict=True))
        assert smooth[300] == pytest.approx(losses[200:300].mean(), rel=1e-5 if buckets == 1000 else 0.02)


def test_the_ranks_means_leave_out_each_fleets_first_step_and_one_reading_blames_nobody(tmp_path):
    def step(number, compute, slow=None):
        return {"type": "step", "step": number, "images_per_s": 1, "compute_s": compute, "slow_rank": slow}

    kept = History(path := tmp_path / "events.jsonl")
    append(path, {"type": "started"}, step(1, [90, 1], 0), step(2, [1, 3], 1), step(3, [1, 3], 1), step(4, [4, 3], 0))
    kept.catch_up()
    assert (kept.ranks()["compute_s"], kept.ranks()["slow_rank"]) == ([2, 3], 1)
    append(path, {"type": "started"}, step(5, [90, 1], 0), step(6, [1, 1]))
    kept.catch_up()
    assert (kept.ranks()["compute_s"], kept.ranks()["slow_rank"]) == ([1, 1], None)
