"""Metrics as CSV and for TensorBoard, from event logs that are written here."""

import csv
import json
import math
import struct
import tracemalloc

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from fusefleet.api.dashboard.history import History
from fusefleet.api.storage.history import as_csv, as_tensorboard, rows


def write_log(path, events, tail=""):
    lines = (json.dumps({"seq": seq, "time": 100.0 + seq, **event}) + "\n" for seq, event in enumerate(events, 1))
    path.write_text("".join(lines) + tail)
    return path


def steps(first, last, loss):
    return [{"type": "step", "step": step, "epoch": 1, "loss": loss, "lr": 0.5} for step in range(first, last + 1)]


def resumed(step):
    return {"type": "resumed", "step": step, "reason": ""}


def evaluated(step, loss):
    return {"type": "eval", "step": step, "epoch": 1, "loss": loss, "accuracy": 0.75}


def test_each_step_comes_once_as_the_model_last_took_it(tmp_path):
    events = [*steps(1, 2, 1.0), evaluated(2, 7.0), *steps(3, 6, 1.0), evaluated(6, 9.0), resumed(4), *steps(5, 6, 2.0)]
    events += [resumed(2), evaluated(2, 8.0), *steps(3, 5, 3.0), resumed(4), *steps(5, 5, 4.0), evaluated(5, None)]
    log = write_log(tmp_path / "log", events, tail='\0\0\0\n{"seq": 99, "type": "resumed", "step": 0}')
    table = list(csv.DictReader(b"".join(as_csv(rows(log))).decode().splitlines()))
    assert [(row["step"], row["loss"], row["val_loss"], row["accuracy"]) for row in table] == [
        ("1", "1.0", "", ""),
        ("2", "1.0", "8.0", "0.75"),
        ("3", "3.0", "", ""),
        ("4", "3.0", "", ""),
        ("5", "4.0", "", "0.75"),
    ]


def test_a_job_that_has_not_started_has_only_a_header(tmp_path):
    (header,) = as_csv(rows(tmp_path / "absent"))
    assert header.startswith(b"step,epoch,time,loss,")


def test_the_event_file_is_framed_as_tensorboardx_frames_it(tmp_path):
    log = write_log(tmp_path / "log", [*steps(1, 2, 1.5), evaluated(2, None)])
    rest = whole = b"".join(as_tensorboard(rows(log), 50.0))
    writer, events = RecordWriter(str(tmp_path / "theirs")), []
    while rest:
        (size,) = struct.unpack_from("<Q", rest)
        writer.write(data := rest[12 : 12 + size])
        events.append(Event.FromString(data))
        rest = rest[16 + size :]
    writer.close()
    assert (tmp_path / "theirs").read_bytes() == whole
    assert events[0].file_version == "brain.Event:2"
    assert [(event.step, event.wall_time) for event in events] == [(0, 50), (1, 101), (2, 103)]
    last = {value.tag: value.simple_value for value in events[-1].summary.value}
    assert math.isnan(last.pop("val/loss"))
    assert last == {"train/loss": 1.5, "train/lr": 0.5, "val/accuracy": 0.75}


def test_a_long_run_is_never_held_whole(tmp_path):
    log = write_log(tmp_path / "log", steps(1, 5000, 1.0))
    tracemalloc.start()
    try:
        assert sum(chunk.count(b"\n") for chunk in as_csv(rows(log))) == 5001
        assert tracemalloc.get_traced_memory()[1] < log.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_run_that_starts_again_with_no_checkpoint_undoes_all_its_steps(tmp_path):
    log = write_log(tmp_path / "log", [*steps(1, 3, 1.0), evaluated(3, 7.0), *steps(4, 4, 1.0), *steps(1, 3, 2.0)])
    assert [(row["step"], row["loss"], "val_loss" in row) for row in rows(log)] == [(n, 2.0, False) for n in (1, 2, 3)]
    (shown := History(log)).catch_up()
    curves = shown.curves(0, math.inf)
    assert (curves["step"]["loss"]["mean"], curves["eval"]["step"]) == ([2.0] * 3, [])
