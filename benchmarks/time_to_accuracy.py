"""From the command to an accuracy on Fashion-MNIST's test images, with empty caches. It exits with 1 if we fall short.

python -m benchmarks.time_to_accuracy 93      `train --data` with all its defaults, beside the ResNet-20 recipe
python -m benchmarks.time_to_accuracy 94.5    the `airnet` recipe, beside a PyTorch script of the same
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.racing import ROOT, Runner, race
from fusefleet.trainer.data import fashion_mnist

RECIPES = ROOT / "configs" / "recipes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("percent", choices=["93", "94.5"])
    parser.add_argument("--peer", choices=["eager", "compile"], default="eager", help="PyTorch's mode")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "1"), Path(folder, "2")
        if options.percent == "93":
            ours = Runner.ours(first, "--data", fashion_mnist.locate(), turn_seconds=4)
            race({"the defaults": ours, "ResNet-20": Runner.ours(second, RECIPES / "fashion-mnist.yaml")})
        else:
            ours = Runner.ours(first, RECIPES / "airnet.yaml")
            peer = Runner.peer(second, "benchmarks.peer_airnet", options.peer)
            race({"fusefleet": ours, f"PyTorch, {options.peer}": peer})
        sys.exit(0 if round(100 * ours.accuracy, 6) >= float(options.percent) else 1)


if __name__ == "__main__":
    main()
