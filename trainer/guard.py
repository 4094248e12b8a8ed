"""Finds where a NaN or an Inf began, once a kernel has raised its alarm."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.sources import Tensor
from fusefleet.trainer.plan.calls import Call
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.plan.operations import Operation, Phase
from fusefleet.trainer.plan.statistics import Statistics
from fusefleet.trainer.reports.layer_statistics import LayerStatistics

Kind = Literal["nan", "inf"]

_DTYPES = {"f32": np.float32, "f64": np.float64, "bf16": np.uint16}


@dataclass(eq=False)
class BlowUp(Exception):
    """Raised on every rank alike."""

    step: int
    rank: int
    layer: str
    phase: Literal[Phase, "reduce"]
    tensor: str
    kind: Kind
    count: int

    @property
    def skippable(self) -> bool:
        """Whether it was caught before any state changed."""
        return self.phase not in ("reduce", "update")


def _faults(values: np.ndarray) -> tuple[Kind, int]:
    return "nan" if np.isnan(values).any() else "inf", values.size - int(np.count_nonzero(np.isfinite(values)))


def replay(
    program: Program, calls: Sequence[Call], outputs: LayerStatistics, fleet: Fleet | None, step: int, count: int
) -> BlowUp:
    """Runs the step again, call by call, looking at each layer's output, stored or not. Every rank takes part."""
    found: list[Any] | None = None
    program.alarms[:] = 0
    for index, call in enumerate(calls):
        program.run(count, index, index + 1)
        if found is None:
            kind, faults = _faults(_result(program, call.task, count))
            if not faults and (unstored := next(outputs.faults(count, index + 1), None)):
                found = [call.order, unstored[0], "forward", "output", "nan" if unstored[1] else "inf", unstored[2]]
            elif faults or program.alarms[index]:  # if all is finite, a gate or a sum hid an overflow
                found = [call.order, call.task.layer, call.task.phase, _name(call.task), kind, max(faults, 1)]
        if fleet and call.task.synchronise is not None:
            fleet.sum(call.task.synchronise)
    program.alarms[:] = 0
    reports = fleet.all_gather(found) if fleet else [found]
    origins: list[list[Any]] = [[report[0], rank, *report[1:]] for rank, report in enumerate(reports) if report]
    if not origins:
        raise OSError(f"step {step} made a NaN or an Inf, but not when it was run again: suspect the hardware")
    return BlowUp(step, *min(origins)[1:])


def check_update(model: ModelState, step: int) -> None:
    """Raises the update's `BlowUp`, if any. All ranks hold the same bits, so they all find the same fault."""
    if fault := find_bad_update(model, step, slice(0, model.parameters.gradient.size)):
        raise fault


def find_bad_update(model: ModelState, step: int, span: slice, rank: int = 0) -> BlowUp | None:
    parameters, averages = model.parameters, {f".{kind}": flat for kind, flat in model.solver.averages.items()}
    for suffix, flat in {".grad": parameters.gradient, "": parameters.weights, **averages}.items():
        for name, slot in reversed(parameters.learning.items()):
            kind, count = _faults(flat[slot.within(span)])
            if count:
                phase: Literal["reduce", "update"] = "reduce" if suffix == ".grad" else "update"
                return BlowUp(step, rank, str(slot.layer), phase, name + suffix, kind, count)
    return None


def check_agreement(model: ModelState, fleet: Fleet, step: int) -> None:
    """Raises OSError if the ranks' weights differ. That takes a hardware or MPI fault, so a restart may help."""
    sums = fleet.all_gather(zlib.crc32(model.parameters.weights.data, zlib.crc32(model.statistics.running.tobytes())))
    usual = Counter(sums).most_common(1)[0][0]
    if odd := [str(rank) for rank, own in enumerate(sums) if own != usual]:
        raise OSError(f"at step {step} the weights of rank {', '.join(odd)} differ from the rest: suspect the hardware")


def check_statistics(statistics: Statistics, step: int) -> None:
    if not np.isfinite(statistics.running).all():
        for name, values in statistics.read().items():
            kind, count = _faults(values)
            if count:
                raise BlowUp(step, 0, statistics.layers[name], "update", name, kind, count)


def _result(program: Program, task: Operation, count: int) -> np.ndarray:
    result = task.result
    if result is None:
        return np.empty(0)
    buffer = result.buffer if isinstance(result, Tensor) else result
    values = program.memory(buffer).view(_DTYPES[buffer.dtype])
    if isinstance(result, Tensor):
        values = values.reshape(-1, result.pitch)[: count * result.height * result.width]
        values = values[:, result.first : result.first + result.channels]
    return (values.astype(np.uint32) << 16).view(np.float32) if buffer.dtype == "bf16" else values


def _name(task: Operation) -> str:
    if task.finishes:
        return f"{task.finishes[0]}.grad"
    return "input_gradient" if task.phase == "backward" else "output" if task.layer != "input" else "images"
