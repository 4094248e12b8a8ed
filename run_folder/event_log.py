"""`events.jsonl`. Neither appending nor reading costs more as the file grows, and neither keeps any state."""

import bisect
import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json

from fusefleet.configs.events import Event
from fusefleet.system.file_locks import wait_for_lock
from fusefleet.system.strict_json import to_json

Record = dict[str, Any]  # an event as it is stored: its fields, and `seq`, `time` and `type`
LOCK_S = 3.0
_PAGE_BYTES = 1 << 18  # a page of events in one read, since each read makes a busy server's thread wait for the GIL
_BLOCK = 4096  # bytes; a search narrows down to one block, and reads on from there


class Line(NamedTuple):
    start: int  # offsets in the file
    end: int
    event: Record
    text: bytes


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


def lines_after(path: Path, after: int = 0, limit: int | None = None) -> list[Line]:
    """The first `limit` events whose `seq` is above `after`."""
    if not path.exists():
        return []
    with path.open("rb") as file:

        def is_new(offset: int) -> bool:
            line = next(_lines(file, offset), None)
            return line is None or line.event["seq"] > after

        blocks = range(0, size := file.seek(0, os.SEEK_END), _BLOCK)
        start = _BLOCK * max(bisect.bisect_left(blocks, True, key=is_new) - 1, 0) if after > 0 else 0
    newer = (line for line in lines_between(path, start, size, _PAGE_BYTES) if line.event["seq"] > after)
    return list(itertools.islice(newer, limit))


def lines_between(path: Path, start: int, end: int, read_bytes: int = 1 << 16) -> Iterator[Line]:
    """The events whose lines start within these bytes."""
    if start < end:
        with path.open("rb", buffering=read_bytes) as file:
            yield from itertools.takewhile(lambda line: line.start < end, _lines(file, start))


def undoes_after(event: Record) -> int | None:
    """The one rule for which steps stand: this event takes back all that was logged before it of any later step.

    A `resumed` event goes back to its step. A run that finds no checkpoint starts again without one, and then logs a
    step that it has logged before.
    """
    if "step" not in event or event.get("type") not in ("resumed", "step"):
        return None
    return int(event["step"] - (event["type"] == "step"))


@contextmanager
def _appending(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The file, locked and ending in a whole line, and its last `seq`."""
    with path.open("a+b") as file:
        # Another process may append a fleet's final event. That is rare enough to risk where locks do not work, or
        # where the holder is the very rank whose stall is being reported.
        wait_for_lock(file, LOCK_S)
        seq, torn = _tail(file)
        if torn:
            file.truncate(file.seek(-torn, os.SEEK_END))
        yield file, seq


def _lines(file: BinaryIO, offset: int) -> Iterator[Line]:
    """The lines that begin at `offset` or later, skipping damaged ones and one that is still being written."""
    file.seek(max(offset - 1, 0))
    if offset and not file.readline().endswith(b"\n"):
        return
    end = file.tell()
    for text in file:
        if not text.endswith(b"\n"):
            return
        start, end = end, end + len(text)
        try:  # pydantic's parser is the faster, but refuses the lone surrogates of file names that are not UTF-8
            event = json.loads(text) if b"\\ud" in text else from_json(text)
        except ValueError:  # a power cut can leave a run of zeros
            continue
        if type(event) is dict and type(event.get("seq")) is int and type(event.get("step", 0)) is int:
            yield Line(start, end, event, text)


def _tail(file: BinaryIO) -> tuple[int, int]:
    """The last `seq`, and the length of the half line that a killed writer left after it."""
    size, window = file.seek(0, os.SEEK_END), 1024
    while True:
        start = max(size - window, 0)
        seqs = [line.event["seq"] for line in _lines(file, start)]
        if seqs or start == 0:
            file.seek(start)
            return max(seqs, default=0), len(file.read().rpartition(b"\n")[2])
        window *= 4
