import sys
from datetime import UTC, datetime

from fusefleet.cli.jobs.display import position
from fusefleet.cli.terminal import progress
from fusefleet.configs.replies import Job, Progress


def job(**fields):
    fixed = {"id": "a", "name": "a", "spec": {}, "total_steps": 100, "created_at": datetime.now(UTC)}
    return Job(**{"state": "running", "step": 0, **fixed, **fields})


def test_plain_lines_come_at_each_phase_and_then_sparingly(capsys, monkeypatch):
    metrics = {"loss": 0.5, "images_per_s": 1234.0}
    story = {
        0: job(state="starting", progress=Progress(phase="compiling", done=3, total=9)),
        1: job(state="starting", progress=Progress(phase="compiling", done=4, total=9)),
        60: job(step=10, metrics=metrics),
        61: job(step=11, metrics=metrics),
        80: job(step=20, metrics=metrics | {"loss": None}, seconds_left=160),
    }
    plain = progress.ProgressDisplay(sys.stdout, each_phase=True)
    for second, state in story.items():
        monkeypatch.setattr(progress.time, "monotonic", lambda second=second: second)
        plain.show(*position(state))
    plain.say("left out: \x1b[2J.png")
    assert capsys.readouterr().out.splitlines() == [
        "compiling 3/9",
        "training 10/100  loss 0.5000  1,234 images/s",
        "training 20/100  loss nan  1,234 images/s  0:02:40 left",
        "left out: \\x1b[2J.png",
    ]


def test_a_transfer_is_silent_off_a_terminal_until_it_takes_long(capsys, monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    now = 0
    moved = progress.ProgressDisplay(sys.stdout).transfer("downloading")
    for now in (1, 2, 6):
        moved(50_000_000 + 2_000_000 * now, 100_000_000)
    assert capsys.readouterr().out == "downloading 62% of 100.0 MB, at 2.0 MB/s\n"
