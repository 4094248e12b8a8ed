"""One rank's life: join the fleet, take the run folder, run the job, and leave a true account of how it ended."""

import os

# We call no BLAS, but importing numpy would start a spinning thread for each core, in every rank.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import faulthandler
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusefleet.comms.fleet import Fleet, join
from fusefleet.comms.launcher import LaunchError
from fusefleet.comms.shared_memory import check_shared_memory
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec, load_spec, validate_spec
from fusefleet.run_folder.folder import Failure, RunFolder
from fusefleet.run_folder.lock import locked
from fusefleet.trainer.launch import Launch
from fusefleet.trainer.reports.reporter import Reporter
from fusefleet.trainer.safety.agreement import Refused, all_or_none, refuse_unlike_programs
from fusefleet.trainer.safety.failures import BAD_INPUT, DONE, FAILED, failure_from
from fusefleet.trainer.safety.heartbeat import Heartbeat
from fusefleet.trainer.safety.recovery import GaveUp
from fusefleet.trainer.safety.stops import StopRequests

JOIN_S = 600.0  # for the ranks to meet; until then there is no heartbeat to show which one is missing


def join_fleet() -> Fleet | None:
    """Joins the other ranks. If they cannot work together, prints the reason and returns None."""
    with _deadline():
        try:
            check_shared_memory(os.environ)
            return join()
        except LaunchError as error:
            print(f"error: {error}", file=sys.stderr)
            return None


def run_worker(
    spec_path: Path,
    out: Path,
    *,
    resume: bool = False,
    reason: str | None = None,
    on_failure: Callable[[], None] = lambda: None,
    load: Callable[[Path, JobSpec | None], JobSpec] = load_spec,
) -> int:
    """Be one rank of the job in `spec_path`, with `out` as its run folder. Returns the exit status.

    A coordinator gives a `reason`. It has cleared the folder for this launch, so any request to stop is meant for us.
    `load` reads the spec, given the stored one that a resume inherits from.
    `on_failure` is called once a failure is recorded, since the process may then end without returning.
    """
    if (fleet := join_fleet()) is None:
        return BAD_INPUT
    with ExitStack() as held:
        held.enter_context(_deadline())
        folder, is_new, is_ours = RunFolder(out), not out.exists(), False
        stops = StopRequests(folder, fleet.rank)
        try:
            with all_or_none(fleet):
                if fleet.rank == 0:
                    held.enter_context(locked(RunFolder.create(out, resume=resume)))
                    is_ours = True
                    folder.clear_for_launch(keep_requests=reason is not None)
            refuse_unlike_programs(fleet)
            stored = _stored_spec(folder, fleet)
            with all_or_none(fleet):
                spec, report = load(spec_path, stored), Reporter(folder, fleet.rank, on_failure)
            faulthandler.cancel_dump_traceback_later()
            return _run_rank(spec, fleet, stops, report, reason or "resumed by hand")
        except Refused as error:
            if fleet.rank == 0:
                print(f"error: {error}", file=sys.stderr)
            fleet.all_gather(None)  # until every rank has stopped writing
            with suppress(OSError):
                if is_ours and (resume or reason is not None):  # no event: the run itself is as it was
                    folder.release_disk_space()
                    folder.write_failure(Failure(rank=0, code="bad_input", message=str(error), repeats=True))
                elif is_ours:  # so that the same command works once the mistake is mended
                    folder.discard(keep_folder=not is_new)
            fleet.all_gather(None)  # a launcher may end all ranks when one exits with an error
            return BAD_INPUT


def _stored_spec(folder: RunFolder, fleet: Fleet) -> JobSpec | None:
    """Collective, since only rank 0 is sure to see the checkpoints."""
    mine = folder.stored_spec() if fleet.rank == 0 else None
    document = fleet.all_gather(mine and mine.model_dump(mode="json", exclude_none=True))[0]
    return validate_spec(document) if document else None


@contextmanager
def _deadline() -> Iterator[None]:
    faulthandler.dump_traceback_later(JOIN_S, exit=True)  # works while MPI's start-up blocks Python
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _run_rank(spec: JobSpec, fleet: Fleet, stops: StopRequests, report: Reporter, reason: str) -> int:
    faulthandler.enable(report.log_file)  # a fault in generated code then leaves a stack in the log
    with Heartbeat(report, fleet, spec.guard.stall_seconds):
        try:
            if fleet.rank == 0:
                report.folder.reserve_disk_space()
            report.event(Launch(spec, fleet, stops, report, reason).run())
            status = DONE
        except GaveUp as gave_up:
            report.step, status = gave_up.step, FAILED
            if fleet.rank == 0:
                report.failed(gave_up.failure)
        except Refused:
            raise
        except Exception as error:  # on this rank alone
            status = BAD_INPUT if isinstance(error, InputError) else FAILED
            report.failed(failure_from(error, fleet.rank, report.folder), traceback.format_exc())
            if fleet.size > 1:
                fleet.abort(status)
        if fleet.rank == 0:
            report.folder.release_disk_space()
        fleet.all_gather(None)  # a launcher may end all ranks when one exits with an error, so wait for rank 0
        return status
