"""The main job, as `make demo` runs it: over HTTP, on two ranks, with tuned kernels and real images."""

import json
import subprocess
import sys
from pathlib import Path

import h5py

RECIPE = Path(__file__).parents[1] / "configs" / "recipes" / "demo.yaml"


def test_the_demo_learns_and_leaves_a_checkpoint_that_h5py_reads(tmp_path):
    subprocess.run([sys.executable, "-m", "fusefleet.cli", "train", RECIPE, "--out", tmp_path], check=True)
    (log,) = tmp_path.glob("coordinator/jobs/*/run/events.jsonl")
    last = {event["type"]: event for event in map(json.loads, log.read_text().splitlines())}
    assert last["started"]["ranks"] == 2
    assert last["eval"]["samples"] == 1000
    assert last["eval"]["accuracy"] >= 0.8
    with h5py.File(tmp_path / "model.h5") as file:
        assert file.attrs["step"] == last["finished"]["step"]
        assert file["model/conv1.weight"].shape == (16, 1, 3, 3)
        assert file["classes"].asstr()[9] == "Ankle boot"
