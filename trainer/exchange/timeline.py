"""Each rank's compute, waits and messages, in the JSON trace format that Perfetto opens."""

import time
from collections.abc import Iterator
from typing import Any

from fusefleet.comms.fleet import Fleet, Span


def trace(spans: list[Span], fleet: Fleet | None) -> dict[str, Any]:
    """Collective. Clocks are lined up at the moment when the ranks meet here, so to within the link's latency."""
    if fleet:
        fleet.all_gather(None)
    now = time.perf_counter()
    mine = [(kind, name, start - now, end - now) for kind, name, start, end in spans]
    by_rank = fleet.all_gather(mine) if fleet else [mine]
    origin = min((start for own in by_rank for _, _, start, _ in own), default=0.0)
    return {"traceEvents": [event for rank, own in enumerate(by_rank) for event in _events(rank, own, origin)]}


def _events(rank: int, spans: list[Any], origin: float) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": f"rank {rank}"}}
    for number, (kind, name, start, end) in enumerate(spans):
        common = {"pid": rank, "tid": rank, "cat": kind, "name": name}
        first, last = (round((moment - origin) * 1e6, 1) for moment in (start, end))
        if kind == "message":  # messages overlap, which the format allows only for asynchronous events
            common["id2"] = {"local": number}
            yield from (common | {"ph": "b", "ts": first}, common | {"ph": "e", "ts": last})
        else:
            yield common | {"ph": "X", "ts": first, "dur": round(last - first, 1)}
