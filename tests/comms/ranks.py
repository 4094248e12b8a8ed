"""Run a function from a test module on every rank of a real fleet."""

import atexit
import gc
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
MPIEXEC = Path(sys.executable).with_name("mpiexec")


def launch(ranks, *arguments, environment=None):
    """`python ARGUMENTS` under mpiexec, or with no launcher if `ranks` is None. It must end by itself."""
    launcher = [] if ranks is None else [MPIEXEC, "-n", str(ranks)]
    return subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (environment or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=500,
    )


def call(ranks, function, *arguments, environment=None):
    """Call `function(fleet, *arguments)` on each rank: the ended process, and what the ranks returned."""
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((module, function.__name__, arguments)))
        process = launch(ranks, "-m", "tests.comms.ranks", folder, environment=environment)
        return process, [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("rank-*"))]


def on_ranks(ranks, function, *arguments, environment=None):
    """What `function(fleet, *arguments)` returns on each rank, where all must succeed."""
    process, results = call(ranks, function, *arguments, environment=environment)
    assert process.returncode == 0, process.stdout + process.stderr
    assert len(results) == (ranks or 1)
    return results


def _rank_main(folder):
    gc.set_threshold(50_000)  # as the command does
    atexit.register(gc.freeze)
    from fusefleet.comms.fleet import join

    module, name, arguments = pickle.loads((folder / "call").read_bytes())
    fleet = join()
    result = getattr(importlib.import_module(module), name)(fleet, *arguments)
    (folder / f"rank-{fleet.rank:03}").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _rank_main(Path(sys.argv[1]))
