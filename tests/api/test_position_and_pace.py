"""A job's place in the queue, and its time left."""

import json
from contextlib import closing
from datetime import UTC, datetime

from pydantic_core import to_jsonable_python

from fusefleet.api.fleets.observer import with_events
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.configs.replies import Job, State
from fusefleet.run_folder.folder import RunFolder


def record(job_id, **fleet):
    spec = {"fleet": fleet, "train": {"batch_size": 10}}
    name = '"queue_position":null'
    return Record(job=Job(id=job_id, name=name, spec=spec, total_steps=101, created_at=datetime.now(UTC)))


def test_each_launchers_queue_is_numbered_in_turn_and_lists_filter_by_state(tmp_path):
    def listed(*states):
        jobs = [json.loads(job) for job in store.page(None, 9, states)[0]]
        assert jobs == [to_jsonable_python(store.shown(store.get(job["id"]).job)) for job in jobs]
        return {job["id"]: job["queue_position"] for job in jobs}

    with closing(Store(tmp_path / "db")) as store:
        for one in (record("a"), record("b"), record("c", priority=1), record("d", launcher="slurm")):
            store.add(one)
        assert listed() == {"a": 2, "b": 3, "c": 1, "d": 1}
        store.put(store.get("c").with_job(state=State.RUNNING))
        store.note(store.get("a").with_job(waiting_for="cores"))
        assert listed(State.QUEUED) == {"a": 1, "b": 2, "d": 1}
        store.delete("a")
        assert listed(State.RUNNING, State.PAUSED) == {"c": None}
        assert listed() == {"b": 1, "c": None, "d": 1}
        assert json.loads(store.page(store.page(None, 1, [State.QUEUED])[1], 1, [State.QUEUED])[0][0])["id"] == "b"


def test_the_time_left_follows_the_pace_since_the_last_start(tmp_path):
    story = [
        ({"type": "started", "time": 0}, None),
        ({"type": "step", "time": 500, "step": 1, "images_per_s": 10}, 100),
        ({"type": "step", "time": 520, "step": 11, "images_per_s": 10}, 180),
        ({"type": "resumed", "time": 9000, "step": 0}, None),
        ({"type": "step", "time": 9001, "step": 1, "images_per_s": None}, None),
        ({"type": "step", "time": 9026, "step": 51, "images_per_s": 10}, 25),
    ]
    now = record("a")
    for seq, (event, left) in enumerate(story, 1):
        with (tmp_path / "events.jsonl").open("a") as file:
            print(json.dumps({"seq": seq, **event}), file=file)
        now = with_events(now, RunFolder(tmp_path))
        assert now.job.seconds_left == left
    assert now.stopped(State.PAUSED).job.seconds_left is None


def test_the_time_trained_leaves_out_pauses_and_crashes(tmp_path):
    story = [("started", 100), ("step", 110), ("finished", 112), ("resumed", 500), ("finished", 501)]
    story += [("started", 900), ("step", 903), ("started", 2000), ("step", 2005), ("failed", 9000)]
    now, earlier = record("a"), record("a").replace(seq=1)
    for seq, (kind, time) in enumerate(story, 1):
        with (tmp_path / "events.jsonl").open("a") as file:
            print(json.dumps({"seq": seq, "type": kind, "time": time, "step": seq, "message": ""}), file=file)
        now = with_events(now, RunFolder(tmp_path))
    assert now.job.seconds_trained == 12 + 3 + 5
    assert with_events(earlier, RunFolder(tmp_path)).job.seconds_trained is None
