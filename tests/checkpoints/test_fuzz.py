"""Whatever a file holds, its reader gives a result or a clear error, in bounded time and memory."""

import re

import pytest

from fusefleet.checkpoints.format import write_checkpoint
from tests.checkpoints.examples import checkpoint
from tests.comms.ranks import ROOT
from tests.configs.capped import run_capped

CODE = """
    import pathlib, sys, warnings
    sys.path.insert(0, sys.argv[1])
    from tests.checkpoints import fuzz
    warnings.simplefilter("error")
    getattr(fuzz, sys.argv[2])(pathlib.Path(sys.argv[3]), int(sys.argv[4]))
"""


@pytest.mark.parametrize(
    ("target", "rounds"), [("checkpoint_bytes", 600), ("checkpoint_structure", 300), ("idx", 1500)]
)
def test_only_clear_errors(tmp_path, target, rounds):
    write_checkpoint(tmp_path / "saved.h5", checkpoint())
    (tmp_path / "idx").mkdir()
    outcomes = run_capped(
        CODE, ROOT, target, tmp_path / ("idx" if target == "idx" else "saved.h5"), rounds
    ).splitlines()
    assert len(outcomes) == rounds
    assert set(outcomes) - {"read"} == {"refused"}


def sources_with(pattern):
    folders = ("api", "checkpoints", "cli", "client", "comms", "configs", "kernels", "trainer")
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return [str(path.relative_to(ROOT)) for path in paths if re.search(pattern, path.read_text(), re.MULTILINE)]


def test_one_module_opens_hdf5_files():
    assert sources_with(r"h5py\.(File|h5f\.open)\(") == ["checkpoints/hdf5.py"]


def test_nothing_unpickles():
    assert sources_with(r"^\s*(import|from) (pickle|marshal|shelve|dill|cloudpickle)\b|allow_pickle=True") == []
