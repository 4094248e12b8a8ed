"""`--help`, `serve` and `worker`."""

import signal
import ssl
import stat
import subprocess

import httpx
import pytest
import trustme

from fusefleet.api.auth import load_token
from fusefleet.api.launchers.mpi import find_mpiexec
from fusefleet.cli.main import COMMANDS
from fusefleet.client import ApiError, Client, ClientError
from fusefleet.run_folder.folder import RunFolder
from tests.api.harness import (
    FUSEFLEET,
    PATIENCE_S,
    TOKEN,
    environment,
    read_until,
    run_command,
    serve_command,
    service,
    started_command,
    tiny_spec,
    write_job,
)


def test_help_lists_the_commands_and_each_has_an_example(fusefleet):
    text = fusefleet("--help").out
    private = {command for command in COMMANDS if command.startswith("_")}
    assert not any(command in text for command in private)
    for command in COMMANDS.keys() - private:
        assert f"  {command} " in text
        assert f"fusefleet {command}" in fusefleet(command, "-h").out.partition("Example")[2]


def test_a_usage_error_exits_with_2(fusefleet):
    assert "--out" in fusefleet("train", "spec.yaml", "--resume", status=2).err
    assert "submit" in fusefleet("sumbit", status=2).err


def test_serve_keeps_a_private_token_that_it_never_prints_and_that_commands_find(fusefleet, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    path = tmp_path / "fusefleet" / "token"
    with started_command("serve", "--port", 0) as process:
        url = read_until(process, r"Listening on (\S+)")[1]
        token = path.read_text().strip()
        assert fusefleet("jobs", "--json").out == "[]\n"
        process.terminate()
        output = process.stdout.read()
        assert (process.wait(), str(path) in output, token in output) == (0, True, False)
    assert (len(token) >= 32, load_token(path.parent)) == (True, token)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "Start one with `fusefleet serve`" in fusefleet("jobs", "--server", url, status=1).err


def test_serve_refuses_a_taken_home_a_taken_port_and_bad_files(fusefleet, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # these two would outlast the command
    monkeypatch.setattr("fusefleet.api.monitoring.logs.start_logging", lambda **_: None)
    (tmp_path / "config.yaml").write_text("limits: {max_rank: 2}")
    with service(tmp_path) as server:
        for flags, named in (
            (("--home", tmp_path / "home", "--port", 0), "another coordinator"),
            (("--home", tmp_path / "other", "--port", server.url.rpartition(":")[2]), "already in use"),
            (("--home", tmp_path / "other", "--port", 0, "--data-root", tmp_path / "absent"), "absent is not a folder"),
            (("--home", tmp_path / "other", "--config", tmp_path / "config.yaml"), "limits.max_rank: unknown key"),
            (("--home", tmp_path / "other", "--tls-cert", tmp_path / "config.yaml"), "must be a PEM certificate"),
        ):
            assert named in fusefleet("serve", *flags, status=2).err
    assert not (tmp_path / "other").exists()


def test_serve_behind_a_proxy_with_tls_and_limits(tmp_path):
    authority, cert, ca = trustme.CA(), tmp_path / "cert.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert)
    authority.cert_pem.write_to_path(ca)
    (tmp_path / "config.yaml").write_text("limits: {max_ranks: 5, memory: 64GiB}")
    flags = (
        "--tls-cert",
        cert,
        "--root-path",
        "ml/",
        "--allow-host",
        "*.example.org",
        "--config",
        tmp_path / "config.yaml",
    )
    with serve_command(tmp_path, *flags, env=environment(FUSEFLEET_TOKEN=TOKEN)) as (_, url):
        assert url.startswith("https://")
        for address in (url, f"{url}/ml"):  # whether or not the proxy strips the prefix
            with Client(address, TOKEN, ca_file=ca) as client, pytest.raises(ApiError, match="the limit is 5"):
                client.validate(tiny_spec(ranks=6))
        with Client(url, TOKEN) as client, pytest.raises(ClientError, match="CERTIFICATE_VERIFY_FAILED"):
            list(client.jobs())
        with httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=ca), trust_env=False) as http:
            assert "/ml/openapi.json" in http.get("/docs", headers={"Host": "train.example.org"}).text
            assert http.get("/docs", headers={"Host": "example.com"}).status_code == 400


def test_the_admin_reaches_their_own_coordinator_though_its_certificate_has_a_public_name(tmp_path):
    trustme.CA().issue_cert("train.example.org").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    options = {"env": environment(XDG_DATA_HOME=str(tmp_path)), "cwd": tmp_path}
    with started_command("serve", "--port", 0, "--tls-cert", "cert.pem", **options) as process:
        read_until(process, "The token is in")
        added = run_command("users", "add", "ada", **options | {"cwd": "/"})
        assert (added.returncode, "ff_" in added.stdout) == (0, True), added.stderr
        trustme.CA().issue_cert("train.example.org").cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
        assert "CERTIFICATE_VERIFY_FAILED" in run_command("users", **options).stderr


def test_worker_runs_under_mpiexec_with_no_coordinator(tmp_path):
    spec = write_job(tmp_path, ranks=2)
    command = [
        find_mpiexec(),
        "-n",
        "2",
        *FUSEFLEET,
        "worker",
        spec,
        "--out",
        tmp_path / "run",
        "--set",
        "train.steps=3",
    ]
    subprocess.run(command, check=True, timeout=PATIENCE_S, stdin=subprocess.DEVNULL)
    assert RunFolder(tmp_path / "run").find_checkpoint("latest").step == 3


def test_worker_names_a_missing_spec(tmp_path):
    result = run_command("worker", tmp_path / "absent.yaml", "--out", tmp_path / "run")
    assert (result.returncode, "absent.yaml" in result.stderr, "Traceback" in result.stderr) == (2, True, False)
    assert not (tmp_path / "run").exists()
