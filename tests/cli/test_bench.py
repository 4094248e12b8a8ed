import json
import sys

import pytest

from fusefleet.cli.bench import contestant, trials
from fusefleet.system.topology import Topology

SMALL = ("resnet20:4:4", "--seconds", "0", "--precision", "fp32")


def machine(domains, cores):
    return Topology(tuple(tuple((d * cores + c,) for c in range(cores)) for d in range(domains)))


@pytest.mark.parametrize(
    ("topology", "batch", "splits"),
    [
        (machine(1, 1), 1, [(1, 1)]),
        (machine(1, 2), 32, [(1, 2), (2, 1)]),
        (machine(1, 6), 3, [(1, 6)]),
        (machine(12, 8), 128, [(1, 48), (1, 96), (2, 48), (4, 24), (6, 16), (12, 8)]),
        (machine(12, 8), 8, [(1, 48), (1, 96), (2, 48), (4, 24)]),
    ],
)
def test_the_splits_follow_the_machine_and_the_batch(topology, batch, splits):
    assert trials.splits_for(topology, batch) == splits


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet2"], "resnet20"),
        (["resnet20:big"], "MODEL:SIZE:BATCH"),
        (["resnet20:32:0"], "batch_size"),
        (["--fleet", "0x4"], "RANKSxTHREADS"),
        (["--precision", "fp16"], "fp32, bf16, both"),
        (["--pytorch", "fast"], "eager"),
        (["--seconds", "nan"], "--seconds"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(fusefleet, arguments, message):
    result = fusefleet("bench", *arguments, status=2)
    assert message in result.err


@pytest.mark.parametrize(("text", "sides"), [("v", (4, 6, 8)), ("v:96", (96, 96, 96)), ("v:2x3x5:1", (2, 3, 5))])
def test_a_case_of_volumes_has_three_sides(text, sides):
    assert contestant.parse_case(text, [contestant.Workload("v", (4, 6, 8), 2)]).sides == sides


def test_a_fleet_is_timed_and_named_as_the_best(fusefleet):
    [result] = json.loads(fusefleet("bench", *SMALL, "--fleet", "2x1", "--pytorch", "none", "--json").out)["results"]
    [trial] = result["trials"]
    assert (result["model"], result["size"], result["batch"]) == ("resnet20", 4, 4)
    assert trial["images_per_s"] == sorted(trial["turns"])[2] > 0
    assert result["best"] == {"fleet": {"ranks": 2, "threads": 1}, "precision": "fp32"}


@pytest.mark.peer
@pytest.mark.parametrize("model", ["resnet20", pytest.param("unet", marks=pytest.mark.long)])
def test_pytorch_takes_the_same_step(model):
    case, entry = contestant.parse_case(f"{model}:16:2"), contestant.BenchConfig("eager", 1, tuned_malloc=True)
    trial = trials.run_trial(case, entry, 0)
    assert (trial.problem, len(trial.turns), trial.version[0]) == (None, 5, "2")


@pytest.mark.parametrize("busy", [0, 0.5])
def test_the_table_compares_like_with_like_and_the_best_is_ours(fusefleet, monkeypatch, busy):
    speeds = {("fusefleet", 1): (100, 300), ("fusefleet", 2): (120, 240), ("eager", 1): (50, 400)}

    def given(case, entry, seconds):
        speed = speeds[entry.trainer, entry.ranks][entry.precision == "bf16"]
        return trials.Trial(entry.trainer, entry.ranks, entry.threads, entry.precision, speed, (speed - 1, speed + 1))

    monkeypatch.setattr(trials, "run_trial", given)
    monkeypatch.setattr(trials, "busy_share", lambda topology: busy)
    monkeypatch.setattr("fusefleet.cli.bench.command.find_spec", lambda name: True)
    out = fusefleet("bench", "resnet20", "--fleet", "1x2", "--fleet", "2x1").out
    assert "| resnet20 32×32, batch 128 | fusefleet | 2 × 1 | fp32 | 120.0 (119.0–121.0) | 2.40× |" in out
    assert "| 1 × 2 | bf16 | 300.0 (299.0–301.0) | 0.75× |" in out
    assert ("Other programs used 50%" in out) == ("Other programs" in out) == bool(busy)
    assert out.endswith(": --set fleet.ranks=1 --set fleet.threads=2 --set train.precision=bf16\n")


def test_what_does_not_fit_or_fails_gets_a_row_and_no_best(fusefleet, monkeypatch):
    server = [sys.executable, "-c", "raise SystemExit(3)"]
    monkeypatch.setattr(trials, "started", lambda case, entry: contestant.started(case, entry, server=server))
    out = fusefleet("bench", *SMALL, "resnet20:2048:100000", "--fleet", "1x1", "--pytorch", "none", status=1).out
    assert "not timed: fusefleet ended with status 3" in out
    assert "GiB of memory" in out
    assert "Best" not in out
