"""The first release, installed from this repository's history with the versions that it locked."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.api.harness import PATIENCE_S, environment
from tests.manual.pages import ROOT

COMMIT = "9d793f1"


@dataclass(frozen=True)
class Release:
    source: Path

    @property
    def bin(self):
        return self.source / ".venv" / "bin"

    def run(self, program, *arguments, cwd, **variables):
        """What one of its environment's programs prints."""
        command = [self.bin / program, *map(str, arguments)]
        env = environment(**variables)
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=3 * PATIENCE_S)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    source = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history back to {COMMIT}")
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    install = [ROOT / ".tools/bin/uv", "sync", "--quiet", "--frozen", "--no-dev", "--no-editable"]
    plain = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    subprocess.run([*install, "--python", sys.executable], cwd=source, env=plain, check=True)
    return Release(source)
