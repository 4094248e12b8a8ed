"""The manual's shell and Python examples, run as they are written. Those of one page follow each other in one shell."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import h5py
import pytest

from tests.api.harness import LAYERS, end_processes_under, environment
from tests.manual.pages import ROOT, examples
from tests.trainer.photos import class_folders
from tests.volumes.scans import pairs

OLD_CHECKPOINT = ROOT / "tests/checkpoints/version-1.h5"
SERVE = "fusefleet serve --data-root ~/datasets &\nuntil fusefleet jobs 2>/dev/null; do kill -0 $!; sleep 0.2; done"
BRIEFLY = 'fusefleet() { command fusefleet "${@/=10m/=5s}"; }'

# The keys below are a page, and how one of its examples starts.
BEFORE = {  # what the reader would have done
    "api: export": SERVE,
    "api: api /v1/jobs/$id/metrics": "tensorboard() { test -s logs/*/events.out.tfevents; }",
    "api: api /v1/jobs/$id/predict": "fusefleet status $id --watch",
    "client: from": SERVE,
    "commands: fusefleet init": "mkdir elsewhere && cd elsewhere",
    "commands: fusefleet train spec.yaml --out": "cd ..",
    "commands: id=": SERVE,
    "commands: fusefleet cache": "kept=$FUSEFLEET_CACHE && FUSEFLEET_CACHE=$PWD/cache",
    "commands: fusefleet profile": "FUSEFLEET_CACHE=$kept",
    "files: import": f"cp {OLD_CHECKPOINT} model.h5",
    "using: session": f"fusefleet export {OLD_CHECKPOINT} --to model.onnx",
    "using: from": "fusefleet train spec.yaml --out run",
    "recipes: fusefleet train": BRIEFLY,
    "photographs: fusefleet train": BRIEFLY,
    "scans: fusefleet init": BRIEFLY,
    "README: pip install": "pip() { :; }",  # which tests/test_install.py covers
}
GIVEN = {  # and the names that a piece of Python takes for granted
    "data: np.savez": "import numpy as np; images, labels = np.zeros((2, 8, 8)), np.arange(2)",
    "using: session": "import h5py, json, numpy, onnxruntime\n"
    f"c, h, w = json.loads(h5py.File('{OLD_CHECKPOINT}')['preprocessing'][0])['input_shape']\n"
    "pixels = numpy.zeros((2, h, w, c), 'uint8')",
    "using: image": "import json, numpy as np, onnxruntime; from PIL import Image, ImageOps",
}
LONG = (  # these tune and train whole ResNets
    *("README: pip install", "photographs: ", "scans: ", "client: from"),
    *("using: fusefleet train", "using: python -m"),
)
ELSEWHERE = {  # the tests of those that need more than a shell, or that never end
    "own-model: from torch": "tests/pytorch/test_commands.py",
    "own-model: fusefleet train --arch net": "tests/pytorch/test_commands.py",
    "own-model: fusefleet train --data": "tests/pytorch/test_libraries.py",
    "shared-server: ": "tests/cli/test_sweeps.py",
    "pytorch: from torch": "tests/pytorch/test_commands.py",
    "pytorch: fusefleet": "tests/pytorch/test_libraries.py",
    "README: make demo": ".ci/run",
    "README: source": "tests/manual/test_examples.py",
    "clusters: sbatch": "tests/api/test_launchers.py",
    "clusters: export": "tests/api/test_external.py",
    "commands: fusefleet serve": "tests/cli/test_commands.py",
    "commands: fusefleet bench": "tests/cli/test_bench.py",
    "operating: ": "tests/test_install.py",
    "operators: ": "tests/operators/test_calls.py",
    "security: fusefleet serve": "tests/cli/test_commands.py",
    "sweeps: fusefleet": "tests/cli/test_sweeps.py",
    "users: fusefleet": "tests/cli/test_sweeps.py",
    "volumes: fusefleet train": "tests/volumes/test_predicting.py",
    "volumes: fusefleet init": "tests/volumes/test_plan.py",
}

EXAMPLES = [
    each for each in examples("sh", "python", "yaml") if each.language != "yaml" or each.text.startswith("# spec.yaml")
]
HERE = [each for each in EXAMPLES if not str(each).startswith(tuple(ELSEWHERE))]
RUNS = dict.fromkeys((each.page, str(each).startswith(LONG)) for each in HERE)

pytestmark = pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")


def shell(script, folder, **variables):
    """What it printed. Whatever it has left running is then ended."""
    try:
        socket.create_server(("127.0.0.1", 8470)).close()
    except OSError:
        pytest.skip("the manual's port, 8470, is in use")
    with (folder / "output").open("w") as output:  # not a pipe, which a coordinator would hold open
        env = environment(no_proxy="localhost,127.0.0.1", **variables)
        options = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        script = f"trap 'kill $(jobs -p) 2>/dev/null && wait' EXIT\n{script}"
        with subprocess.Popen(["bash", "-eo", "pipefail", "-c", script], start_new_session=True, **options) as process:
            try:
                process.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                end_processes_under(folder)
    said = (folder / "output").read_text()
    assert (process.returncode, "Traceback" in said) == (0, False), said
    return said


def as_shell(example):
    before, given = ("".join(table[key] for key in table if str(example).startswith(key)) for table in (BEFORE, GIVEN))
    text = example.text.replace(" && ", "\n")  # `bash -e` passes over a failure on the left
    if example.language != "sh":
        text = f"{'python' if example.language == 'python' else 'cat >spec.yaml'} <<'END'\n{given}\n{example.text}END"
    return f"{before}\n{text}\n"


def test_each_key_here_means_an_example():
    keys = (*BEFORE, *GIVEN, *LONG, *ELSEWHERE)
    assert [key for key in keys if not any(str(each).startswith(key) for each in EXAMPLES)] == []
    assert [path for path in ELSEWHERE.values() if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(("page", "is_long"), [pytest.param(*run, marks=[pytest.mark.long] * run[1]) for run in RUNS])
def test_a_pages_examples_run(page, is_long, tmp_path):
    photos = class_folders(tmp_path / "photos", {"ant": 12, "bee": 12}, (24, 32, 3), ".jpg")
    for name in ("more-photos", "tiny", "datasets/tiny"):
        shutil.copytree(photos, tmp_path / name)
    shutil.copytree(photos / "ant", tmp_path / "new")
    shutil.copy(photos / "ant" / "000.jpg", tmp_path / "ant.jpg")
    shutil.copytree(pairs(tmp_path / "scans", count=12) / "images", tmp_path / "new-scans")
    shutil.make_archive(photos, "zip", photos)
    train = {"epochs": 2, "batch_size": 16, "reproducible": True}
    spec = {"model": {"layers": LAYERS}, "data": {"path": "tiny", "image_size": 8}, "train": train}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec | {"fleet": {"threads": 1}}))

    script = "".join(as_shell(each) for each in HERE if (each.page, str(each).startswith(LONG)) == (page, is_long))
    places = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / ".local/share")}
    places["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    shell(script, tmp_path, PATH=f"{sys.prefix}/bin:{os.environ['PATH']}", **places)
    if (tmp_path / "example").exists():
        tuned, scratch = (accuracy_of(tmp_path / "example" / name / "model.h5") for name in ("tuned", "scratch"))
        assert tuned > scratch + 0.1


def accuracy_of(checkpoint):
    with h5py.File(checkpoint) as file:
        return json.loads(file["metrics"][0])["accuracy"]


def test_the_readmes_walk_through_learns_and_leaves_a_checkpoint_that_h5py_reads(tmp_path):
    """Its job is `make demo`'s: two ranks, tuned kernels and real images."""
    (script,) = (each.text for each in EXAMPLES if str(each).startswith("README: source"))
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    said = shell(script, tmp_path)
    assert ("accuracy" in said, "(10, 64) Ankle boot" in said) == (True, True), said

    (log,) = tmp_path.glob("runs/home/jobs/*/run/events.jsonl")
    events = list(map(json.loads, log.read_text().splitlines()))
    last = {event["type"]: event for event in events}
    assert (last["started"]["ranks"], last["eval"]["samples"], last["finished"]["message"]) == (2, 1000, "")
    assert last["eval"]["accuracy"] >= 0.8
    best = max((event for event in events if event["type"] == "eval"), key=lambda event: event["accuracy"])
    with h5py.File(tmp_path / "best.h5") as file:
        assert file.attrs["step"] == best["step"]
        assert file["model/conv1.weight"].shape == (16, 1, 3, 3)
