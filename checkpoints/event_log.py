"""`events.jsonl`. Neither appending nor reading costs more as the file grows, and neither keeps any state."""

import bisect
import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fusefleet.checkpoints.file_locks import wait_for_lock
from fusefleet.checkpoints.strict_json import to_json
from fusefleet.configs.events import Event

Record = dict[str, Any]  # an event as it is stored: its fields, and `seq`, `time` and `type`
LOCK_S = 3.0


def append_event(path: Path, event: Event) -> int:
    """Returns the event's `seq`."""
    with _appending(path) as (file, seq):
        line = to_json({"seq": seq + 1, "time": round(time.time(), 3), "type": event.type, **event.fields()})
        file.write(line.encode() + b"\n")
    return seq + 1


def copy_events(path: Path, records: list[Record]) -> None:
    """Append those of another log's events that this one lacks."""
    if records:
        with _appending(path) as (file, seq):
            file.write(b"".join(to_json(record).encode() + b"\n" for record in records if record["seq"] > seq))


def read_events(path: Path, after: int = 0, limit: int | None = None) -> list[Record]:
    """The first `limit` events whose `seq` is above `after`. A line that is still being written is left for later."""
    if not path.exists():
        return []
    with path.open("rb") as file:

        def is_new(offset: int) -> bool:
            record = next(_records(file, offset), None)
            return record is None or record["seq"] > after

        start = bisect.bisect_left(range(file.seek(0, os.SEEK_END)), True, key=is_new) if after > 0 else 0
        return list(itertools.islice((record for record in _records(file, start) if record["seq"] > after), limit))


@contextmanager
def _appending(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The file, locked and ending in a whole line, and its last `seq`."""
    with path.open("a+b") as file:
        # Another process may have the last word on a fleet. That is rare enough to risk where locks do not work, or
        # where the holder is the very rank whose stall is being reported.
        wait_for_lock(file, LOCK_S)
        seq, torn = _tail(file)
        if torn:
            file.truncate(file.seek(-torn, os.SEEK_END))
        yield file, seq


def _records(file: BinaryIO, offset: int) -> Iterator[Record]:
    """The events whose lines begin at `offset` or later."""
    file.seek(max(offset - 1, 0))
    if offset and not file.readline().endswith(b"\n"):
        return
    for line in file:
        if not line.endswith(b"\n"):
            return
        try:
            record = json.loads(line)
        except ValueError:  # a power cut can leave a run of zeros
            continue
        if isinstance(record, dict) and isinstance(record.get("seq"), int):
            yield record


def _tail(file: BinaryIO) -> tuple[int, int]:
    """The last `seq`, and the length of the half line that a killed writer left after it."""
    size, window = file.seek(0, os.SEEK_END), 1024
    while True:
        start = max(size - window, 0)
        seqs = [record["seq"] for record in _records(file, start)]
        if seqs or start == 0:
            file.seek(start)
            return max(seqs, default=0), len(file.read().rpartition(b"\n")[2])
        window *= 4
