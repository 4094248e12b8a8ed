"""A job and its events in words."""

from collections.abc import Mapping
from typing import Any

from fusefleet.cli.terminal.printing import duration
from fusefleet.client import Job
from fusefleet.client.parsing import Event
from fusefleet.configs.tasks import METRICS, TASKS


def status_text(job: Job) -> str:
    """Its state, with all that is known of what it is doing or waiting for."""
    if job.stopping:
        return "pausing" if job.stopping == "pause" else "cancelling"
    if job.waiting_for:
        return f"waiting for {job.waiting_for}"
    if job.queue_position:
        return f"queued (#{job.queue_position})"
    return job.progress.phase if job.progress else job.state


def length(job: Job) -> str:
    budget = job.spec.get("train", {}).get("time_budget")
    return f"as many steps as fit in {duration(budget)}" if budget else f"{job.total_steps} steps"


def position(job: Job) -> tuple[str, int, int, str | None]:
    """The phase, how much of it is done, out of how much, and that in words."""
    if (phase := status_text(job)) != "running":
        return (phase, job.progress.done, job.progress.total, None) if job.progress else (phase, 0, 0, None)
    parts = [f"{job.step}/{job.total_steps}"]
    if "loss" in job.metrics:
        parts.append(f"loss {number(job.metrics['loss'], '.4f')}")
        parts.append(f"{number(job.metrics['images_per_s'], ',.0f')} images/s")
    if job.seconds_left is not None:
        parts.append(f"{duration(job.seconds_left)} left")
    return "training", job.step, job.total_steps, "  ".join(parts)


def score(job: Job) -> str:
    """The main score of the job's latest evaluation, or an empty string."""
    return next(iter(_figures(job.metrics)), "")


def _figures(metrics: Mapping[str, Any]) -> list[str]:
    """The scores to show, main one first. The task is taken to be the one with the most scores in `metrics`."""
    shown = max(([key for key in kind.shown if key in metrics] for kind in TASKS.values()), key=len)
    return [f"{METRICS[key].title} {METRICS[key].show(metrics[key])}" for key in shown]


def outcome(job: Job) -> str:
    """What has become of it, in a sentence."""
    if job.error:
        return f"Job {job.id} failed at step {job.step}: {job.error.message}"
    if job.state == "succeeded":
        return f"Job {job.id} finished {job.step} steps" + (score(job) and f" with {score(job)}")
    return f"Job {job.id} is {status_text(job)} at step {job.step} of {job.total_steps}"


def describe(event: Event) -> str | None:
    """A line for each event that is worth keeping on the screen."""
    match event["type"]:
        case "started":
            return "Training on {ranks} rank(s) of {threads} thread(s), {isa}, {precision}".format_map(event)
        case "note":
            return event["message"]
        case "resumed":
            return "; ".join([f"Going on from step {event['step']}", *event.get("changes", ())])
        case "blowup" if event["action"] != "fail":  # a failure is reported at the end anyway
            return event["message"]
        case "finished" if event.get("outcome") == "stopped_early":
            return event["message"]
        case "eval":
            figures = ", ".join([*reversed(_figures(event)), f"loss {number(event['loss'], '.4f')}"])
            return f"epoch {event['epoch']}, step {event['step']}: {figures} on {event['samples']} validation images"
    return None


def number(value: float | None, style: str) -> str:
    return "nan" if value is None else format(value, style)
