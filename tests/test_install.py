"""The package as a stranger gets it: as the Docker image's steps install its wheel, and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import h5py
import psutil
import pytest

from fusefleet.client import Client
from fusefleet.configs.yaml12 import to_yaml
from tests.api.harness import PATIENCE_S, end_processes_under, stopped, tiny_spec, training, until
from tests.image import DOCKER, ROOT, build, run, stages, write_context

COMPOSE = shutil.which("docker-compose", path=os.pathsep.join([str(ROOT / ".tools/compose/bin"), *os.get_exec_path()]))
SAMPLE = {"builtin": "fashion-mnist-sample"}

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


@pytest.fixture(scope="module")
def files():
    """Of the working tree, so that uncommitted edits are tested too."""
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    return [name for name in names if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def context(files, tmp_path_factory):
    write_context(files, folder := tmp_path_factory.mktemp("context"))
    return folder


@pytest.fixture(scope="module")
def image(context, tmp_path_factory):
    return build(context, tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def wheel(image):
    """Its files. It was built from the source distribution, as a release is."""
    with zipfile.ZipFile(next(image.root.glob("opt/dist/*.whl"))) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.endswith("/RECORD")}


@pytest.fixture(scope="module")
def compose():
    if not COMPOSE:
        pytest.skip("needs docker-compose; `make compose` fetches it")
    command = COMPOSE, "--file", DOCKER / "compose.yaml", "config", "--format", "json"
    return json.loads(run(*command, cwd=ROOT, env={"PATH": os.defpath}))


@contextmanager
def container(image, host, command, health_check):
    """Runs until the end of the block, when it must stop at SIGTERM."""
    command, health_check = ([image.here(word, host) for word in words] for words in (command, health_check))
    options = {"env": image.environment, "cwd": image.root, "stdin": subprocess.DEVNULL}
    assert subprocess.run(health_check, capture_output=True, **options).returncode != 0
    with subprocess.Popen(command, **options) as process:
        try:
            until(lambda: process.poll() is not None or not subprocess.run(health_check, **options).returncode)
            assert process.poll() is None
            yield process
            process.terminate()
            assert process.wait(PATIENCE_S) == 0
        finally:
            process.kill()


def client_of(image):
    token = (image.root / "var/lib/fusefleet/token").read_text().strip()
    return Client(image.here("http://127.0.0.1:8470"), token)


def test_the_wheel_holds_every_file_of_every_package_and_nothing_else(files, wheel):
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"].values()
    sources = {f"fusefleet/{name}" for name in files if name.partition("/")[0] in folders}
    assert {"fusefleet/api/routes/jobs.py", "fusefleet/configs/recipes/demo.yaml"} < sources
    assert {name for name in wheel if ".dist-info/" not in name} == sources


def test_a_git_url_installs_the_very_files_of_the_wheel(context, image, wheel, tmp_path):
    # Without the user's git settings, and without the variables that a git hook would hand down.
    plain = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for command in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", *command, cwd=context, env=plain)
    install = image.root / "opt/uv/bin/uv", "pip", "install", "--python", sys.executable, "--no-deps"
    run(*install, "--target", tmp_path, f"git+{context.as_uri()}", cwd=tmp_path)
    assert [name for name, content in wheel.items() if (tmp_path / name).read_bytes() != content] == []


def test_train_works_in_an_environment_that_is_not_activated(image, tmp_path):
    (tmp_path / "spec.yaml").write_text(to_yaml(tiny_spec(steps=3, ranks=2, data=SAMPLE)))
    clean = {"PATH": os.defpath, "HOME": str(tmp_path), "FUSEFLEET_CACHE": image.environment["FUSEFLEET_CACHE"]}
    command = image.root / "opt/fusefleet/bin/fusefleet", "train", "spec.yaml", "--out", "out"
    assert "Finished 3 steps" in run(*command, cwd=tmp_path, env=clean)
    with h5py.File(tmp_path / "out" / "model.h5") as file:
        assert (file.attrs["step"], file["model/fc.weight"].shape) == (3, (10, 8))


def test_the_images_own_command_serves_and_is_healthy_and_not_as_root(image):
    user = dict(stages()[-1])["USER"]
    assert (int(user) > 0, f"useradd --uid {user} " in dict(stages()[-1])["RUN"]) == (True, True)
    command = image.command("ENTRYPOINT") + image.command("CMD")
    with container(image, "coordinator", command, image.command("HEALTHCHECK")), client_of(image) as client:
        assert list(client.jobs()) == []


def test_compose_takes_the_file_and_gives_each_host_the_same_volumes(compose):
    services = compose["services"]
    assert services.keys() == {"coordinator", "worker1", "worker2"}
    for each in services.values():
        assert (Path(each["build"]["context"]) / each["build"]["dockerfile"]).samefile(DOCKER / "Dockerfile")
        assert int(each["shm_size"]) >= 1 << 30
        assert each["volumes"] == services["coordinator"]["volumes"]
    assert {volume["target"] for volume in each["volumes"]} == {
        "/var/lib/fusefleet",
        "/var/cache/fusefleet",
        "/srv/data",
    }
    assert [port["host_ip"] for each in services.values() for port in each.get("ports", ())] == ["127.0.0.1"]


@pytest.mark.skipif(not Path("/usr/sbin/sshd").exists(), reason="needs Debian's openssh-server")
def test_the_composed_hosts_train_a_job_together_over_ssh(compose, image):
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # which sshd needs only as root
    tools, ssh_config = image.root / "opt/fusefleet/bin", image.root / "etc/ssh/ssh_config.d/fusefleet.conf"
    ssh_config.write_text(image.here(ssh_config.read_text()))
    (tools / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {ssh_config} "$@"\n')
    (tools / "ssh").chmod(0o755)
    with ExitStack() as held:
        held.callback(end_processes_under, image.root)
        daemons = set()
        for host in ("worker1", "worker2"):
            service = compose["services"][host]
            script = image.root / host
            script.write_text(image.here((tools / service["entrypoint"][0]).read_text(), host))
            script.chmod((tools / service["entrypoint"][0]).stat().st_mode)
            command = [str(script), *service["command"]]
            daemons.add(held.enter_context(container(image, host, command, service["healthcheck"]["test"][1:])).pid)
        service = compose["services"]["coordinator"]
        for config in service["configs"]:
            Path(image.here(config["target"])).write_text(image.here(compose["configs"][config["source"]]["content"]))
        command = image.command("ENTRYPOINT") + service["command"]
        held.enter_context(container(image, "coordinator", command, image.command("HEALTHCHECK")))
        client = held.enter_context(client_of(image))

        job = training(client, client.submit(tiny_spec(steps=10**8, ranks=2, data=SAMPLE)))
        ancestors = {parent.pid for rank in job.ranks for parent in psutil.Process(rank.pid).parents()}
        assert daemons <= ancestors
        client.pause(job.id)
        job = stopped(client, job)
        assert (job.state, job.restarts, client.checkpoints(job.id)[-1].step) == ("paused", 0, job.step)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs Debian's systemd")
def test_systemd_finds_no_fault_in_the_unit(image, tmp_path):
    (tmp_path / "fusefleet.service").write_text(image.here((ROOT / "docs/examples/fusefleet.service").read_text()))
    result = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "fusefleet.service"], capture_output=True, text=True
    )
    assert (result.returncode, "fusefleet" in result.stdout + result.stderr) == (0, False), result.stderr
