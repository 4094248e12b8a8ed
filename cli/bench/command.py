"""`fusefleet bench`: how fast this machine trains, and with which `fleet` and `precision`."""

import json
import platform
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusefleet.cli.terminal.flags import Json
from fusefleet.cli.terminal.printing import warn
from fusefleet.cli.terminal.progress import open_meter
from fusefleet.configs.errors import InputError

if TYPE_CHECKING:
    from fusefleet.cli.bench.trials import Trial

STANDARD = ("resnet20", "resnet18", "resnet50")
_TOO_BUSY = 0.1  # of the CPUs


def bench(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL[:SIZE[:BATCH]]]...",
            help="Built-in models. By default resnet20:32:128, resnet18:224:32 and resnet50:224:32.",
        ),
    ] = None,
    fleet: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RANKSxTHREADS", help="A split to try, such as 2x8. Repeat it for more. By default, a few."
        ),
    ] = None,
    precision: Annotated[str, typer.Option(metavar="NAME", help="`fp32`, `bf16` or `both`.")] = "both",
    pytorch: Annotated[
        str, typer.Option(metavar="MODE", help="If PyTorch is installed: `eager`, `compile`, `both` or `none`.")
    ] = "eager",
    seconds: Annotated[float, typer.Option(min=0, max=3600, metavar="N", help="How long to time each for.")] = 5,
    as_json: Json = False,
) -> None:
    """Find the fastest fleet and precision on this machine.

    It times whole training steps, beside PyTorch's if that is installed, and prints a table to share. Run it on an
    idle machine. The first run takes minutes, since it tunes and compiles for each split.

    Example: fusefleet bench resnet50:224:256 --fleet 1x64 --fleet 8x8
    """
    from fusefleet.cli.bench.contestant import BenchConfig, parse_case
    from fusefleet.cli.bench.trials import busy_share, check_case, parse_split, run_trial, splits_for
    from fusefleet.system.topology import read_topology

    precisions = _chosen("--precision", precision, {"fp32": ["fp32"], "bf16": ["bf16"], "both": ["fp32", "bf16"]})
    modes = {"eager": ["eager"], "compile": ["compile"], "both": ["eager", "compile"], "none": []}
    peers, has_pytorch = _chosen("--pytorch", pytorch, modes), find_spec("torch") is not None
    if not seconds >= 0:
        raise InputError("--seconds must be a number")
    cases, given = list(dict.fromkeys(map(parse_case, models or STANDARD))), list(map(parse_split, fleet or ()))
    for case in cases:
        check_case(case)
    topology, results, busy = read_topology(), [], []
    with open_meter("starting", each_phase=True) as meter:
        for case in cases:
            splits = dict.fromkeys(given or splits_for(topology, case.batch))
            entries = [BenchConfig("fusefleet", threads, own, ranks) for ranks, threads in splits for own in precisions]
            for mode in peers if has_pytorch else ():
                entries += [BenchConfig(mode, topology.usable_cores, own, tuned_malloc=True) for own in precisions]
            trials = []
            for number, entry in enumerate(entries):
                meter.show(f"{case}: {_name(entry.trainer)} {entry.ranks}x{entry.threads}", number, len(entries))
                busy.append(busy_share(topology))
                trials.append(run_trial(case, entry, seconds))
            results.append({"name": str(case)} | _result(asdict(case), trials))
    report = {"machine": _machine() | {"busy": sum(busy) / len(busy)}, "results": results}
    print(json.dumps(report) if as_json else _text(report))
    if peers and not has_pytorch:
        warn("PyTorch is not installed. To time it too: pip install 'fusefleet[torch]'")
    if not all(result["best"] for result in results):
        raise typer.Exit(1)


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())


def _chosen(flag: str, given: str, choices: dict[str, list[str]]) -> list[str]:
    if given not in choices:
        raise InputError(f"{flag} must be one of {', '.join(choices)}, not {given!r}")
    return choices[given]


def _machine() -> dict[str, Any]:
    """Nothing that names the host or its user."""
    from importlib.metadata import version

    from fusefleet.kernels.microkernels.trial import proven_host
    from fusefleet.system.topology import read_memory, read_topology

    topology, target = read_topology(), proven_host()[0]
    machine = {"cpu": cpu_name(), "family": target.cpu, "isa": target.isa.name, "cores": topology.usable_cores}
    return machine | {"domains": len(topology.domains), "memory_bytes": read_memory(), "release": version("fusefleet")}


def _result(case: dict[str, Any], trials: "list[Trial]") -> dict[str, Any]:
    ours = [trial for trial in trials if trial.trainer == "fusefleet" and trial.images_per_s]
    best = max(ours, key=lambda trial: trial.images_per_s or 0, default=None)
    return {key: case[key] for key in ("model", "size", "batch")} | {
        "trials": [asdict(trial) for trial in trials],
        "best": best and {"fleet": {"ranks": best.ranks, "threads": best.threads}, "precision": best.precision},
    }


def _name(trainer: str, version: str | None = None) -> str:
    return trainer if trainer == "fusefleet" else " ".join(filter(None, ("PyTorch", version, trainer)))


def _text(report: dict[str, Any]) -> str:
    """Markdown."""
    machine = report["machine"]
    lines = [
        f"fusefleet {machine['release']} on {machine['cpu']} ({machine['family']}, {machine['isa']}): "
        f"{machine['cores']} core(s) in {machine['domains']} domain(s), {machine['memory_bytes'] / 2**30:.0f} GiB",
        "",
        "| step | trainer | ranks × threads | precision | images/s (slowest and fastest turn) | against PyTorch |",
        "|---|---|---|---|---|---|",
    ]
    for result in report["results"]:
        for trial in result["trials"]:
            cells = [
                result["name"],
                _name(trial["trainer"], trial["version"]),
                f"{trial['ranks']} × {trial['threads']}",
            ]
            lines.append(f"| {' | '.join([*cells, trial['precision'], *_figures(trial, result['trials'])])} |")
    lines.append("")
    if machine["busy"] > _TOO_BUSY:
        lines += [f"Other programs used {machine['busy']:.0%} of the CPUs, so these figures cannot be trusted.", ""]
    for result in report["results"]:
        if best := result["best"]:
            fleet = f"--set fleet.ranks={best['fleet']['ranks']} --set fleet.threads={best['fleet']['threads']}"
            lines.append(f"Best for {result['name']}: {fleet} --set train.precision={best['precision']}")
    return "\n".join(lines)


def _figures(trial: dict[str, Any], trials: list[dict[str, Any]]) -> tuple[str, str]:
    """Its speed, and its ratio to PyTorch's best in the same precision."""
    if not (speed := trial["images_per_s"]):
        return f"not timed: {trial['problem']}", ""
    peers = (one for one in trials if one["trainer"] != "fusefleet" and one["precision"] == trial["precision"])
    peer = max((one["images_per_s"] or 0 for one in peers), default=0)
    ratio = f"{speed / peer:.2f}×" if peer and trial["trainer"] == "fusefleet" else ""
    return f"{speed:,.1f} ({min(trial['turns']):,.1f}–{max(trial['turns']):,.1f})", ratio
