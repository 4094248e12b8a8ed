"""Time whole training steps on one rank, beside PyTorch at its best on the same cores. Run it on an idle machine.

make bench
make bench ARGS="resnet18:160:64 resnet20 --precision bf16"
make bench ARGS="resnet50 --contests threads guard start"

These models are converted first. They need torchvision, segmentation-models-pytorch and dynamic-network-architectures:
make bench ARGS="efficientnet_b0 mobilenet_v3_small densenet121 smp_unet nnunet convnext_tiny --contests start speed"

Volumes, against the faster of PyTorch's two layouts. SegResNet needs MONAI:
make bench ARGS="nnunet3d:40x56x40 nnunet3d:96 segresnet --peers eager"
"""

import argparse
import json
import shlex
import statistics
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.contests import CONTESTS, Row, Rules, prepared
from benchmarks.library_models import USUAL
from fusefleet.cli.bench import contestant
from fusefleet.cli.bench.command import cpu_name
from fusefleet.cli.bench.contestant import Workload
from fusefleet.system.topology import read_topology

DEFAULT_MODELS = ("resnet20", "resnet18", "resnet50", "resnext50_32x4d", "mobilenet_v2", "unet")


def main() -> None:
    options = _parser().parse_args()
    rules = Rules(options.threads, options.precision, options.rounds, options.seconds, tuple(options.peers))
    command = f"make bench ARGS={shlex.quote(' '.join(sys.argv[1:]))}" if sys.argv[1:] else "make bench"
    rows: list[Row] = []
    report = {"cpu": cpu_name(), "command": command, "rules": asdict(rules), "rows": rows}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    print(f"{report['cpu']}, {rules.threads} threads, {rules.precision}, medians of {rules.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder:
        # `start` comes first, and the other contests take the caches that it fills.
        cold, cases = "start" in options.contests, list(enumerate(options.cases))
        made = [prepared(case, Path(folder, str(number)), cold) for number, case in cases]
        for contest in sorted(dict.fromkeys(options.contests), key=lambda name: name != "start"):
            print(f"\n{CONTESTS[contest].__doc__}\n", flush=True)
            for (number, case), (ready, seconds) in zip(cases, made, strict=True):
                rows.append({"contest": contest, "case": asdict(case)} | CONTESTS[contest](ready, rules))
                if contest == "start":
                    rows[-1]["convert_s"] = seconds
                _print_row({"case": f"{case!s:27}"} | _cells(rows[-1]), heading=number == 0)
                options.json.write_text(json.dumps(report, indent=1) + "\n")
    print(f"\nSaved in {options.json}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="*", type=parse_case, default=list(map(parse_case, DEFAULT_MODELS)), help="MODEL[:SIZE[:BATCH]]")
    add("--contests", nargs="+", choices=CONTESTS, default=["speed"])
    add("--precision", choices=["fp32", "bf16"], default="fp32", help="for PyTorch, bf16 is autocast")
    add("--peers", nargs="+", choices=["eager", "compile"], default=["eager", "compile"], help="PyTorch's modes")
    add("--threads", type=int, default=read_topology().usable_cores, help="default: all cores")
    add("--rounds", type=int, default=7)
    add("--seconds", type=float, default=2.0, help="the length of a turn, which is two steps at least")
    add("--json", type=Path, default=Path("runs/bench.json"), help="where the results go")
    return parser


def parse_case(text: str) -> Workload:
    return contestant.parse_case(text, [*contestant.USUAL, *USUAL.values()])


def _cells(row: Row) -> dict[str, str]:
    if "runs" not in row:
        return {key: f"{value:.1f}" for key, value in row.items() if key.endswith("_s")}
    runs, (low, high) = row["runs"], row["ratio_range"]
    digits = 3 if row["contest"] == "guard" else 2
    cells = {f"{name} img/s": f"{run['images_per_s']:.1f}" for name, run in runs.items()}
    cells["speed ratio (range)"] = f"{row['ratio']:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"
    if "our float32" in runs:
        turns = zip(runs["fusefleet"]["rounds"], runs["our float32"]["rounds"], strict=True)
        cells["against our float32"] = f"{statistics.median(bf16 / fp32 for bf16, fp32 in turns):.2f}"
    if "peaks_mib" in row:
        cells["peak MiB"] = " against ".join(f"{mib:.0f}" for mib in row["peaks_mib"])
    if "memory_ratio" in row:
        cells["against"] = row["baseline"]
        cells["peak MiB"] = f"{runs['fusefleet']['peak_mib']:.0f}"
        cells["PyTorch's (ratio)"] = f"{runs[row['baseline']]['peak_mib']:.0f} ({row['memory_ratio']:.2f})"
        cells["above imports"] = f"{row['memory_ratio_above_imports']:.2f}"
        cells["default malloc"] = f"{row['default_malloc_mib']:.0f} ({row['default_malloc_ratio']:.2f})"
    return cells


def _print_row(cells: dict[str, str], heading: bool) -> None:
    """A line of a Markdown table, printed as soon as it is known."""
    widths = [max(len(name), len(cell)) for name, cell in cells.items()]
    lines = [list(cells), ["-" * width for width in widths]] if heading else []
    for line in [*lines, list(cells.values())]:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)


if __name__ == "__main__":
    main()
