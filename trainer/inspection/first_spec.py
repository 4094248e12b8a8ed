"""A first spec for an upload. The coordinator runs this as a process, since it opens no user's file itself.

The arguments are the upload's path and its name. It prints YAML.
"""

import sys
from contextlib import suppress
from pathlib import Path

from fusefleet.configs.errors import InputError
from fusefleet.configs.recipes.starter import starter_spec
from fusefleet.configs.spec import validate_spec
from fusefleet.configs.yaml12 import to_yaml
from fusefleet.system.text import encodable
from fusefleet.trainer.data.opening import open_dataset
from fusefleet.trainer.data.starting import find_data
from fusefleet.trainer.inspection.choosing import choose
from fusefleet.trainer.weights.pretrained import read_pretrained

_WEIGHTS = "This upload holds weights. Set `model.arch` to their model, and `data.path` to your images."


def first_spec(upload: Path, name: str) -> str:
    if _holds_weights(upload):
        spec, lines = starter_spec(Path("photos"), None, name), [_WEIGHTS]
    else:
        found, task = find_data(upload)
        choice = choose(found, task, {}, local=False)
        spec, lines = choice.spec, choice.lines
        spec["data"]["path"] = str(name / found.relative_to(upload))
        spec["model"].pop("weights", None)
    return "".join(f"# {line}\n" for line in lines) + to_yaml(spec | {"name": name})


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
    sys.stdout.buffer.write(encodable(first_spec(Path(sys.argv[1]), sys.argv[2])).encode())
