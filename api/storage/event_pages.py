"""Pages of events, as the bytes of the file. Encoding them again would be most of the coordinator's work."""

import itertools
import json
import os
import re

from pydantic_core import from_json

from fusefleet.api.models import page_json
from fusefleet.checkpoints.run_folder import RunFolder

WINDOW_BYTES = 4096
_SEQ = re.compile(rb'\n\{"seq": (\d+),')


def event_page(run: RunFolder, after: int, limit: int) -> bytes:
    """The JSON of a page of the events whose `seq` is above `after`."""
    lines, seqs = event_lines(run, after, limit + 1)
    return page_json(lines[:limit], seqs[limit - 1] if len(lines) > limit else None)


def event_lines(run: RunFolder, after: int, count: int) -> tuple[list[bytes], list[int]]:
    """The JSON of the first `count` events whose `seq` is above `after`, and the `seq` of each."""
    try:
        lines = _lines(run, after, count)
        seqs = [event["seq"] for event in from_json(b"[%b]" % b",".join(lines), allow_inf_nan=False)]
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # the run folder's own reader steps over damage
        events = run.read_events(after, count)
        lines, seqs = [json.dumps(event).encode() for event in events], [event["seq"] for event in events]
    return lines, seqs


def _lines(run: RunFolder, after: int, count: int) -> list[bytes]:
    with (run.path / "events.jsonl").open("rb", buffering=1 << 16) as file:
        low, high = 0, os.fstat(file.fileno()).st_size  # a line starts at `low`, and no wanted line before it
        while after and high - low > WINDOW_BYTES:
            middle = (low + high) // 2
            found = _SEQ.search(os.pread(file.fileno(), WINDOW_BYTES, middle))
            if found and int(found[1]) <= after:
                low = middle + found.start() + 1
            elif found or high - middle <= WINDOW_BYTES:
                high = middle
            else:
                raise ValueError("a very long line")
        file.seek(low)
        wanted = itertools.dropwhile(lambda line: line.endswith(b"\n") and from_json(line)["seq"] <= after, file)
        lines = list(itertools.islice(wanted, count))
        return lines if lines and lines[-1].endswith(b"\n") else lines[:-1]  # the last may still be being written
