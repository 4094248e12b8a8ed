"""What becomes of a job once its fleet has gone."""

from contextlib import suppress
from datetime import UTC, datetime

from fusefleet.api.fleets.autopsy import Cause
from fusefleet.api.models import STATE_AFTER, Crash, JobError, State
from fusefleet.api.storage.record import Record
from fusefleet.checkpoints.run_folder import Failure, RunFolder
from fusefleet.configs.events import Failed

CRASHES_KEPT = 100
MESSAGE_LENGTH = 4000

_CODES = {"bad_input": "invalid_input"}  # a worker's names, where the API has its own
_STOPS = {"paused": State.PAUSED, "cancelled": State.CANCELLED}


def judge(
    record: Record,
    failure: Failure | None,
    silent_death: Cause,
    max_restarts: int,
    told: Cause | None = None,
    died: bool = False,
) -> Record:
    """It rests on the run folder, since an adopted fleet has no exit status and a launcher's says little.

    `silent_death` is the cause if no rank gave one, and `told` the one that Slurm gave. A fleet has `died` if it
    ended before it was killed. A job that comes back `starting` is to be restarted.
    """
    word, stopping = record.last_word, record.job.stopping
    ending = word.message if word and word.type == "finished" else None
    if ending is not None and ending not in (*_STOPS, "terminated"):
        return record.stopped(State.SUCCEEDED)
    if ending in _STOPS or (stopping and not failure and not (died and ending is None)):
        return record.stopped(STATE_AFTER[stopping] if stopping else _STOPS[str(ending)])

    if told and not (failure and failure.repeats):
        cause = told
    elif failure and not (failure.code == "mpi_error" and silent_death.signal):  # that is the echo of a killed rank
        message = failure.message.encode(errors="replace").decode()
        cause = Cause(_CODES.get(failure.code, failure.code), message, failure.rank, repeats=failure.repeats)
    elif ending == "terminated":
        cause = Cause("terminated", "the fleet saved a checkpoint and stopped, on SIGTERM, SIGUSR1 or a lost launcher")
    else:
        cause = Cause("exception", word.message) if word and not failure else silent_death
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


def end_events(run: RunFolder, record: Record, judged: Record) -> None:
    """The events are to end as the job did, even if no rank lived to report its failure."""
    if judged.job.error and record.seq and not (record.last_word and record.last_word.type == "failed"):
        with suppress(OSError):
            run.append_event(Failed(step=record.job.step, message=judged.job.error.message))


def _with_crash(record: Record, cause: Cause, *, restarted: bool) -> Record:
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
