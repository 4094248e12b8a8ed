"""The Fashion-MNIST recipe as a PyTorch user who cares for speed would write it. It prints each epoch's accuracy.

    python -m benchmarks.peer_recipe IDX_FOLDER [--compile]

The data stays in memory as bytes and is augmented a batch at a time, so no DataLoader competes for the cores.
"""

import gzip
import math
import sys
from pathlib import Path

import torch
import yaml
from torch.nn.functional import cross_entropy, pad

from fusefleet.pytorch.peer_models import build

RECIPE = Path(__file__).parents[1] / "configs" / "recipes" / "fashion-mnist.yaml"
SIDE, PADDING = 28, 1


def read(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    def idx(name: str, header: int) -> torch.Tensor:
        path = folder / f"{split}-{name}-ubyte"
        data = path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    return idx("images-idx3", 16).view(-1, SIDE, SIDE), idx("labels-idx1", 8).long()


def augmented(padded: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
    """A random crop and a random flip, in one gather."""
    rows, columns = torch.randint(2 * PADDING + 1, (2, len(samples), 1)) + torch.arange(SIDE)
    columns = torch.where(torch.rand(len(samples), 1) < 0.5, columns.flip(1), columns)
    return padded[samples[:, None, None], rows[:, :, None], columns[:, None, :]]


def main(folder: Path, compiled: bool) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    recipe = yaml.safe_load(RECIPE.read_text())
    epochs, batch = recipe["train"]["epochs"], recipe["train"]["batch_size"]
    sgd = {key: value for key, value in recipe["train"]["optimizer"].items() if key != "name"}
    (images, labels), (test_images, test_labels) = read(folder, "train"), read(folder, "t10k")
    (std, mean), padded = torch.std_mean(images.float()), pad(images, (PADDING,) * 4)

    def normalised(pixels: torch.Tensor) -> torch.Tensor:
        return pixels[..., None].float().sub_(mean).div_(std).permute(0, 3, 1, 2)

    model = build(recipe["model"]["arch"], 1, 10).to(memory_format=torch.channels_last)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight, mode="fan_out")
    forward = torch.compile(model) if compiled else model
    solver = torch.optim.SGD(model.parameters(), **sgd, fused=True)
    steps = epochs * math.ceil(len(labels) / batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(solver, sgd["lr"], steps, cycle_momentum=False)
    for _ in range(epochs):
        model.train()
        for samples in torch.randperm(len(labels)).split(batch):
            solver.zero_grad()
            run = forward if len(samples) == batch else model  # the short batch is not worth compiling
            cross_entropy(run(normalised(augmented(padded, samples))), labels[samples]).backward()
            solver.step()
            schedule.step()
        model.eval()
        with torch.inference_mode():
            guesses = torch.cat([model(normalised(part)).argmax(1) for part in test_images.split(batch)])
        print((guesses == test_labels).float().mean().item(), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--compile" in sys.argv)
