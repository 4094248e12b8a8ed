"""`fusefleet doctor`: whether this machine can train, found out by trying."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import Json
from fusefleet.cli.terminal.progress import open_meter

PATIENCE_S = 120
_TRIAL = {
    "model": {"layers": [{"name": "fc", "op": "linear", "features": "classes"}]},
    "data": {"builtin": "synthetic", "samples": 64, "image_size": 4, "classes": 2, "val_fraction": 0},
    "train": {"steps": 2, "batch_size": 32, "reproducible": True},
    "fleet": {"threads": 1},
    "guard": {"on_blowup": "fail"},
}


class CheckFailed(Exception):
    """What is wrong, and what to do."""


def doctor(
    launcher: Annotated[
        str | None, typer.Option(metavar="PATH", help="The mpiexec to test; by default, the coordinator's own.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find out whether this machine can train.

    It checks the CPU, the kernels, the MPI library and its launcher, with a job of two ranks.

    Example: fusefleet doctor --launcher /usr/bin/mpiexec.openmpi
    """
    checks: dict[str, Callable[[], str]] = {
        "fusefleet": _release,
        "cpu": _cpu,
        "cache": _cache,
        "kernels": _kernels,
        "mpi": lambda: _two_ranks(launcher),
    }
    findings = {}
    for name, check in checks.items():
        try:
            with open_meter(f"checking {name}"):
                ok, detail = True, check()
        except (CheckFailed, OSError, ImportError, RuntimeError) as error:
            ok, detail = False, str(error)
        findings[name] = {"ok": ok, "detail": detail}
        if not as_json:
            print(f"{'ok' if ok else 'FAILED':7}{name:10} {detail}", flush=True)
    if as_json:
        print(json.dumps(findings))
    raise typer.Exit(0 if all(finding["ok"] for finding in findings.values()) else 1)


def _release() -> str:
    from importlib.metadata import version

    return f"{version('fusefleet')}, Python {sys.version.split()[0]}"


def _cpu() -> str:
    import psutil

    from fusefleet.kernels.microkernels.trial import proven_host
    from fusefleet.system.topology import read_topology

    topology, (target, notes) = read_topology(), proven_host()
    quota = f", a quota of {topology.quota:g}" if topology.quota < len(topology.cpus) else ""
    return (
        f"{target.cpu} ({target.isa.name}, {'with' if target.isa.bf16_unit else 'no'} bf16 instructions), "
        f"{len(topology.cores)} cores{quota}, {psutil.virtual_memory().available / 2**30:.1f} GiB of memory free"
    ) + "".join(f". {note}" for note in notes)


def _cache() -> str:
    from fusefleet.kernels.codegen.cache import KernelCache
    from fusefleet.kernels.microkernels.trial import proven_host

    folder = KernelCache(proven_host()[0]).folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot write to {folder} ({error.strerror}), so each job compiles afresh; set FUSEFLEET_CACHE"
    return f"{folder.parents[1]}, {shutil.disk_usage(folder).free / 2**30:.1f} GiB free"


def _kernels() -> str:
    import numpy as np

    from fusefleet.kernels import conv

    random = np.random.default_rng(0)
    x, weight = random.standard_normal((2, 8, 6, 6), np.float32), random.standard_normal((8, 8, 3, 3), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (2, 3))
    error = np.abs(conv(x, weight).y - np.einsum("nchwij,fcij->nfhw", windows, weight)).max()
    if not error < 1e-2:
        raise CheckFailed(f"a convolution is off by {error:.2g}; do not train here, and please report this CPU")
    return "a compiled convolution agrees with numpy"


def _two_ranks(launcher: str | None) -> str:
    from fusefleet.api.children import FUSEFLEET
    from fusefleet.api.launchers.mpi import find_mpiexec
    from fusefleet.run_folder.folder import RunFolder

    launcher = launcher or find_mpiexec()
    with tempfile.TemporaryDirectory() as folder:
        spec, run = Path(folder, "spec.json"), RunFolder(Path(folder, "run"))
        spec.write_text(json.dumps(_TRIAL))
        status, output = _run([launcher, "-n", "2", *FUSEFLEET, "worker", str(spec), "--out", str(run.path)])
        if status or not (last := run.find_checkpoint("step-2")):
            ending = f"did not end in {PATIENCE_S} s" if status is None else f"ended with status {status}"
            raise CheckFailed(f"a job of two ranks under {launcher} {ending}:\n" + "\n".join(output.splitlines()[-15:]))
        plan = run.load_checkpoint(last.step).plan
    if plan["ranks"] != 2:
        raise CheckFailed(f"{launcher} does not belong to the library {plan['mpi']}: its ranks did not meet")
    return f"{plan['mpi']} under {launcher}: two ranks trained together"


def _run(command: list[str]) -> tuple[int | None, str]:
    import psutil

    with tempfile.TemporaryFile() as output:
        # Open MPI would count the two ranks against the cores of a small machine.
        environment = {"OMPI_MCA_rmaps_base_oversubscribe": "1"} | dict(os.environ)
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
        try:
            status = process.wait(PATIENCE_S)
        except psutil.TimeoutExpired:
            status = None
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.Error):
                    member.send_signal(signal.SIGKILL)
        output.seek(0)
        return status, output.read().decode(errors="replace").strip()
