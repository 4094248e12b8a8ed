"""Two hosts on a slow link: how much of the allreduce is hidden, beside DistributedDataParallel; and what follows for
many hosts. Run it as root on an idle machine.

python -m benchmarks.link
python -m benchmarks.link --comms '{local_steps: 16}' '{compression: powersgd}'
"""

import argparse
import math
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

import yaml

from benchmarks import hosts as two
from benchmarks.pair import Pair, started
from benchmarks.scaling import Layer, Network, scaled, step_seconds
from benchmarks.steps import parse_case
from fusefleet.cli.bench.contestant import BenchConfig, Workload
from fusefleet.cli.bench.trainers import spec_of
from fusefleet.configs.graph import tensor_shapes
from fusefleet.trainer.inspection.profile import profile_job
from fusefleet.trainer.job import open_job

BUCKETS_MIB = (1, 5, 25)  # the last is PyTorch's default
OURS = BenchConfig("fusefleet", threads=1)
TCP_LATENCY_S = 30e-6  # assumed of a switched data-centre network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", type=parse_case, default="resnet18", help="MODEL[:SIZE[:GLOBAL BATCH]]")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only-hidden", action="store_true", help="measure that share alone; it needs many rounds")
    parser.add_argument(
        "--comms",
        nargs="+",
        type=yaml.safe_load,
        metavar="YAML",
        help="measure only the share that each of these hides",
    )
    options = parser.parse_args()
    if reason := two.why_not():
        sys.exit(reason)
    case, layers = options.case, _layers(options.case)
    size = sum(layer.size for layer in layers)
    with two.two_hosts() as hosts, ExitStack() as held:
        field = {
            "no link": held.enter_context(started(case, OURS, None)),
            "allreduce": held.enter_context(started(case, replace(OURS, trainer="allreduce"), hosts)),
        }
        cpu_per_byte = field["allreduce"].take_steps(5) / size  # with the link as fast as the CPU
        step = statistics.median(field["no link"].take_steps(2) for _ in range(7))
        rate = _slow_down(hosts, field["allreduce"], size, step / 2)
        before = hosts.bytes_sent()
        field["overlap"] = held.enter_context(started(case, OURS, hosts))
        assert hosts.bytes_sent() - before > 2 * size, "the ranks bypassed the link"
        for comms in options.comms or ():
            field[str(comms)] = held.enter_context(started(case, replace(OURS, comms=comms), hosts))
        if is_full := not (options.only_hidden or options.comms):
            field["no overlap"] = held.enter_context(started(case, replace(OURS, comms={"overlap": False}), hosts))
            field["DDP"] = held.enter_context(started(case, _best_peer(case, hosts), hosts))
        print(f"{case}, {size / 1e6:.0f} MB of gradient, {rate / 1e6:.0f} Mbit/s")
        # A turn holds a whole number of periods between averages, and so the true share of their cost.
        period = math.lcm(*(comms.get("local_steps", 1) for comms in options.comms or ()))
        _report(_race(field, options.rounds, max(period, 2)))
        if not is_full:
            return

        print("\nThe model against two hosts\n\n| Mbit/s | step, measured | step, modelled |\n|---|---|---|")
        for slower in (1, 2, 4):
            hosts.limit(rate / slower)
            with started(case, OURS, hosts) as fresh:  # it measures the link as it starts
                runs = _race(
                    {"no link": field["no link"], "allreduce": field["allreduce"], "link": fresh}, 1 + 2 // slower
                )
            alone, allreduce, measured = map(statistics.median, runs.values())
            modelled = step_seconds(scaled(layers, alone), Network(TCP_LATENCY_S, size / allreduce, cpu_per_byte), 2)
            print(f"| {rate / slower / 1e6:.0f} | {measured:.2f} s | {modelled:.2f} s |", flush=True)
    _project(layers, case.batch // 2, cpu_per_byte)


def _layers(case: Workload) -> list[Layer]:
    """As one core runs its half of the batch."""
    job = open_job(spec_of(replace(case, batch=case.batch // 2), OURS))
    seconds: dict[tuple[str, bool], float] = defaultdict(float)
    for row in profile_job(job, 2, lambda *_: None).rows:
        seconds[row.layer, row.pass_ == "forward"] += row.seconds
    shapes = tensor_shapes(job.graph)
    return [
        Layer(seconds[name, True], seconds[name, False], 4 * sum(map(math.prod, tensors)))
        for name in (node.name for node in job.graph.nodes)
        for tensors in [[shapes[key] for key in (f"{name}.weight", f"{name}.bias") if key in shapes]]
    ]


def _slow_down(hosts: two.Hosts, allreduce: Pair, size: int, seconds: float) -> float:
    hosts.limit(rate := 8 * size / seconds)
    hosts.limit(rate := rate * min(allreduce.take_steps(1) for _ in range(3)) / seconds)
    return rate


def _best_peer(case: Workload, hosts: two.Hosts) -> BenchConfig:
    entries = [BenchConfig("eager", threads=1, bucket_mib=mib) for mib in BUCKETS_MIB]
    with ExitStack() as held:
        runs = _race(
            {f"{entry.bucket_mib} MiB": held.enter_context(started(case, entry, hosts)) for entry in entries}, 2, 1
        )
    print("DDP's seconds a step, by bucket:", ", ".join(f"{name} {min(times):.2f}" for name, times in runs.items()))
    return min(zip(map(min, runs.values()), entries, strict=True), key=lambda pair: pair[0])[1]


def _race(field: dict[str, Pair], rounds: int, steps: int = 2) -> dict[str, list[float]]:
    runs: dict[str, list[float]] = {name: [] for name in field}
    for number in range(rounds):
        for name in list(field)[:: -1 if number % 2 else 1]:
            runs[name].append(field[name].take_steps(1 if name in ("allreduce", "DDP") else steps))
    return runs


def _report(runs: dict[str, list[float]]) -> None:
    figures = {f"{name}, seconds": times for name, times in runs.items()}
    for name in (name for name in runs if name not in ("no link", "allreduce", "DDP")):
        turns = zip(runs[name], runs["no link"], runs["allreduce"], strict=True)
        figures[f"hidden, {name}"] = [1 - (step - alone) / allreduce for step, alone, allreduce in turns]
    if "DDP" in runs:
        figures["speed against DDP"] = [peer / ours for peer, ours in zip(runs["DDP"], runs["overlap"], strict=True)]
    for name, values in figures.items():
        low, median, high = statistics.quantiles(values)
        print(f"{name:40} {median:.3f} (quartiles {low:.2f} and {high:.2f})", flush=True)


def _project(layers: list[Layer], measured_images: int, cpu_per_byte: float) -> None:
    counts, step = (2, 16, 128, 1024), sum(layer.forward + layer.backward for layer in layers)
    print(f"\nProjected efficiency; {step:.2f} s for {measured_images} images, {cpu_per_byte * 1e9:.1f} ns a byte\n")
    print("| images a core | Gbit/s |", " | ".join(f"{count:,} hosts" for count in counts), "|\n" + "|---" * 6 + "|")
    for images in (measured_images, measured_images // 4):
        own = scaled(layers, seconds := step * images / measured_images)
        for gigabits in (10, 100):
            network = Network(TCP_LATENCY_S, gigabits * 1e9 / 8, cpu_per_byte)
            cells = (f"{seconds / step_seconds(own, network, count):.0%}" for count in counts)
            print(f"| {images} | {gigabits} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
