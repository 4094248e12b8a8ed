"""Reads from a job's run folder how far it has come."""

from collections.abc import Sequence
from typing import Any

from fusefleet.api.storage.record import FinalEvent, Record
from fusefleet.configs.replies import Progress, Rank, State
from fusefleet.configs.tasks import METRICS
from fusefleet.configs.upgrade import outcome_of
from fusefleet.run_folder.folder import RankStatus, RunFolder

EVENTS_AT_ONCE = 1000

# For each type of event, its field behind each of the job's metrics.
_METRICS = {
    "step": {"epoch": "epoch", "loss": "loss", "lr": "lr", "images_per_s": "images_per_s"},
    "eval": {"val_loss": "loss"} | {name: name for name in METRICS},
}


def with_events(record: Record, run: RunFolder) -> Record:
    """Applies new events to the record. It stores the last `seq` read, so no event is applied twice after a restart."""
    while events := run.read_events(record.seq, EVENTS_AT_ONCE):
        job = record.job
        state, step, metrics, last_word = job.state, job.step, dict(job.metrics), record.last_word
        for event in events:
            kind = event["type"]
            metrics.update({name: event[field] for name, field in _METRICS.get(kind, {}).items() if field in event})
            if kind in ("resumed", "step", "eval") or (kind == "finished" and event["step"]):
                step = event["step"]
            if record.has_unproven_data and (kind == "started" or (kind == "finished" and event["step"])):
                record = record.replace(has_unproven_data=False)  # the ranks have compared it with the checkpoint's
            if kind == "started":
                state, last_word = State.RUNNING, None
            elif kind in ("finished", "failed"):
                outcome = outcome_of(event) if kind == "finished" else None
                last_word = FinalEvent(type=kind, message=event["message"], outcome=outcome)
                if outcome == "completed" and job.spec.get("train", {}).get("time_budget"):
                    record = record.with_job(total_steps=step)  # until now it was a guess
        if any(event["type"] in ("checkpoint", "resumed") for event in events):
            record = record.replace(disk_bytes=sum(info.size for info in run.list_checkpoints()))
        known = record.blowups[-1] if record.blowups else 0
        blowups = tuple(event["seq"] for event in events if event["type"] == "blowup" and event["seq"] > known)
        record = _with_time_trained(_with_step_time(record, events), events).replace(
            seq=events[-1]["seq"], blowups=record.blowups + blowups, last_word=last_word
        )
        record = record.with_job(state=state, step=step, metrics=metrics)
    return record


def _with_step_time(record: Record, events: list[dict[str, Any]]) -> Record:
    """Updates the seconds a step from the events' own times, so compiling and coordinator downtime do not count."""
    first, seconds = record.paced_from, record.step_seconds
    for event in events:
        if event["type"] in ("started", "resumed"):
            first, seconds = None, None
        elif event["type"] == "step" and first and event["step"] > first[0]:
            seconds = max(event["time"] - first[1], 0) / (event["step"] - first[0])
        elif event["type"] == "step":
            first, speed = (event["step"], event["time"]), event.get("images_per_s")
            seconds = record.job.spec["train"]["batch_size"] / speed if speed else None  # until a second step is logged
    return record.replace(paced_from=first, step_seconds=seconds)


def _with_time_trained(record: Record, events: list[dict[str, Any]]) -> Record:
    """Updates the time trained. Each fleet counts from its `started` event to its last sign of life."""
    seconds, until = (record.job.seconds_trained, record.timed_until) if record.seq else (0.0, None)
    if seconds is None:  # its first events were read by a release that kept no count
        return record
    for event in events:
        if until is not None and event["type"] not in ("started", "failed"):  # a failure may be noticed much later
            seconds, until = seconds + max(event["time"] - until, 0), event["time"]
        if event["type"] in ("started", "finished", "failed"):
            until = event["time"] if event["type"] == "started" else None
    return record.replace(timed_until=until).with_job(seconds_trained=seconds)


def with_statuses(record: Record, statuses: Sequence[RankStatus]) -> Record:
    """Applies the ranks' heartbeats, which also report the steps between the logged ones."""
    is_running = record.job.state is State.RUNNING
    steps = [status.step for status in statuses[:1] if is_running and record.last_word is None]
    return record.with_job(
        step=max([record.job.step, *steps]),
        # At submission the length was only estimated, if it depends on files that had not been read.
        total_steps=(statuses[0].total_steps if steps else 0) or record.job.total_steps,
        progress=None if is_running else _slowest(statuses),
        ranks=[Rank(rank=status.rank, host=status.host, pid=status.pid) for status in statuses],
    )


def _slowest(statuses: Sequence[RankStatus]) -> Progress:
    """Rank 0's phase, as far as the slowest rank in it has come."""
    if not statuses:
        return Progress(phase="loading", done=0, total=0)
    status = min((status for status in statuses if status.phase == statuses[0].phase), key=lambda status: status.done)
    return Progress(phase=status.phase, done=status.done, total=status.total)
