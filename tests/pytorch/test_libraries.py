"""Whole networks from the libraries that people use. They need an environment that has those libraries."""

import json
import subprocess

import pytest

from benchmarks import library_models
from tests.api.harness import FUSEFLEET, TOKEN, environment, service
from tests.manual.pages import examples
from tests.trainer.photos import class_folders

pytestmark = pytest.mark.long

TORCHVISION = """resnet18 mobilenet_v2 vgg11_bn densenet121 efficientnet_b0 mobilenet_v3_small regnet_y_400mf
    convnext_tiny shufflenet_v2_x0_5 squeezenet1_1"""
TIMM = """resnet26d seresnext26d_32x4d tf_efficientnetv2_b0 convnext_atto mobilenetv4_conv_small cspdarknet53
    legacy_xception"""
NETWORKS = [
    *(f"torchvision:{name}" for name in TORCHVISION.split()),
    *(f"timm:{name}" for name in TIMM.split()),
    *(f"smp:{name}/resnet18" for name in ("Unet", "FPN", "DeepLabV3Plus")),
    "nnunet",
]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_takes_pytorchs_first_step_and_gives_its_logits(name, ranks):
    library = name.partition(":")[0]
    pytest.importorskip(
        {"smp": "segmentation_models_pytorch", "nnunet": "dynamic_network_architectures"}.get(library, library)
    )
    import torch

    from fusefleet.pytorch.libraries import find_source
    from tests.pytorch.comparing import compare_first_step

    torch.manual_seed(0)
    torch.set_num_threads(1)
    if name == "nnunet":
        module, shape = library_models.build(name, 1, 4), (1, 48, 40)
        module.decoder.deep_supervision = True
    else:
        classes, size = (4, 128) if library == "smp" else (7, 64)
        module, shape = find_source(name, pretrained=False).build(3, classes), (3, size, size)
    print(name, ranks, compare_first_step(module, shape, ranks))


def run(folder, *arguments):
    done = subprocess.run(
        [*FUSEFLEET, *map(str, arguments)],
        cwd=folder,
        env=environment(FUSEFLEET_TOKEN=TOKEN),
        capture_output=True,
        text=True,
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


def test_a_librarys_model_is_converted_here_and_trained_on_a_server(tmp_path):
    timm = pytest.importorskip("timm")
    from fusefleet.pytorch import load

    class_folders(tmp_path / "photos", {"ant": 6, "bee": 6}, (32, 32, 3), ".png")
    keys = "train.steps=2", "train.reproducible=true", "data.image_size=32", "fleet.ranks=1", "fleet.threads=1"
    (tmp_path / "there").mkdir()
    with service(tmp_path / "there") as server:
        flags = "--arch", "timm:test_convnext", "--server", server.url, *(f"--set={key}" for key in keys)
        run(tmp_path, "train", "--data", "photos", "--out", "run", *flags)
        assert sorted(upload.is_model for upload in server.client.datasets()) == [False, True]
    load(timm.create_model("test_convnext", num_classes=2), tmp_path / "run" / "model.h5")


def test_the_manuals_command_converts_a_librarys_model(tmp_path):
    pytest.importorskip("timm")
    (example,) = (one for one in examples("sh") if str(one).startswith("pytorch: fusefleet convert"))
    assert "for 5 classes and images of 3×224×224" in run(tmp_path, *example.text.split()[1:])
