"""The learning rate as a function of the step, so that a resumed run needs no scheduler state."""

import math

from fusefleet.configs.sections.train import ConstantRate, Cosine, Inv, MultiStep, OneCycle, Poly, StepDecay, TrainSpec

_AUTO_WARMUP = 0.05  # of the run
# The defaults of PyTorch's OneCycleLR.
_ONE_CYCLE_RISE = 0.3
_ONE_CYCLE_DIV = 25
_ONE_CYCLE_FINAL_DIV = 1e4


def learning_rate(train: TrainSpec, step: int, total_steps: float) -> float:
    """The rate for `step`, which counts from 1: PyTorch's after `step - 1` calls of `scheduler.step()`."""
    schedule, peak, done = train.schedule, train.optimizer.lr, step - 1
    if isinstance(schedule, OneCycle):
        rise = _ONE_CYCLE_RISE * total_steps if schedule.warmup_steps == "auto" else schedule.warmup_steps
        return _one_cycle(peak, done, max(rise - 1, 0), total_steps - 1)
    warmup = math.ceil(_AUTO_WARMUP * total_steps) if schedule.warmup_steps == "auto" else schedule.warmup_steps
    ramp = step / warmup if step < warmup else 1.0
    match schedule:
        case ConstantRate():
            return ramp * peak
        case StepDecay():
            return ramp * peak * schedule.gamma ** (done // schedule.step_size)
        case MultiStep():
            return ramp * peak * schedule.gamma ** sum(done >= milestone for milestone in schedule.milestones)
        case Inv():
            return ramp * peak * (1 + schedule.gamma * done) ** -schedule.power
        case Poly() | Cosine() if done <= warmup:
            return ramp * peak
        case Poly():
            left = max(total_steps - done, 0) / (total_steps - warmup)
            return schedule.min_lr + (peak - schedule.min_lr) * left**schedule.power
        case Cosine():
            return _anneal(peak, schedule.min_lr, (done - warmup) / (total_steps - warmup))


def _one_cycle(peak: float, done: int, top: float, end: float) -> float:
    first = peak / _ONE_CYCLE_DIV
    if done <= top:
        return _anneal(first, peak, done / top) if top else peak
    return _anneal(peak, first / _ONE_CYCLE_FINAL_DIV, (done - top) / (end - top))


def _anneal(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
