"""The package as a stranger gets it: from a wheel, and from a git URL, into a clean environment."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import h5py
import pytest

from fusefleet.configs.document import to_yaml
from tests.api.harness import tiny_spec

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv", path=os.pathsep.join([str(ROOT / ".tools" / "bin"), *os.get_exec_path()]))

pytestmark = pytest.mark.skipif(not (UV and (ROOT / ".git").exists()), reason="needs uv and a git checkout")


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository: uncommitted edits are tested too, and builds leave no litter."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    # Without the user's git settings, and without the variables that a git hook would hand down.
    plain = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for command in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", *command, cwd=copy, env=plain)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, cwd=repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_every_package_and_nothing_else(repository, wheel):
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"].values()
    sources = {f"fusefleet/{name}" for name in run("git", "ls-files", *folders, cwd=repository).splitlines()}
    assert {"fusefleet/api/routes/jobs.py", "fusefleet/configs/recipes/demo.yaml"} < sources
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_train_works_in_a_clean_environment(source, repository, wheel, tmp_path):
    run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(UV, "pip", "install", "--python", tmp_path / "env" / "bin" / "python", requirement, cwd=tmp_path)

    spec = tiny_spec(steps=3, ranks=2, data={"builtin": "fashion-mnist-sample"})
    (tmp_path / "spec.yaml").write_text(to_yaml(spec))
    # The environment is not activated, and this one's mpiexec is not on the path.
    clean = {"PATH": os.defpath, "HOME": str(tmp_path), "FUSEFLEET_CACHE": str(tmp_path / "cache")}
    output = run("env/bin/fusefleet", "train", "spec.yaml", "--out", "out", cwd=tmp_path, env=clean)
    assert "Finished 3 steps" in output
    with h5py.File(tmp_path / "out" / "model.h5") as file:
        assert (file.attrs["step"], file["model/fc.weight"].shape) == (3, (10, 8))
