"""A job's metrics, one row for each step, as CSV or as a TensorBoard event file. Memory does not grow with the run."""

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fusefleet.configs.tasks import METRICS
from fusefleet.run_folder.event_log import lines_between, undoes_after

Row = dict[str, Any]

ROWS_AT_ONCE = 200
# Each metric's column, with the type and field of the event behind it, and its tag in TensorBoard.
_METRICS = {
    "loss": ("step", "loss", "train/loss"),
    "lr": ("step", "lr", "train/lr"),
    "images_per_s": ("step", "images_per_s", "speed/images_per_s"),
    "comm_wait_s": ("step", "comm_wait_s", "speed/comm_wait_s"),
    "val_loss": ("eval", "loss", "val/loss"),
    **{score: ("eval", score, f"val/{score}") for score in METRICS},
}
_KINDS = ("step", "eval")
_COLUMNS = ("step", "epoch", "time", *_METRICS)


def rows(path: Path) -> Iterator[Row]:
    """The rows for the events now in the file. Steps that a restart or a rollback undid are left out."""
    size = path.stat().st_size if path.exists() else 0
    returns, latest = list[tuple[int, int]](), 0  # (seq, step) of each rewind that no later rewind goes behind
    for line in lines_between(path, 0, size):
        if (step := undoes_after(line.event)) is not None and step < latest:
            while returns and returns[-1][1] >= step:
                returns.pop()
            returns.append((line.event["seq"], latest := step))
        if line.event.get("type") in _KINDS:
            latest = max(latest, line.event.get("step", 0))
    returns.reverse()
    row: Row = {}
    for event in (line.event for line in lines_between(path, 0, size) if "step" in line.event):
        while returns and returns[-1][0] <= event["seq"]:
            returns.pop()
        if event.get("type") not in _KINDS or (returns and event["step"] > returns[-1][1]):
            continue
        if row and row["step"] != event["step"]:
            yield row
            row = {}
        row |= {name: event.get(name) for name in ("step", "epoch", "time")}
        row |= {name: event[key] for name, (kind, key, _) in _METRICS.items() if kind == event["type"] and key in event}
    if row:
        yield row


def as_csv(table: Iterable[Row]) -> Iterator[bytes]:
    """Every cell is a number or empty, so none needs quoting, and none can be a spreadsheet's formula."""

    def line(row: Row) -> bytes:
        cells = (str(value) if isinstance(value, int | float) else "" for value in map(row.get, _COLUMNS))
        return f"{','.join(cells)}\r\n".encode()

    yield f"{','.join(_COLUMNS)}\r\n".encode()
    yield from _in_chunks(map(line, table))


def as_tensorboard(table: Iterable[Row], start: float) -> Iterator[bytes]:
    from tensorboardX.proto.event_pb2 import Event  # here, since it is slow to load and seldom wanted
    from tensorboardX.record_writer import masked_crc32c

    def framed(event: Any) -> bytes:  # as tensorboardX's own writer does, which can write only to a named file
        data = event.SerializeToString()
        parts = struct.pack("<Q", len(data)), data
        return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)

    def record(row: Row) -> bytes:
        event = Event(step=row["step"], wall_time=row["time"])
        for name, (_, _, tag) in _METRICS.items():
            if name in row:
                event.summary.value.add(tag=tag, simple_value=math.nan if row[name] is None else row[name])
        return framed(event)

    yield framed(Event(wall_time=start, file_version="brain.Event:2"))
    yield from _in_chunks(map(record, table))


def _in_chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    while chunk := b"".join(itertools.islice(pieces, ROWS_AT_ONCE)):
        yield chunk
