"""One rank's life: join the fleet, agree that the job can start, train, and leave a true account of how it ended."""

import os

# We call no BLAS, but importing numpy would start a spinning thread for each core, in every rank.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import faulthandler
import json
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from fusefleet.checkpoints.run_folder import Failure, RunFolder
from fusefleet.comms.fleet import Fleet, join
from fusefleet.comms.launcher import LaunchError
from fusefleet.configs.errors import InputError
from fusefleet.configs.events import Blowup, Failed, Started
from fusefleet.configs.spec import load_spec
from fusefleet.configs.topology import place_rank, read_topology
from fusefleet.trainer.engine import BlowUp, Engine, Settings
from fusefleet.trainer.job import Job, open_job
from fusefleet.trainer.loop import train
from fusefleet.trainer.reporter import Reporter
from fusefleet.trainer.saver import Saver
from fusefleet.trainer.settings import settings_for
from fusefleet.trainer.weights import initial_state

DONE, FAILED, BAD_INPUT = 0, 1, 2


def run_worker(spec_path: Path, out: Path, *, resume: bool = False, reason: str | None = None) -> int:
    """Be one rank of the job in `spec_path`, with `out` as its run folder. Returns the exit status."""
    try:
        fleet = join()
    except LaunchError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    try:
        with _all_or_none(fleet):
            job = open_job(load_spec(spec_path), check_weights=fleet.rank == 0)
        with _all_or_none(fleet):
            folder = RunFolder.create(out) if fleet.rank == 0 else RunFolder(out)
    except InputError as error:
        if fleet.rank == 0:
            print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT

    report = Reporter(folder, fleet.rank, job.total_steps)
    faulthandler.enable(report.log_file)  # a fault in generated code then leaves a stack in the log
    _cancel_on_interrupt(folder)
    try:
        _run(job, fleet, report)
    except BlowUp as blowup:
        _report_blowup(blowup, report)
        fleet.wait_for_all()  # the step may have broken off with sums under way
        fleet.all_gather(None)  # a launcher may end all ranks when one exits with an error, so wait for rank 0
        return FAILED
    except Exception as error:
        code = "out_of_memory" if isinstance(error, MemoryError) else "exception"
        report.crashed(code, f"rank {fleet.rank}: {type(error).__name__}: {error}", traceback.format_exc())
        if fleet.size > 1:
            fleet.abort(FAILED)
        return FAILED
    return DONE


def engine_settings(job: Job, fleet: Fleet) -> Settings:
    """Collective, since the ranks on a host divide its CPUs."""
    topology = read_topology()
    masks = [cpus for host, cpus in fleet.all_gather((fleet.host, topology.cpus)) if host == fleet.host]
    return settings_for(job, fleet.size, place_rank(topology, masks, fleet.local_rank, job.spec.fleet.threads))


def _run(job: Job, fleet: Fleet, report: Reporter) -> None:
    settings = engine_settings(job, fleet)
    report.log(f"rank {fleet.rank} of {fleet.size}, process {os.getpid()}: {settings}")
    with Engine(job.graph, settings, fleet, report.preparing) as engine:
        engine.load(initial_state(job.graph, job.spec) if fleet.rank == 0 else None)
        started = Started(
            ranks=fleet.size,
            threads=settings.threads,
            isa=engine.isa,
            precision=engine.precision,
            sync_bn=settings.sync_bn,
        )
        plan = asdict(started) | engine.plan
        report.log(f"plan: {json.dumps(plan)}")
        report.event(started)
        train(job, engine, fleet, Saver(job, engine, plan, report), report)


@contextmanager
def _all_or_none(fleet: Fleet) -> Iterator[None]:
    """An InputError on any rank becomes one on all of them: a file can be missing on just one host."""
    mine = None
    try:
        yield
    except InputError as error:
        mine = str(error)
    for rank, message in enumerate(fleet.all_gather(mine)):
        if message is not None:
            raise InputError(f"on rank {rank}: {message}" if rank else message)


def _cancel_on_interrupt(folder: RunFolder) -> None:
    """The first Ctrl-C saves a checkpoint and stops; the second stops at once."""

    def interrupted(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        folder.request_cancel()

    signal.signal(signal.SIGINT, interrupted)


def _report_blowup(blowup: BlowUp, report: Reporter) -> None:
    event = Blowup(**asdict(blowup))
    advice = "mend or remove the bad images" if event.layer == "input" else "try a lower learning rate, or a warm-up"
    message = (
        f"{'NaN' if event.kind == 'nan' else 'Inf'} at step {event.step}, rank {event.rank}, layer {event.layer}, "
        f"phase {event.phase} (not finite: {event.count} of the values in `{event.tensor}`); {advice}"
    )
    report.event(event)
    report.event(Failed(step=event.step, message=message))
    if report.rank == 0:
        report.folder.write_failure(Failure(rank=event.rank, code="blowup", message=message, repeats=True))
