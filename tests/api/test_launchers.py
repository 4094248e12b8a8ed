"""Fleets on other hosts, under Open MPI and in Slurm."""

import os
import shlex
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

from benchmarks.hosts import ADDRESSES, ENVIRONMENT, two_hosts, why_not
from fusefleet.api.launchers.base import HostsLostError, Site
from fusefleet.api.launchers.host_probe import HostProbe
from fusefleet.api.launchers.mpi import find_mpiexec
from fusefleet.api.launchers.mpirun import Mpirun
from fusefleet.api.launchers.slurm import Slurm
from fusefleet.api.scheduling.capacity import Capacity
from fusefleet.api.settings import Settings, load_config
from fusefleet.api.storage.home import Home
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.system.topology import Topology
from tests.api.harness import (
    ENDLESS,
    FUSEFLEET,
    processes_under,
    service,
    stopped,
    tiny_spec,
    training,
    until,
    write_job,
)
from tests.api.slurm import slurm, slurm_command, why_no_slurm

CONFIG = "launchers: {lab: {kind: mpirun, hosts: [a, b, c, d], cores: 8, memory: 1GiB, environment: {UCX_TLS: tcp}}}"


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    settings = Settings(home=tmp_path, launchers=load_config(tmp_path / "config.yaml").launchers)

    def cluster(**fleet):
        spec = validate_spec(tiny_spec(fleet={"launcher": "lab", **fleet}, train={"batch_size": 128}))
        launcher = settings.launcher(spec.fleet.launcher)
        site = Site(Home(tmp_path), Capacity(Topology((((0,),),)), 1 << 30))

        def place(busy, lost):
            site.unreachable.update({host: (time.monotonic(), why) for host, why in lost.items()})
            return launcher.free_hosts(spec, site, busy)

        found = launcher.checked_capacity(spec, site)
        return SimpleNamespace(place=place, require_memory=found.require_memory), found.size(spec)

    return cluster


def test_jobs_get_whole_hosts_that_are_free_and_answer(lab):
    assert [lab(**fleet)[1] for fleet in ({}, {"ranks": 2}, {"ranks": 7, "hosts": 2})] == [(4, 8), (2, 8), (7, 2)]
    pair = lab(hosts=2)[0]
    assert pair.place(busy={"a"}, lost={"c": "down"}) == (("b", "d"), 2)
    assert pair.place(busy={"a", "b"}, lost={"c": "down"}) is None
    assert lab(hosts=["d", "a"])[0].place(busy=(), lost={}) == (("d", "a"), 2)
    assert lab(ranks=8, min_ranks=5)[0].place(busy=(), lost={"b": "down"}) == (("a", "c", "d"), 6)
    with pytest.raises(HostsLostError, match=r"b \(down\), which leaves room for 6 rank"):
        lab(ranks=8)[0].place(busy=(), lost={"b": "down"})
    with pytest.raises(InputError, match=r"1\.5 GiB of memory on a host"):
        pair.require_memory(3 << 30, 2)


@pytest.mark.parametrize(
    ("fleet", "named"),
    [
        ({"launcher": "lap"}, "did you mean `lab`"),
        ({"hosts": ["elsewhere"]}, "has no host `elsewhere`"),
        ({"hosts": ["-oProxyCommand=x"]}, "fleet.hosts: should be"),
        ({"hosts": 5}, "has 4 host"),
        ({"hosts": 3, "ranks": 2}, "cannot use 3 hosts"),
        ({"threads": 9}, "have 8 core"),
        ({"time_limit": "1-02:00:00"}, "only Slurm has one"),
        ({"launcher": "mpirun", "hosts": 2}, "runs on the coordinator's host"),
    ],
)
def test_a_job_can_only_pick_from_what_the_operator_offers(lab, fleet, named):
    with pytest.raises(InputError, match=named):
        lab(**fleet)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("text", "cores"),
    [("a\na\nb\n", None), ("\ufeffa:8\r\n\r\nb:4 # old\r\n", 4), ("# lab\na slots=8 max_slots=2\n b\tslots=16\n", 8)],
)
def test_hosts_can_come_from_either_mpis_hostfile(tmp_path, text, cores):
    (hostfile := tmp_path / "hosts").write_text(text, "utf-8")
    (config := tmp_path / "config.yaml").write_text(f"launchers: {{lab: {{kind: mpirun, hostfile: {hostfile}}}}}")
    launcher = load_config(config).launchers["lab"]
    assert (launcher.hosts, launcher.cores) == (("a", "b"), cores)
    hostfile.write_text("# none")
    with pytest.raises(InputError, match="names no host"):
        load_config(config)


def test_one_silent_host_has_all_asked_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("fusefleet.api.launchers.host_probe.AT_ONCE", 2)
    ssh = script(tmp_path / "ssh", 'case $2 in a|e) ;; *) echo "no route to $2" >&2; exit 255;; esac')

    def silent(*chosen):
        call = HostProbe(ssh, "abcde", chosen, os.environ)
        until(lambda: call.silent() is not None)
        return call.silent()

    assert silent("a", "e") == {}
    assert silent("b") == {host: f"no route to {host}" for host in "bcd"}


@pytest.mark.skipif(why_not() is not None, reason=str(why_not()))
def test_after_a_cut_link_a_job_goes_on_with_fewer_ranks_or_fails_clearly(tmp_path):
    with two_hosts() as hosts:
        mpiexec = script(tmp_path / "mpiexec", f'exec {" ".join(hosts.inside(0))} {find_mpiexec()} "$@"')
        # The stand-in for ssh does not cross the link, so it has to look.
        is_cut = f'[ "$2" = {ADDRESSES[1]} ] && ! ip -n {hosts.names[1]} link show eth0 | grep -q "state UP"'
        ssh = script(tmp_path / "ssh", f'{is_cut} && echo no route >&2 && exit 255\nexec {hosts.enter} "$@"')
        lab = Mpirun(hosts=ADDRESSES, cores=1, mpiexec=mpiexec, ssh=ssh, environment=ENVIRONMENT)
        with service(tmp_path, launchers={"lab": lab}) as server:
            client, fleet = server.client, {"launcher": "lab", "ranks": 2}
            spec = tiny_spec(steps=ENDLESS, fleet=fleet | {"min_ranks": 1}, guard={"stall_seconds": 5})
            # One long epoch, since ranks get more patience while they evaluate or save.
            spec["data"] = {"builtin": "synthetic", "samples": 20_000, "image_size": 8, "val_fraction": 0}
            job, strict = (client.submit(each) for each in (spec, tiny_spec(fleet=fleet)))
            job = training(client, job)
            sent = hosts.bytes_sent()
            until(lambda: hosts.bytes_sent() > sent + 10_000)
            assert client.job(strict.id).waiting_for == "hosts"
            assert [host["jobs"] for host in server.http.get("/v1/fleet").json()["items"]] == [[], [job.id], [job.id]]

            hosts.set_link(is_up=False)
            strict = stopped(client, strict)
            assert (strict.error.code, f"{ADDRESSES[1]} (no route)" in strict.error.message) == ("host_lost", True)
            job = training(client, job)
            assert (len(job.ranks), job.restarts > 0) == (1, True)
            assert server.http.get("/v1/fleet").json()["items"][2]["error"] in ("no route", None)
            client.cancel(job.id)
            assert (stopped(client, job).state, processes_under(server.home)) == ("cancelled", [])


@pytest.mark.skipif(not shutil.which("mpiexec.openmpi"), reason="needs Debian's openmpi-bin")
def test_open_mpi_runs_a_fleet_and_its_killed_rank_is_named(tmp_path):
    with service(tmp_path, launchers={"mpirun": Mpirun(mpi="openmpi")}) as server:
        job = training(server.client, server.client.submit(tiny_spec(steps=ENDLESS, ranks=2, restarts=0)))
        os.kill(job.ranks[1].pid, signal.SIGKILL)
        (crash,) = stopped(server.client, job).crashes
        assert (crash.code, crash.rank, crash.signal, processes_under(server.home)) == ("killed", 1, "SIGKILL", [])


@pytest.fixture(scope="module")
def cluster():
    if reason := why_no_slurm():
        pytest.skip(reason)
    with slurm() as variables:
        yield variables


def test_slurm_jobs_wait_run_outlast_their_time_limit_lose_a_node_and_are_cancelled(tmp_path, cluster):
    partitions = ("main", "closed", "absent")
    environment = cluster | {"SQUEUE_PARTITION": "other", "SCANCEL_PARTITION": "other"}  # as in a user's profile
    launchers = {name: Slurm(partition=name, environment=environment, poll_seconds=0.5) for name in partitions}

    def squeue(partition):
        return slurm_command(cluster, "squeue", "--noheader", f"--partition={partition}", "--format=%j %l %D").split()

    with service(tmp_path, launchers=launchers) as server:
        client, fleet = server.client, {"hosts": 2, "threads": 1, "time_limit": "1:00:00", "max_restarts": 0}
        job, pending, refused = (
            client.submit(tiny_spec(steps=ENDLESS, fleet=fleet | {"launcher": name})) for name in partitions
        )
        refused = stopped(client, refused)
        assert (refused.error.code, "partition" in refused.error.message) == ("launch_failed", True)
        training(client, job)
        assert squeue("main") == [f"fusefleet-{job.id}-1", "1:00:00", "2"]

        # The warning of the limit, without the wait: Slurm looks at the time only twice a minute.
        slurm_command(cluster, "scancel", "--batch", "--signal=USR1", "--partition=main")
        until(lambda: (now := client.job(job.id)).restarts or now.stopped)
        job = training(client, job)
        (resumed,) = until(lambda: [event for event in client.events(job.id) if event["type"] == "resumed"])
        assert [(crash.code, crash.step) for crash in job.crashes] == [("time_limit", resumed["step"])]

        slurm_command(cluster, "scontrol", "update", "nodename=two", "state=down", "reason=test")
        assert stopped(client, job).error.code == "host_lost"
        slurm_command(cluster, "scontrol", "update", "nodename=two", "state=resume")
        until(lambda: not processes_under(server.home))

        client.resume(job.id)
        until(lambda: squeue("main"))
        slurm_command(cluster, "scancel", "--partition=main")  # as its user might
        assert (stopped(client, job).state, squeue("main"), processes_under(server.home)) == ("cancelled", [], [])

    with service(tmp_path, launchers=launchers) as server:
        assert (server.client.job(pending.id).waiting_for, squeue("closed")[0]) == (
            "slurm",
            f"fusefleet-{pending.id}-1",
        )
        server.client.cancel(pending.id)
        assert (stopped(server.client, pending).state, squeue("closed")) == ("cancelled", [])


def test_a_slurm_job_gets_whole_cores_and_nothing_of_the_coordinators_own_allocation(tmp_path, cluster, monkeypatch):
    for name, value in {"JOB_ID": "99999", "MEM_PER_NODE": "500", "NTASKS_PER_NODE": "7"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    launcher = Slurm(partition="smt", environment=cluster, poll_seconds=0.5, cores=8, memory="8GiB")
    with service(tmp_path, launchers={"slurm": launcher}) as server:
        spec = tiny_spec(steps=ENDLESS, fleet={"launcher": "slurm", "threads": 2, "max_restarts": 0})
        job = training(server.client, server.client.submit(spec))
        (number,) = slurm_command(cluster, "squeue", "--noheader", "--partition=smt", "--format=%A").split()
        assert "CPU_IDs=0-3 " in slurm_command(cluster, "scontrol", "--details", "show", "job", number)
        stopped(server.client, server.client.cancel(job.id))


def test_time_limits_count_as_crashes_while_no_checkpoint_comes_of_them(tmp_path):
    """This Slurm lets each job take steps, and ends it before it has saved any."""
    step = '{"seq": 1, "time": 0, "type": "step", "step": 50}'
    script(tmp_path / "sbatch", f"cd {tmp_path}/home/jobs/* && mkdir -p run && echo '{step}' > run/events.jsonl")
    script(tmp_path / "squeue", "echo TIMEOUT")
    launcher = Slurm(environment={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    with service(tmp_path, launchers={"slurm": launcher}) as server:
        job = stopped(server.client, server.client.submit(tiny_spec(fleet={"launcher": "slurm", "max_restarts": 1})))
    assert (job.error.code, job.step, job.restarts) == ("time_limit", 50, 1)


def test_train_in_a_slurm_allocation_uses_all_its_nodes(tmp_path, cluster):
    spec = write_job(tmp_path, fleet={}, train={"steps": 2, "batch_size": 32, "reproducible": True})
    command = shlex.join([*FUSEFLEET, "train", str(spec), "--out", str(tmp_path / "out")])
    slurm_command(cluster, "sbatch", "--nodes=2", f"--output={tmp_path}/log", f"--wrap=exec {command}")
    until(lambda: not slurm_command(cluster, "squeue", "--noheader", "--partition=main"))
    output = (tmp_path / "log").read_text()
    assert ("2 rank(s) of 1 thread(s)" in output, "Finished 2 steps" in output) == (True, True), output
    (launcher_log,) = tmp_path.rglob("launcher-1.log")
    assert "[one] 0\n[two] 0" in launcher_log.read_text()
