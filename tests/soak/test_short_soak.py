import pytest

from tests.soak.rig import why_no_small_disk
from tests.soak.run import FAULTS, soak


def test_each_kind_of_fault_once(tmp_path):
    no_disk = why_no_small_disk(tmp_path)
    kinds = [kind for kind in FAULTS if not (no_disk and kind == "full_disk")]
    outcome = soak(tmp_path, kinds, len(kinds), seed=0)
    assert outcome.struck == dict.fromkeys(kinds, 1)
    assert outcome.moments.keys() == {"launch", "loading", "training", "evaluation"}
    if no_disk:
        pytest.skip(f"all passed but full_disk: {no_disk}")
