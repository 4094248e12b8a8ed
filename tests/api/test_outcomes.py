"""A job's end follows from codes, and never from the words of a message."""

import pytest

from fusefleet.api.fleets.exit_causes import ExitCause
from fusefleet.api.fleets.next_state import decide_state
from fusefleet.api.fleets.observer import with_events
from fusefleet.api.storage.record import Record
from fusefleet.client import ApiError
from fusefleet.configs.replies import Job, State
from fusefleet.run_folder.event_log import copy_events
from fusefleet.run_folder.folder import RunFolder
from tests.api.harness import service, tiny_spec


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"outcome": "completed", "message": "paused for applause"}, "succeeded"),
        ({"outcome": "stopped_early", "message": "in other words"}, "succeeded"),
        ({"outcome": "paused", "message": ""}, "paused"),
        ({"outcome": "evicted", "message": ""}, "failed"),
        # As 0.1.0 wrote them, whose fleets may outlive an upgrade.
        ({"message": ""}, "succeeded"),
        ({"message": "stopped early: accuracy has not improved for 2 epochs"}, "succeeded"),
        ({"message": "cancelled"}, "cancelled"),
        ({"message": "terminated"}, "failed"),
        ({"message": "evicted"}, "failed"),
    ],
)
def test_only_a_known_outcome_is_a_success(tmp_path, fields, state):
    run = RunFolder.create(tmp_path)
    copy_events(run.events, [{"seq": 1, "time": 0, "type": "finished", "step": 3} | fields])
    record = Record(job=Job(id="a", name="a", state=State.RUNNING, spec={}, total_steps=9, created_at=None))
    assert decide_state(with_events(record, run), None, ExitCause("fleet_lost", "gone"), 0).job.state == state


def test_a_path_that_an_upload_would_mend_has_its_own_code(tmp_path):
    (tmp_path / "outside.npz").touch()
    with service(tmp_path) as server:
        for path in ("missing.npz", str(tmp_path / "outside.npz")):
            with pytest.raises(ApiError) as refused:
                server.client.submit(tiny_spec(path=path, seed="does not exist"))
            codes = {one["path"]: one["code"] for one in refused.value.errors}
            assert codes == {"seed": "invalid", "data.path": "unreachable_path"}
