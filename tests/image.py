"""The Dockerfile and the compose file, carried out with no container: their paths lie in a folder, and their hosts
and ports on loopback. The final stage's RUN, which installs Debian's ssh and adds a user, is left to the machine."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCKER = ROOT / "docker"
ADDRESSES = {"coordinator": "127.0.0.1", "worker1": "127.0.0.2", "worker2": "127.0.0.3"}


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def stages() -> list[list[tuple[str, str]]]:
    """Each one's instructions, as a word and the rest."""
    found = []
    for word, rest in re.findall(r"(?m)^([A-Z]+) (.*)", (DOCKER / "Dockerfile").read_text().replace("\\\n", "")):
        found += [[]] if word == "FROM" else []
        found[-1].append((word, rest))
    return found


def write_context(files: list[str], to: Path) -> None:
    """Those of the repository's files that the ignore file lets through."""
    allowed = re.findall(r"(?m)^!(.*)", (DOCKER / "Dockerfile.dockerignore").read_text())
    for name in files:
        if any(Path(name).is_relative_to(top) for top in allowed):
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, to / name)


@dataclass
class Image:
    root: Path
    ports: dict[str, int]
    environment: dict[str, str]

    def here(self, text: str, host: str = "coordinator") -> str:
        """A command or a file of that host's, as it is outside its container."""
        text = re.sub(r"(?<![\w/])/(opt|var|srv|etc)/", rf"{self.root}/\1/", text).replace("0.0.0.0", ADDRESSES[host])
        for name, value in (self.ports | {name: ADDRESSES[name] for name in ("worker1", "worker2")}).items():
            text = re.sub(rf"(?<![\w/-]){name}\b", str(value), text)
        return text

    def command(self, word: str) -> list[str]:
        """The final stage's ENTRYPOINT, CMD or HEALTHCHECK."""
        rest = dict(stages()[-1])[word]
        return json.loads(rest[rest.index("[") :])


def build(context: Path, root: Path) -> Image:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        image = Image(root, {"8470": one.getsockname()[1], "2222": other.getsockname()[1]}, {})
    # The stages' base is this Python. Compiling every library ahead would take longer than all the rest.
    base = {"PATH": f"{Path(sys.base_prefix) / 'bin'}:{os.defpath}"}
    building, folder = os.environ | {"UV_COMPILE_BYTECODE": "0"}, root
    for stage in stages():
        image.environment, is_final = dict(base), stage == stages()[-1]
        for word, rest in ((word, image.here(rest)) for word, rest in stage):
            if word == "ENV":
                pairs = (pair.replace("$PATH", base["PATH"]).split("=", 1) for pair in shlex.split(rest))
                image.environment |= dict(pairs)
            elif word == "WORKDIR":
                (folder := Path(rest)).mkdir(parents=True)
            elif word == "RUN" and not is_final:
                run("sh", "-c", rest, cwd=folder, env=building | image.environment)
            elif word == "COPY":
                _copy(shlex.split(rest), context, folder)
    for path in (*image.command("VOLUME"), "/srv/data"):
        Path(image.here(path)).mkdir(parents=True)
    return image


def _copy(words: list[str], context: Path, folder: Path) -> None:
    *sources, target = words
    if sources[0].startswith("--from="):  # the stages have one root here
        assert sources[1:] == [target]
        assert Path(target).is_dir()
        return
    (folder / target).parent.mkdir(parents=True, exist_ok=True)
    for source in (context / name for name in sources):
        if source.is_dir():
            shutil.copytree(source, folder / target, dirs_exist_ok=True)
        else:
            shutil.copy(source, folder / target)
