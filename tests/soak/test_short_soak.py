import pytest

from tests.soak.rig import why_no_small_disk
from tests.soak.run import FAULTS, soak
from tests.soak.workloads import WORKLOADS


def test_each_kind_of_fault_once(tmp_path):
    no_disk = why_no_small_disk(tmp_path)
    kinds = [kind for kind in FAULTS if not (no_disk and kind == "full_disk")]
    outcome = soak(tmp_path, kinds, len(kinds), seed=0)
    assert outcome.struck == dict.fromkeys(kinds, 1)
    assert outcome.moments.keys() == {"launch", "loading", "training", "evaluation"}
    if no_disk:
        pytest.skip(f"all passed but full_disk: {no_disk}")


@pytest.mark.long
@pytest.mark.parametrize("workload", [name for name in WORKLOADS if name != "plain"])
def test_each_other_workload(workload, tmp_path):
    kinds = ["killed_rank", "killed_coordinator", "kill_in_checkpoint"]
    assert soak(tmp_path, kinds, len(kinds), 0, workload).struck == dict.fromkeys(kinds, 1)
