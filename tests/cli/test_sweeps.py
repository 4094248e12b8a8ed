"""`sweep`, `sweeps` and `train --folds`."""

import csv
import io
import json
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.configs.spec import load_spec
from tests.api.harness import LAYERS, TOKEN, read_until, service, started_command, tiny_spec, write_job
from tests.trainer.photos import noise, save

LR = "train.optimizer.lr"


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_a_sweep_is_interrupted_resumed_and_leaves_the_winner(fusefleet, tmp_path):
    search = {"parameters": {LR: {"grid": [1e-9, 0.1, 1e-8]}, "name": {"grid": ["=1+1"]}}, "metric": "loss"}
    spec = write_job(tmp_path / "job", steps=32, sweep=search)
    with started_command("sweep", spec, "--out", "out") as process:
        read_until(process, "trial 0 succeeded")
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.communicate()[0] and process.returncode == 1
    before = rows_of("out/trials.csv")
    assert "Best: trial 1" in fusefleet("sweep", spec, "--out", "out", "--resume").out
    rows = rows_of("out/trials.csv")
    assert list(rows[0]) == ["trial", "job", "state", "steps", "score", LR, "name"] and rows[0] == before[0]
    assert [(row["state"], row["steps"], row["name"]) for row in rows] == [("succeeded", "32", "'=1+1")] * 3
    assert load_spec("out/spec.yaml").train.optimizer.lr == 0.1
    assert read_checkpoint(Path("out/best.h5")).metrics["loss"] == pytest.approx(float(rows[1]["score"]))
    assert "fusefleet sweep" in fusefleet("train", spec, status=2).err
    assert "2 classes" in fusefleet("check", spec).out
    assert (
        "sweep.parameters.seeds: unknown"
        in fusefleet("sweep", spec, "--set", "sweep.parameters={seeds: {grid: [1]}}", status=2).err
    )
    assert not Path("runs").exists()


def test_folds_validate_each_sample_once_keep_groups_together_and_make_an_ensemble(fusefleet, tmp_path):
    for number in range(24):
        save(tmp_path / "photos" / f"{number}.png", noise(number) // 2 + np.uint8(120 * (number % 2)))
    table = "".join(f"{number}.png,{['dark', 'light'][number % 2]},p{number // 2}\n" for number in range(24))
    (tmp_path / "photos" / "labels.csv").write_text(f"path,label,patient\n{table}")
    data = {"path": "photos/labels.csv", "image_size": 8, "split": {"group_by": "patient"}}
    Path("spec.yaml").write_text(json.dumps(tiny_spec(steps=30, data=data, model={"layers": LAYERS})))
    sweep = json.loads(fusefleet("train", "spec.yaml", "--folds", 3, "--out", "out", "--json").out)
    rows = rows_of("out/out_of_fold.csv")
    assert sorted(row["sample"] for row in rows) == sorted(f"{number}.png" for number in range(24))
    assert set(Counter((row["fold"], row["true"]) for row in rows).values()) == {4}
    assert len({(int(row["sample"][:-4]) // 2, row["fold"]) for row in rows}) == 12
    scores = [np.mean([row["label"] == row["true"] for row in rows if row["fold"] == str(fold)]) for fold in range(3)]
    assert [trial["score"] for trial in sweep["trials"]] == pytest.approx(scores)
    assert (sweep["best"]["score"], sweep["best"]["spread"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))

    def light(model):
        return json.loads(fusefleet("predict", model, "photos/5.png", "--json").out)["scores"]["light"]

    members, (own,) = (
        [light(f"out/fold-{fold}") for fold in range(3)],
        (row for row in rows if row["sample"] == "5.png"),
    )
    assert light("out") == pytest.approx(np.mean(members), abs=1e-5)
    assert float(own["score_light"]) == pytest.approx(members[int(own["fold"])], abs=1e-5)


def test_on_a_server_a_user_logs_in_sweeps_local_data_and_shares_it(fusefleet, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    spec = write_job(tmp_path / "job", steps=2, sweep={"parameters": {"seed": {"grid": [1, 2]}}})
    with service(tmp_path) as server:

        def log_in(token, status=0):
            monkeypatch.setattr("sys.stdin", io.StringIO(f"{token}\n"))
            return fusefleet("login", server.url, status=status)

        assert "wrong" in log_in("guess", status=2).err and not (tmp_path / "config").exists()
        log_in(TOKEN)
        token = fusefleet("users", "add", "ada").out.strip()
        fusefleet("users", "add", "grace", "--role", "viewer")
        assert "ada (member)" in log_in(token).out
        assert (tmp_path / "config" / "fusefleet" / "logins.json").stat().st_mode & 0o777 == 0o600
        assert "only an admin" in fusefleet("users", status=2).err

        sweep = json.loads(fusefleet("sweep", spec, "--server", server.url, "--out", "out", "--json").out)
        assert (sweep["owner"], sweep["state"], Path("out/best.h5").exists()) == ("ada", "succeeded", True)
        assert (
            sweep["id"] in fusefleet("sweeps").out
            and sweep["best"]["job"] in fusefleet("sweeps", "show", sweep["id"]).out
        )
        assert fusefleet("share", "sweep", sweep["id"], "grace", "*").out == "Shared with everyone, grace\n"
        assert fusefleet("share", "sweep", sweep["id"], "*", "--remove").out == "Shared with grace\n"
        made = json.loads(fusefleet("tokens", "add", "laptop", "--days", 1, "--json").out)
        assert "laptop" in (listed := fusefleet("tokens").out) and made["token"] not in listed
        fusefleet("tokens", "remove", made["id"])
        fusefleet("sweeps", "delete", sweep["id"])

        log_in(TOKEN)
        fusefleet("users", "remove", "ada")
        assert [line.split()[2:4] for line in fusefleet("audit", "--limit", 2).out.splitlines()[1:]] == [
            ["admin", "delete_user"],
            ["ada", "delete_sweep"],
        ]
        fusefleet("login", server.url, "--forget")
        fusefleet("users", "--server", server.url, status=2)
