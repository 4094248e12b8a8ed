"""Pages of events, as the bytes of the file. Encoding them again would be most of the coordinator's work."""

from fusefleet.api.models import page_json
from fusefleet.run_folder.event_log import lines_after
from fusefleet.run_folder.folder import RunFolder


def event_page(run: RunFolder, after: int, limit: int) -> bytes:
    """The JSON of a page of the events whose `seq` is above `after`."""
    lines, seqs = event_lines(run, after, limit + 1)
    return page_json(lines[:limit], seqs[limit - 1] if len(lines) > limit else None)


def event_lines(run: RunFolder, after: int, count: int) -> tuple[list[bytes], list[int]]:
    """The JSON of the first `count` events whose `seq` is above `after`, and the `seq` of each."""
    lines = lines_after(run.events, after, count)
    return [line.text for line in lines], [line.event["seq"] for line in lines]
