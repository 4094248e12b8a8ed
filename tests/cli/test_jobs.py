"""The commands that talk to a coordinator. They share one, and one finished job."""

import json
import os
import pty
import signal
from pathlib import Path

import h5py
import pytest

from fusefleet.cli.jobs.watching import last_seq
from fusefleet.client.local import announcing
from tests.api.harness import TOKEN, read_until, run_command, service, started_command, stopped, tiny_spec, write_job

NAME = "[/bold] :smile: $(x)"
HEAVY = {"numpy", "numba", "mpi4py", "h5py", "pydantic", "fastapi", "rich", "click", "pygments"}
PARKED = ("--set", "fleet.launcher=external")  # it stays in the queue, as nobody starts its fleet


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("jobs")) as running:
        yield running


@pytest.fixture(scope="module")
def job(server):
    return stopped(server.client, server.client.submit(tiny_spec(name=NAME)))


@pytest.fixture(autouse=True)
def addressed(fusefleet, server, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_SERVER", server.url)
    monkeypatch.setenv("FUSEFLEET_TOKEN", TOKEN)


def test_jobs_and_status_show_a_job_as_text_and_as_the_api_has_it(fusefleet, server, job):
    answer = server.http.get(f"/v1/jobs/{job.id}").json()
    assert json.loads(fusefleet("status", job.id, "--json").out) == answer
    assert answer in json.loads(fusefleet("jobs", "--state", "succeeded", "--state", "paused", "--json").out)
    assert json.loads(fusefleet("jobs", "--state", "failed", "--json").out) == []
    assert f"{job.id}  {NAME}  succeeded  40/40" in fusefleet("jobs", "--state", "succeeded").out
    text = fusefleet("status", job.id).out
    assert all(part in text for part in (NAME, "succeeded", "40 of 40", "accuracy", "step-40"))
    assert "finished 40 steps with accuracy" in fusefleet("status", job.id, "--watch").out
    assert last_seq(server.client, job.id) == server.client.events(job.id)[-1]["seq"]
    assert fusefleet("status", "\x1b[2J", status=2).err == "error: there is no job \\x1b[2J\n"
    assert "there is no job .." in fusefleet("status", "..", status=2).err


def test_dashboard_prints_a_link_that_signs_in_once(fusefleet, server):
    place, _, code = fusefleet("dashboard").out.strip().partition("#code=")
    assert (place, TOKEN in code) == (f"{server.url}/", False)
    headers = {"Authorization": f"Bearer {code}"}
    assert [server.http.post("/v1/dashboard/session", headers=headers).status_code for _ in range(2)] == [200, 401]
    assert code not in json.loads(fusefleet("dashboard", "--json").out)["url"]


def test_logs_cannot_steer_the_terminal(fusefleet, server, job):
    with (server.home / "jobs" / job.id / "run" / "logs" / "rank-0.log").open("a") as log:
        log.write("a\x1b]0;title\x07\u2028b\n")
    assert fusefleet("logs", job.id, "-f").out.endswith("\na\\x1b]0;title\\x07\\u2028b\n")
    last = json.loads(fusefleet("logs", job.id, "--json").out.splitlines()[-1])
    assert last == {"rank": 0, "line": "a\x1b]0;title\x07\u2028b"}
    lines = fusefleet("logs", job.id, "--events", "-f").out.splitlines()
    assert list(map(json.loads, lines)) == server.client.events(job.id)
    assert "no rank 1" in fusefleet("logs", job.id, "--rank", 1, status=2).err


def test_a_jobs_checkpoint_is_evaluated_by_its_name(fusefleet, server, job):
    scores = json.loads(fusefleet("evaluate", f"job:{job.id}/latest", server.data / "tiny.npz", "--json").out)
    assert (scores["step"], scores["accuracy"]) == (40, job.metrics["accuracy"])


def test_download_goes_by_the_ending(fusefleet, job):
    saved = json.loads(fusefleet("download", job.id, "latest", "--json").out)
    with h5py.File(saved["path"]) as file:
        assert (saved["path"], file.attrs["step"]) == (f"{job.id}-latest.h5", 40)
    fusefleet("download", job.id, "--to", "new/m.TXT")
    assert "# fc.weight" in Path("new/m.TXT").read_text()
    for arguments, named in (
        (("--to", "m.pt"), "end in one of"),
        (("step-7",), "no checkpoint step-7"),
        (("--to", "new/m.TXT/m.h5"), "cannot write"),
    ):
        assert named in fusefleet("download", job.id, *arguments, status=2).err
    assert sorted(os.listdir()) == [saved["path"], "new"]


def test_a_queued_jobs_life_and_ctrl_c_while_it_is_watched(fusefleet, server, tmp_path):
    spec = write_job(tmp_path / "job")
    assert "did you mean `epochs`" in fusefleet("submit", spec, "--set", "train.epoch=1", status=2).err
    submit = ("submit", spec, *PARKED, "--set", "train.steps=7", "--idempotency-key", "k")
    first = fusefleet(*submit)
    job_id = first.out.strip()
    assert "Uploading tiny-" in first.err and "queued (#1)" in first.err
    again = json.loads(fusefleet(*submit, "--json").out)
    assert (again["id"], again["total_steps"]) == (job_id, 7)

    with started_command("status", job_id, "--watch", env=dict(os.environ)) as process:
        read_until(process, r"queued \(#1\)")
        process.send_signal(signal.SIGINT)
        assert (f"Job {job_id} goes on" in process.stdout.read(), process.wait()) == (True, 130)

    paused = fusefleet("pause", "absent", job_id, status=2)
    assert (paused.out, paused.err) == (f"Job {job_id} is paused at step 0 of 7\n", "error: there is no job absent\n")
    assert "`seed` was 0 and is now 1" in fusefleet("resume", job_id, "--set", "seed=1", status=2).err
    resumed = json.loads(fusefleet("resume", job_id, "--set", "fleet.priority=5", "--json").out)
    assert (resumed["queue_position"], resumed["spec"]["fleet"]["priority"]) == (1, 5)
    assert json.loads(fusefleet("cancel", job_id, "--json").out)["state"] == "cancelled"
    assert "is cancelled" in fusefleet("status", job_id, "--watch", status=1).err

    ours, theirs = pty.openpty()
    with open(ours, "r+b", 0) as screen, open(theirs, "rb", 0):
        screen.write(b"n\n")
        with started_command("delete", job_id, env=dict(os.environ), stdin=theirs, stderr=theirs) as process:
            assert process.wait() == 1
        assert b"[y/N]" in screen.read(4096)
    assert json.loads(fusefleet("delete", job_id, "--json").out) == {"id": job_id, "deleted": True}
    assert job_id not in fusefleet("jobs").out


def test_train_with_a_server_that_has_the_data_and_resume_with_watch(fusefleet, server, tmp_path, monkeypatch):
    spec = write_job(tmp_path / "job")
    spec.with_name("tiny.npz").unlink()
    command = ("train", spec, "--out", "out", "--server", server.url, "--json")
    with monkeypatch.context() as without:
        without.delenv("FUSEFLEET_TOKEN")
        assert "FUSEFLEET_TOKEN" in fusefleet(*command, status=2).err
    assert not Path("out").exists()
    job_id = json.loads(fusefleet(*command).out)["id"]
    again = json.loads(fusefleet(*command, "--resume", "--set", "train.steps=41").out)
    assert (again["id"], again["state"], again["step"]) == (job_id, "succeeded", 41)
    assert sorted(os.listdir("out")) == ["best.h5", "model.h5", "spec.yaml"]
    text = fusefleet("resume", job_id, "--set", "train.steps=42", "--watch").out
    assert (text.count("Going on from"), text.count("validation images"), "finished 42 steps" in text) == (1, 1, True)


def test_the_default_homes_token_goes_only_to_its_own_live_coordinator(fusefleet, server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (home := tmp_path / "fusefleet").mkdir()
    (home / "token").write_text(f"{TOKEN}\n")
    monkeypatch.delenv("FUSEFLEET_TOKEN")
    with announcing(home, "http://127.0.0.1:1"):  # only compared, never asked
        assert "needs its token" in fusefleet("jobs", status=2).err
    with announcing(home, server.url):
        fusefleet("jobs", "--server", server.url.replace("127.0.0.1", "localhost"))
    assert "needs its token" in fusefleet("jobs", status=2).err


def test_client_commands_import_nothing_heavy(job, tmp_path):
    spec = write_job(tmp_path, unknown=1)
    for arguments, status in (
        (("--help",), 0),
        (("jobs",), 0),
        (("status", job.id, "--watch"), 0),
        (("download", job.id), 0),
        (("pause", job.id), 2),
        (("submit", spec, "--set", "train.epochs=3"), 2),
    ):
        result = run_command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
        assert (result.returncode, "typer" in imported, imported & HEAVY) == (status, True, set()), arguments
        assert ("httpx" in imported) == (arguments != ("--help",))


def test_a_shell_completes_commands_jobs_and_keys(fusefleet, job, monkeypatch):
    def completions(line):
        words = {"_FUSEFLEET_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        for name, value in words.items():
            monkeypatch.setenv(name, value)
        return fusefleet().out.split()

    assert completions("fusefleet se") == ["serve"]
    assert completions(f"fusefleet logs {job.id[:8]}") == [job.id]
    assert completions("fusefleet init seg") == ["segmentation"]
    assert completions("fusefleet train --set train.optimizer.l") == ["train.optimizer.lr="]


def test_a_spec_with_mistakes_uploads_nothing_and_its_local_data_is_not_one_of_them(fusefleet, server, tmp_path):
    before, flags = server.client.datasets(), ("--set", "train.steps=-5", "--set", "train.batchsize=64")
    said = fusefleet("submit", write_job(tmp_path / "job"), *flags, status=2).err
    assert ("train.steps" in said, "train.batchsize" in said, "data.path" in said) == (True, True, False)
    assert server.client.datasets() == before
