"""A first spec for an upload. The coordinator runs this as a process, since it opens no user's file itself.

The arguments are the upload's path and its name. It prints YAML.
"""

import sys
from contextlib import suppress
from pathlib import Path

from fusefleet.configs.document import to_yaml
from fusefleet.configs.errors import InputError
from fusefleet.configs.recipes.starter import starter_spec
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.opening import holds_image_files, open_dataset
from fusefleet.trainer.data.starting import find_data
from fusefleet.trainer.weights.pretrained import read_pretrained

_ADVICE = {
    "segmentation": "# This upload has masks, so the job labels every pixel.\n",
    "classification": "# With few images, start from ImageNet: in `model`, add `weights: hf:timm/resnet18.a1_in1k`.\n",
    "weights": "# This upload holds weights. Set `model.arch` to their model, and `data.path` to your images.\n",
}


def first_spec(upload: Path, name: str) -> str:
    found, task = find_data(upload)
    spec = starter_spec(found, None, None, task)
    if _holds_weights(upload):
        task, spec = "weights", starter_spec(Path("photos"), None, name)
    else:
        spec["data"]["path"] = str(name / found.relative_to(upload))
        del spec["model"]["weights"]
        if task == "classification" and not holds_image_files(found):  # an upload's name has no ending to show it
            spec["data"].pop("augment", None)
    return _ADVICE[task] + to_yaml(spec | {"name": name})


def _holds_weights(upload: Path) -> bool:
    if upload.is_dir():
        return (upload / "model.safetensors").is_file()
    with suppress(InputError):  # samples and weights come in the same formats
        read_pretrained(str(upload))
        try:
            open_dataset(validate_spec(starter_spec(upload, None, None, find_data(upload)[1])))
        except InputError:
            return True
    return False


if __name__ == "__main__":
    sys.stdout.buffer.write(first_spec(Path(sys.argv[1]), sys.argv[2]).encode(errors="replace"))
