"""Whole networks from the libraries that people use. They need an environment that has those libraries."""

import json
import runpy
import subprocess
from pathlib import Path

import pytest

from tests.api.harness import FUSEFLEET, environment
from tests.manual.pages import examples
from tests.trainer.photos import class_folders

pytestmark = pytest.mark.long

ZOO = Path(__file__).resolve().parents[3] / "shared" / "zoo.py"
LIBRARIES = ("torchvision", "timm", "segmentation_models_pytorch", "dynamic_network_architectures", "monai")


@pytest.mark.timeout(4 * 3600)
@pytest.mark.parametrize("ranks", [None, 2])
def test_every_2d_model_of_the_zoo_takes_pytorchs_first_step(ranks):
    for library in LIBRARIES:
        pytest.importorskip(library)
    if not ZOO.is_file():
        pytest.skip("../shared/zoo.py, which lists the models, is absent")
    import torch

    from tests.pytorch.comparing import compare_first_step

    for name, (build, shape) in runpy.run_path(str(ZOO))["MODELS"].items():
        if len(shape) == 3:
            torch.manual_seed(0)
            print(name, compare_first_step(build(), shape, ranks))


def run(folder, *arguments):
    done = subprocess.run(
        [*FUSEFLEET, *map(str, arguments)], cwd=folder, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(1800)
def test_a_pretrained_timm_model_is_fine_tuned_with_its_own_preprocessing(tmp_path):
    timm = pytest.importorskip("timm")
    import torch
    from PIL import Image

    from fusefleet.pytorch import load

    class_folders(tmp_path / "photos", {"ant": 8, "bee": 8}, (80, 100, 3), ".png")
    flags = "--arch", "timm:resnet18.a1_in1k", "--pretrained", "--set", "train.steps=2", "--set", "train.batch_size=4"
    run(tmp_path, "train", "--data", "photos", "--out", "run", "--set", "data.image_size=64", *flags)
    module = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2).eval()
    before = module.conv1.weight.detach().clone()
    assert 0 < (load(module, tmp_path / "run" / "model.h5").conv1.weight - before).abs().max() < 0.01
    transform = timm.data.create_transform(**timm.data.resolve_data_config({"input_size": (3, 64, 64)}, model=module))
    with torch.no_grad():
        theirs = module(transform(Image.open(photo := tmp_path / "photos" / "ant" / "000.png"))[None]).softmax(1)[0]
    scores = json.loads(run(tmp_path, "predict", "run/model.h5", photo, "--json"))["scores"]
    assert [scores["ant"], scores["bee"]] == pytest.approx(theirs.tolist(), abs=0.01)


def test_the_manuals_command_converts_a_librarys_model(tmp_path):
    pytest.importorskip("timm")
    (example,) = (one for one in examples("sh") if str(one).startswith("pytorch: fusefleet convert"))
    assert "for 5 classes and images of 3×224×224" in run(tmp_path, *example.text.split()[1:])
