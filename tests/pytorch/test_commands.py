"""Converting from the shell, and the manual's examples of it."""

import json
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from fusefleet.checkpoints.model_file import read_model_file
from tests.cli.conftest import fusefleet  # noqa: F401
from tests.manual.pages import examples
from tests.trainer.photos import class_folders

pytestmark = pytest.mark.peer

OWN_CODE = """
from torch import nn

def build(num_classes=3):
    print("chatter")
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(4 * 6 * 7, num_classes))

def broken():
    return 1 / 0
"""


def example(start):
    (found,) = (one.text for one in examples("sh", "python") if str(one).startswith(start))
    return found


def test_the_guides_example_trains_a_module_and_loads_it_back(fusefleet, tmp_path):  # noqa: F811
    class_folders(tmp_path / "photos", {"ant": 6, "bee": 6}, (24, 32, 3), ".jpg")
    exec(example("pytorch: from torch"), {})
    exec(example("own-model: from torch"), names := {})
    before = names["model"][0].weight.detach().clone()
    quickly = "--set", "train.steps=2", "--set", "train.reproducible=true", "--set", "fleet.threads=1"
    fusefleet(*example("own-model: fusefleet train --arch net").split()[1:], *quickly)
    exec('load(model, "run/best.h5")', names)
    assert not torch.equal(names["model"][0].weight, before)


def test_the_command_converts_a_function_of_the_users(fusefleet, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_nets.py").write_text(OWN_CODE)
    flags = "--to", "net.safetensors", "--input-shape", "1,8,9"
    complaints = {
        "ZeroDivisionError": ("my_nets:broken", *flags),
        "No module named 'absent'": ("absent:build", *flags),
        "MODULE:FUNCTION": ("resnet18", *flags),
        "fails on a batch of shape (2, 3, 8, 8)": ("my_nets:build", "--to", "net.safetensors", "--image-size", "8"),
        "whole numbers such as 1,64,64": ("my_nets:build", "--to", "net.safetensors", "--input-shape", "8,9"),
    }
    for complaint, arguments in complaints.items():
        assert complaint in fusefleet("convert", *arguments, status=2).err
    assert not list(tmp_path.glob("*net.safetensors*"))
    said = json.loads(fusefleet("convert", "my_nets:build", *flags, "--classes", 7, "--json").out)
    assert (said["classes"], said["input_shape"]) == (7, [1, 8, 9])
    assert read_model_file(tmp_path / "net.safetensors").tensors["3.weight"].shape == (7, 168)


def test_neither_the_coordinator_nor_a_rank_imports_pytorch():
    modules = "cli.jobs.training", "api.server", "trainer.worker", "trainer.inspection.check"
    code = "".join(f"import fusefleet.{name}\n" for name in modules) + "import sys\nassert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
