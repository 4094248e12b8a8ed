"""timm's weights, from pixels to logits, beside PyTorch. The first run downloads 150 MB."""

import json

import numpy as np
import pytest
from PIL import Image

from fusefleet.checkpoints.export import export
from fusefleet.checkpoints.format import CheckpointData
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.job import open_job
from fusefleet.trainer.scoring.models import Models
from fusefleet.trainer.weights.fitting import initial_state
from tests.trainer.photos import noise

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("arch", ["resnet18", "resnet50"])
def test_our_logits_are_pytorchs_and_our_export_loads_there(arch, tmp_path):
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from fusefleet.pytorch.peer_models import build

    pixels = np.stack([Image.fromarray(noise(side, (side, side, 3))).resize((224, 224)) for side in (5, 60)])
    np.savez(tmp_path / "d.npz", **{"train/images": pixels, "train/labels": [0, 999]})
    repository = f"timm/{arch}.a1_in1k"
    spec = validate_spec(
        {"model": {"arch": arch, "weights": f"hf:{repository}"}, "data": {"path": str(tmp_path / "d.npz")}}
    )
    job = open_job(spec)
    data, state = job.data, initial_state(job.graph, spec, job.data)
    checkpoint = CheckpointData(
        step=0,
        model=state,
        solver={},
        classes=data.classes,
        spec=spec,
        preprocessing=data.preprocessing,
        data_fingerprint="",
    )
    with Models([checkpoint], 2) as models:
        engine = models.scorer
        fill(data, data.train, np.arange(2), engine.images, engine.labels)
        ours = engine.evaluate(2).logits[:, 0, 0].copy()

    with (tmp_path / "ours.safetensors").open("wb") as file:
        export(checkpoint, "safetensors", file)
    with open(hf_hub_download(repository, "config.json")) as file:
        config = json.load(file)["pretrained_cfg"]
    images = torch.tensor((pixels / 255 - config["mean"]) / config["std"], dtype=torch.float32).permute(0, 3, 1, 2)
    torch.set_num_threads(1)
    model = build(arch, 3, 1000).eval()
    for path in (hf_hub_download(repository, "model.safetensors"), tmp_path / "ours.safetensors"):
        model.load_state_dict(load_file(path))
        with torch.no_grad():
            np.testing.assert_allclose(ours, model(images), atol=1e-3, rtol=0)
