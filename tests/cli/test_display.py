from datetime import UTC, datetime

from fusefleet.cli import display
from fusefleet.client import Job


def job(**fields):
    times = {"created_at": datetime.now(UTC), "started_at": None, "finished_at": None}
    rest = {"spec": {}, "metrics": {}, "progress": None, "restarts": 0, "ranks": [], "error": None}
    return Job(**{"id": "a", "name": "a", "state": "running", "step": 0, "total_steps": 100, **times, **rest, **fields})


def test_plain_lines_come_at_each_phase_and_then_sparingly(capsys, monkeypatch):
    metrics = {"loss": 0.5, "images_per_s": 1234.0}
    story = {
        0: job(state="starting", progress={"phase": "compiling", "done": 3, "total": 9}),
        1: job(state="starting", progress={"phase": "compiling", "done": 4, "total": 9}),
        60: job(step=10, metrics=metrics),
        61: job(step=11, metrics=metrics),
        80: job(step=20, metrics=metrics | {"loss": None}),
    }
    plain = display.Display(None)
    for second, state in story.items():
        monkeypatch.setattr(display.time, "monotonic", lambda second=second: second)
        plain.update(state, [])
    assert capsys.readouterr().out.splitlines() == [
        "compiling 3/9",
        "training 10/100  loss 0.5000  1,234 images/s",
        "training 20/100  loss nan  1,234 images/s  0:02:40 left",
    ]
