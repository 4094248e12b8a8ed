"""What becomes of a job once its fleet has gone."""

from contextlib import suppress
from datetime import UTC, datetime

from fusefleet.api.fleets.exit_causes import ExitCause
from fusefleet.api.storage.record import Record
from fusefleet.configs.events import Failed
from fusefleet.configs.replies import STATE_AFTER, Crash, JobError, State
from fusefleet.run_folder.folder import Failure, RunFolder
from fusefleet.system.text import encodable

CRASHES_KEPT = 100
MESSAGE_LENGTH = 4000

_CODES = {"bad_input": "invalid_input"}  # a worker's names, where the API has its own
_STOPS = {"paused": State.PAUSED, "cancelled": State.CANCELLED}


def decide_state(
    record: Record,
    failure: Failure | None,
    exit_cause: ExitCause,
    max_restarts: int,
    reported: ExitCause | None = None,
    died: bool = False,
) -> Record:
    """Decides from the run folder, since an adopted fleet has no exit status and a launcher's status says little.

    `exit_cause` is used if no rank gave a cause. `reported` is the launcher's. `died` means that the fleet ended
    before we killed it. If the returned job is `starting`, it is to be restarted.
    """
    word, stopping = record.last_word, record.job.stopping
    ending = word.outcome if word else None
    if ending in ("completed", "stopped_early"):
        return record.stopped(State.SUCCEEDED)
    if ending in _STOPS or (stopping and not failure and not (died and ending is None)):
        return record.stopped(STATE_AFTER[stopping] if stopping else _STOPS[str(ending)])

    if reported and not (failure and failure.repeats):
        cause = reported
    elif failure and not (failure.code == "mpi_error" and exit_cause.signal):  # a side effect of a killed rank
        message = encodable(failure.message)
        cause = ExitCause(_CODES.get(failure.code, failure.code), message, failure.rank, repeats=failure.repeats)
    elif ending == "terminated":
        cause = ExitCause(
            "terminated", "the fleet saved a checkpoint and stopped, on SIGTERM, SIGUSR1 or a lost launcher"
        )
    else:
        cause = ExitCause("exception", word.message) if word and not failure else exit_cause
    if cause.code == "cancelled":
        return record.stopped(State.CANCELLED)
    if cause.excused:
        record = record.replace(restarts_forgiven=record.restarts_forgiven + 1)
    restarts = record.job.restarts - record.restarts_forgiven
    restart = not (cause.repeats or stopping) and restarts < max_restarts
    record = _with_crash(record, cause, restarted=restart)
    if restart:
        record = record.replace(launch=record.launch + 1, reason=cause.message, last_word=None)
        return record.with_job(state=State.STARTING, restarts=record.job.restarts + 1, ranks=[], progress=None)
    if stopping and not cause.repeats:
        return record.stopped(STATE_AFTER[stopping])
    spent = (
        "" if cause.repeats or not restarts else f" (after {restarts} restart(s), all that `fleet.max_restarts` allows)"
    )
    return record.stopped(State.FAILED, JobError(code=cause.code, message=cause.message + spent))


def end_events(run: RunFolder, record: Record, decided: Record) -> None:
    """Appends a `failed` event if the job failed and no rank lived to report it."""
    if decided.job.error and record.seq and not (record.last_word and record.last_word.type == "failed"):
        with suppress(OSError):
            run.append_event(Failed(step=record.job.step, message=decided.job.error.message))


def _with_crash(record: Record, cause: ExitCause, *, restarted: bool) -> Record:
    crash = Crash(
        time=datetime.now(UTC),
        step=record.job.step,
        code=cause.code,
        message=cause.message[:MESSAGE_LENGTH],
        rank=cause.rank,
        signal=cause.signal,
        restarted=restarted,
    )
    return record.with_job(crashes=[*record.job.crashes, crash][-CRASHES_KEPT:])
