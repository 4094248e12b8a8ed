"""Bare fleets on unlike hosts, over a real link, and under a site's MPI."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from benchmarks import hosts
from fusefleet.run_folder.folder import RunFolder
from fusefleet.trainer.reports.meter import slow_rank
from fusefleet.trainer.start import compare_plans
from tests.api.harness import environment, run_command
from tests.comms.ranks import MPIEXEC, ROOT, on_ranks
from tests.trainer.workers import (
    LINEAR,
    Turn,
    bits,
    checkpoint,
    events,
    in_turn,
    is_gone,
    log,
    scalar_data,
    wait_until,
    write_spec,
)

INT8 = {"comms": {"compression": "int8", "shard_update": True}}
SLOW_LINK = {
    "local": {"comms": {"local_steps": 3}},
    "powersgd": {"comms": {"compression": "powersgd", "powersgd_rank": 1}},
}
ROLLBACKS = {"guard": {"lr_factor": 1}, "checkpoint": {"every_steps": 4}}
EVERY_STEP = {"train": {"log_every": 1}}


def dawdle(run):
    from fusefleet.trainer.stepper import Stepper

    step = Stepper.step

    def slowly(self, batch, *arguments):
        time.sleep(0.5)
        if batch.step == 7:
            Stepper.step = step
        return step(self, batch, *arguments)

    Stepper.step = slowly


def overshoot(run):
    """The next update overflows, on this rank alone."""
    from fusefleet.trainer.plan.solver import Solver

    make_due = Solver.make_due

    def once(self, rate, scale):
        Solver.make_due = make_due
        make_due(self, np.inf, scale)

    Solver.make_due = once


def scenes(fleet, folder):
    from fusefleet.kernels.codegen.target import ISAS, host
    from fusefleet.trainer import engine, worker
    from fusefleet.trainer.safety import agreement

    statuses = in_turn(
        fleet,
        folder,
        [
            Turn("plain", {"comms": {"timeline_steps": 2}}),
            Turn("short timeline", {"comms": {"timeline_steps": 50}}, {3: "pause"}),
            Turn("short timeline", {"comms": {"compression": "bf16"}}),
            Turn("int8", INT8),
            Turn("int8, paused", INT8, {4: "pause"}),
            Turn("int8, paused", INT8),
            *(Turn(way, keys) for way, keys in SLOW_LINK.items()),
            *(Turn(f"{way}, paused", keys, at) for way, keys in SLOW_LINK.items() for at in ({4: "pause"}, {})),
            Turn("local, rolled back", SLOW_LINK["local"] | ROLLBACKS, {5: overshoot}),
            Turn("slow", EVERY_STEP, {2: dawdle}),
        ],
    )

    def alone(name, **changes):
        """Each rank has its own spec and data, as on hosts that share no disk."""
        spec = write_spec(folder / f"{name}-{fleet.rank}", **changes)
        return worker.run_worker(spec, folder / name / "run", resume=True)

    fleet.local_rank = 0
    data = scalar_data(folder / f"data-{fleet.rank}.npz", [1, 2, 3, 4 + fleet.rank])
    statuses.append(alone("data", model=LINEAR, data=data))
    fleet.local_rank = fleet.rank
    statuses.append(alone("spec", train={"steps": 7 + fleet.rank}))
    program, agreement._program = agreement._program, lambda: f"fusefleet {fleet.rank}.0"
    statuses.append(alone("release"))
    agreement._program = program

    if fleet.rank == 1:
        other = dataclasses.replace(host(), isa=ISAS["avx2" if host().isa.name == "sse2" else "sse2"])
        engine.proven_host = lambda: (other, ())
    unlike = {"comms": {"check_every": 1}}
    return statuses + in_turn(fleet, folder, [Turn("cpus", unlike, {4: "pause"}), Turn("cpus", unlike)])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    assert on_ranks(2, scenes, folder) == [[0] * 14 + [2] * 3 + [0] * 2] * 2
    return lambda name: RunFolder(folder / name / "run")


@pytest.mark.parametrize("name", ["plain", "short timeline"])
def test_a_timeline_has_each_ranks_compute_and_messages(runs, name):
    trace = json.loads((runs(name).path / "timeline.json").read_text())["traceEvents"]
    assert {(event["pid"], event.get("cat")) for event in trace} >= {
        (rank, kind) for rank in (0, 1) for kind in ("compute", "message")
    }


def test_compression_and_sharding_resume_exactly(runs):
    assert bits(runs("int8, paused")) == bits(runs("int8")) != bits(runs("plain"))
    residual = checkpoint(runs("int8, paused"), "step-4").solver["residual/fc.weight"]
    assert (len(residual), residual.any()) == (2, True)


@pytest.mark.parametrize(
    ("way", "own"), [("local", "local/weights/c2.weight"), ("powersgd", "powersgd/error/c2.weight")]
)
def test_local_steps_and_powersgd_resume_exactly(runs, way, own):
    assert bits(runs(f"{way}, paused")) == bits(runs(way))
    assert events(runs(f"{way}, paused"), "eval")[-1]["loss"] == events(runs(way), "eval")[-1]["loss"]
    first, second = checkpoint(runs(f"{way}, paused"), "step-4").solver[own]
    assert (first != second).any()


def test_one_rank_s_bad_local_update_takes_all_back_to_their_own_weights(runs):
    run = runs("local, rolled back")
    [blowup], [resumed] = events(run, "blowup"), events(run, "resumed")
    assert (blowup["step"], blowup["rank"], blowup["phase"], resumed["step"]) == (5, 1, "update", 4)
    assert bits(run) == bits(runs("local"))


@pytest.mark.parametrize(
    ("old", "ranks", "said"),
    [
        ({"local_steps": 8}, 4, "start from the ranks' mean"),
        ({"compression": "powersgd"}, 1, "does not compress"),
        ({"compression": "powersgd"}, 4, "results agree to rounding, not bit for bit$"),
        ({"compression": "int8"}, 4, "residuals are dropped"),
    ],
)
def test_a_resume_on_other_ranks_says_what_becomes_of_their_own_state(old, ranks, said):
    old = old | {"ranks": 2, "sync_bn": True}
    assert re.search(said, compare_plans(old, old | {"ranks": ranks}, []))


def test_local_steps_begin_half_way(runs):
    assert bits(runs("local"), "step-3") == bits(runs("plain"), "step-3")


def test_a_resume_with_other_comms_says_that_results_differ(runs):
    said = log(runs("short timeline"))
    assert "except that `comms.compression` has changed" in said
    assert "results are bit for bit" not in said


def test_a_slow_rank_is_named_in_events_and_once_in_the_log(runs):
    last = events(runs("slow"), "step")[-1]
    assert (last["slow_rank"], len(last["wait_s"])) == (1, 2)
    assert last["compute_s"][1] >= 0.5
    assert log(runs("slow")).count("is slow") == 1


@pytest.mark.parametrize(("compute", "slow"), [((1, 1.2, 1), None), ((1, 1, 1.3, 0), 2), ((1e-4, 9e-4), None)])
def test_what_counts_as_slow(compute, slow):
    assert slow_rank(compute) == slow


@pytest.mark.parametrize(
    ("name", "message"), [("data", "samples whose fingerprint"), ("spec", "a spec whose"), ("release", "fusefleet 1.0")]
)
def test_hosts_that_disagree_are_refused_before_the_first_step(runs, name, message):
    assert f"rank 1 has {message}" in runs(name).read_failure().message
    assert runs(name).read_events() == []


def test_unlike_cpus_hold_the_same_weights_and_each_keeps_its_own_plan(runs):
    last = checkpoint(runs("cpus"))
    assert last.plan["own"]["1"]["isa"] != last.plan["isa"]
    assert "results are bit for bit" in log(runs("cpus"))
    for name, expected in checkpoint(runs("plain")).model.items():
        np.testing.assert_allclose(last.model[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.skipif(hosts.why_not() is not None, reason=hosts.why_not() or "")
def test_a_job_runs_over_a_link_and_a_cut_link_ends_it(tmp_path):
    data = {"builtin": "synthetic", "samples": 20_000, "val_fraction": 0, "image_size": 8, "classes": 5}
    changes = {"train": {"steps": 10**9, "log_every": 1000}, "guard": {"stall_seconds": 4}}
    spec, run = write_spec(tmp_path, data=data, **changes), RunFolder(tmp_path / "run")
    with hosts.two_hosts() as pair, (tmp_path / "output").open("w") as output:
        worker = [sys.executable, "-m", "fusefleet.cli", "worker", spec, "--out", run.path]
        command = [*pair.inside(0), MPIEXEC, *pair.launcher_options(), "-n", "2", *worker]
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        launcher = psutil.Popen(command, cwd=ROOT, env=os.environ | hosts.ENVIRONMENT, **options)
        family = [launcher]
        try:
            wait_until(lambda: launcher.poll() is not None or sum(s.step > 20 for s in run.read_statuses()) == 2)
            assert launcher.poll() is None, (tmp_path / "output").read_text()
            family += launcher.children(recursive=True)
            ranks = [psutil.Process(status.pid) for status in run.read_statuses()]
            assert pair.bytes_sent() > 20 * sum(tensor.nbytes for tensor in checkpoint(run).solver.values())
            pair.set_link(False)
            wait_until(lambda: all(map(is_gone, ranks)), 200)
            assert launcher.wait(60) != 0
        finally:
            for process in family:
                if not is_gone(process):
                    process.kill()
    assert run.read_failure().code in ("stall", "mpi_error")
    assert not run.read_failure().repeats
    assert run.read_events()[-1]["type"] == "failed"


@pytest.mark.skipif(not shutil.which("mpiexec.openmpi"), reason="needs Debian's openmpi-bin")
def test_the_doctor_trains_two_ranks_under_open_mpi():
    as_root = environment(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    process = run_command("doctor", "--launcher", "mpiexec.openmpi", "--json", env=as_root)
    assert process.returncode == 0, process.stdout + process.stderr
    assert json.loads(process.stdout)["mpi"]["detail"].startswith("Open MPI")


def test_the_doctor_names_a_launcher_that_does_not_work():
    process = run_command("doctor", "--launcher", "false")
    assert process.returncode == 1
    assert "ok     kernels" in process.stdout
    assert "FAILED mpi        a job of two ranks under false ended with status 1" in process.stdout
