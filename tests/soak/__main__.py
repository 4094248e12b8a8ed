import argparse
import tempfile
import time
from pathlib import Path

from tests.soak.rig import why_no_small_disk
from tests.soak.run import FAULTS, soak
from tests.soak.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description="Seeded faults during real jobs.")
    parser.add_argument("--faults", type=int, default=300, help="in all, divided among the workloads")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=list(FAULTS), default=list(FAULTS))
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    options = parser.parse_args()
    for number, workload in enumerate(options.workloads):
        start, count = time.monotonic(), len(range(number, options.faults, len(options.workloads)))
        with tempfile.TemporaryDirectory(prefix="fusefleet-soak-") as folder:
            if "full_disk" in options.kinds and (reason := why_no_small_disk(Path(folder))):
                print(f"Leaving out full_disk: {reason}")
                options.kinds.remove("full_disk")
            outcome = soak(Path(folder).resolve(), options.kinds, count, options.seed + number, workload)
        took = time.monotonic() - start
        print(
            f"\n{workload}: {outcome.struck.total()} faults in {took:.0f} s: {dict(outcome.struck)}\n"
            f"By moment: {dict(outcome.moments)}. {len(outcome.stalls)} were taken for stalls, and struck again.\n"
            f"All {outcome.jobs} jobs ended with the bits of an undisturbed run, and no process is left.\n"
        )


main()
