import json

import pytest

from fusefleet.api.storage.event_pages import event_page
from fusefleet.run_folder.folder import RunFolder

DAMAGE = {"none": b"", "zeros": bytes(99) + b"\n", "blank": b"\n", "no event": b"[1]\n"}


@pytest.mark.parametrize("longest", [50, 20_000])
@pytest.mark.parametrize("damage", DAMAGE)
def test_pages_are_what_the_run_folders_own_reader_gives(tmp_path, damage, longest):
    run = RunFolder(tmp_path)
    assert json.loads(event_page(run, 0, 5)) == {"items": [], "next": None}
    events = ({"seq": seq, "message": "é" * (longest if seq % 97 == 0 else seq % 40)} for seq in range(1, 401))
    lines = [json.dumps(event).encode() + b"\n" for event in events]
    (tmp_path / "events.jsonl").write_bytes(b"".join([*lines[:200], DAMAGE[damage], *lines[200:], b'{"seq": 401, "me']))
    for after in (*range(0, 400, 7), 395, 399, 400, 10**30):
        expected = {"items": run.read_events(after, 5), "next": str(after + 5) if after < 395 else None}
        assert json.loads(event_page(run, after, 5)) == expected
