"""Checkpoints as something to run: one, or several as an ensemble, on all of this process's cores."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

import numpy as np

from fusefleet.checkpoints.export import predicting_graph
from fusefleet.checkpoints.format import CheckpointData
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Graph
from fusefleet.system.topology import place_rank, read_topology
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.engine import Engine, EngineSettings
from fusefleet.trainer.plan.losses import Objective
from fusefleet.trainer.scoring.ensemble import Ensemble, Member, Scorer, flips_for
from fusefleet.trainer.tasks import task_of
from fusefleet.trainer.tasks.base import Outputs

_TUNE_FROM_PIXELS = 1 << 28  # for fewer, timing the kernels takes longer than it saves


def is_worth_tuning(checkpoint: CheckpointData, images: int) -> bool:
    return images * math.prod(checkpoint.preprocessing.input_shape[1:]) >= _TUNE_FROM_PIXELS


class Models:
    """Runs the checkpoints in float32. The first checkpoint says how images are read."""

    def __init__(
        self,
        checkpoints: Sequence[CheckpointData],
        images: int,
        progress: Progress | None = None,
        *,
        tta: bool | None = None,
        watched: Sequence[str] = (),
        pinned: bool = True,
    ) -> None:
        """`images` is roughly how many will be predicted. `tta` defaults to the first checkpoint's `train.tta`."""
        self.first, graphs = checkpoints[0], list(map(predicting_graph, checkpoints))
        spec, topology, pixels = self.first.spec, read_topology(), math.prod(self.first.preprocessing.input_shape[1:])
        self.task, self.graph, place = task_of(spec.data), graphs[0], place_rank(topology, [topology.cpus], 0, "auto")
        _refuse_unlike(checkpoints, graphs)
        most = 1 if spec.data.volumes else 4 if spec.data.per_pixel else 32
        self.settings = EngineSettings(
            capacity=max(min(most, (1 << 21) // pixels), 1),
            threads=place.threads,
            cpus=place.cpus if pinned else (),
            training=False,
            reproducible=not is_worth_tuning(self.first, images),
            objective=Objective(spec.loss, spec.data.kind.has_targets),
        )
        members: list[Member] = []
        with ExitStack() as stack:
            for checkpoint, graph in zip(checkpoints, graphs, strict=True):
                settings = self.settings if members else replace(self.settings, watched=tuple(watched))
                (engine := stack.enter_context(Engine(graph, settings, None, progress))).load(checkpoint.model)
                outputs = Outputs(checkpoint.classes, graph.outputs[0].sigmoid, checkpoint.calibration)
                members.append(Member(engine, checkpoint.preprocessing, outputs))
            self.outputs = members[0].outputs
            self.scorer: Scorer = members[0].engine
            flips = flips_for(spec.data) if (spec.train.tta if tta is None else tta) else [()]
            if len(members) * len(flips) > 1:
                self.scorer = ensemble = Ensemble(members, flips, self.task, self.settings.objective)
                stack.callback(ensemble.close)
            self._stack = stack.pop_all()
        if members[1:] and (tuned := [one.calibration.thresholds for one in checkpoints if one.calibration.thresholds]):
            calibration = replace(self.outputs.calibration, thresholds=tuple(np.mean(tuned, axis=0).tolist()))
            self.outputs = replace(self.outputs, calibration=calibration)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _refuse_unlike(checkpoints: Sequence[CheckpointData], graphs: Sequence[Graph]) -> None:
    def facts(checkpoint: CheckpointData, graph: Graph) -> dict[str, object]:
        rule = checkpoint.preprocessing
        return {
            "task": checkpoint.spec.data.kind.name,
            "classes": checkpoint.classes,
            "input": rule.input_shape,
            "way of resizing": (rule.resize, rule.crop_fraction),
            "spacing and normalisation": (rule.spacing, rule.normalise, rule.clip),
            "type of pixel": rule.pixel_type,
            "kind of output": (graph.logits.shape, "sigmoid" if graph.outputs[0].sigmoid else "plain"),
        }

    first, *others = map(facts, checkpoints, graphs)
    for number, other in enumerate(others, start=2):
        for key in (key for key in first if first[key] != other[key]):
            raise InputError(
                f"the models of an ensemble need the same {key}, but the first has {str(first[key])[:200]} and number "
                f"{number} has {str(other[key])[:200]}"
            )
