"""A spec together with what follows from its data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.found import with_findings
from fusefleet.configs.graph import Conv, Convolving, Graph, PerAxis, tensor_shapes
from fusefleet.configs.layers import build_graph, for_task
from fusefleet.configs.learning import with_output_weights
from fusefleet.configs.planned_models import as_layers, levels_of, supervision
from fusefleet.configs.resizing import resized, sizes_for
from fusefleet.configs.sections.model import PLANNED_ARCHS
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.balancing import chances_for, objective_for, warn_of_double_balance
from fusefleet.trainer.data.dataset import JobData, Split
from fusefleet.trainer.data.opening import open_dataset
from fusefleet.trainer.data.patches import epoch_samples
from fusefleet.trainer.data.sampling import Batch, total_steps, train_batches, warn_of_tiny_batch
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.plan.losses import Objective
from fusefleet.trainer.tasks.base import Outputs
from fusefleet.trainer.weights.fitting import fit
from fusefleet.trainer.weights.own_model import open_own_model, refuse_misfit, sized_for
from fusefleet.trainer.weights.pretrained import read_pretrained

_USUAL_FLOPS = 2e11  # floating-point operations a second


@dataclass(frozen=True)
class TrainingJob:
    spec: JobSpec
    data: JobData
    samples: Split  # an epoch's samples: the training split, with an image repeated for each of its patches
    graph: Graph
    total_steps: int  # with a `time_budget`, only a guess
    objective: Objective
    chances: np.ndarray | None = None  # with balanced sampling: how often each of the samples comes in an epoch
    smaller: tuple[Graph, ...] = ()  # for each stage of `train.resolution`
    notes: tuple[str, ...] = ()  # for the user: files that were left out, and which weights were loaded

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.data.classes, self.graph.outputs[0].sigmoid, self.data.calibration)

    def batches(self, first_step: int = 1) -> Iterator[Batch]:
        return train_batches(self.spec, len(self.samples), first_step, self.chances)


class StoredModel(Protocol):
    """What a resumed job takes from its checkpoint."""

    @property
    def preprocessing(self) -> Preprocessing | None: ...
    @property
    def graph(self) -> Graph | None: ...
    @property
    def classes(self) -> int: ...


def open_job(
    spec: JobSpec,
    *,
    check_weights: bool = True,
    progress: Progress | None = None,
    resumed: StoredModel | None = None,
) -> TrainingJob:
    """Whatever is wrong with the data, the model or the starting weights is an InputError here, before any run.

    Without `progress` this is a quick look, which reads only a part of a large data set: a run must give it.
    A job that is `resumed` takes its checkpoint's preprocessing and graph, and so no longer needs its starting weights
    or its model file.
    """
    stored = resumed.graph if resumed else None
    source = read_pretrained(spec.model.weights) if spec.model.weights and not resumed else None
    own, own_rule = (None, None) if stored or not spec.model.file else open_own_model(spec, source)
    fixed = own or (stored if spec.model.file else None)
    origin = (resumed and resumed.preprocessing) or (source and source.rule) or own_rule
    classes = resumed.classes if resumed else 0
    data = open_dataset(sized_for(spec, fixed) if fixed else spec, origin, progress, resumed_classes=classes)
    spec = with_findings(spec, data.spec)
    if own:
        refuse_misfit(own, data, spec.data.per_pixel)
    if data.rule.is_for_volumes and spec.train.resolution:
        raise InputError("train.resolution is for 2-D images; for quicker steps on volumes, lower `data.image_size`")
    graph = stored or own or _built_graph(spec, data, data.input_shape[1:])
    graph = for_task(graph, spec, len(data.classes))
    data = replace(data, calibration=data.task.calibration(data.train.labels, graph.outputs[0].sigmoid))
    notes = fit(graph, spec, source, data.classes)[1] if source and check_weights else ()
    samples = epoch_samples(spec.data, data)
    chances = chances_for(data, samples)
    return TrainingJob(
        spec,
        data,
        samples,
        graph,
        total_steps(spec.train, len(samples)) or _steps_in_budget(spec, graph, len(samples)),
        objective_for(spec, data, samples, chances, graph.logits.shape[0]),
        chances,
        _smaller_graphs(spec, graph, data),
        (*data.notes, *notes, *warn_of_tiny_batch(spec.train, len(samples)), *warn_of_double_balance(spec)),
    )


def _built_graph(spec: JobSpec, data: JobData, size: PerAxis) -> Graph:
    """The graph for inputs of `size`. A planned model's levels always follow from the data's full size."""
    model, weights, classes, (channels, *whole) = (
        spec.model,
        spec.train.output_weights,
        len(data.classes),
        data.input_shape,
    )
    if model.arch in PLANNED_ARCHS:
        model = as_layers(model, levels_of(model, whole, data.rule.spacing, classes), size)
        weights = weights or supervision(model)
    return with_output_weights(build_graph(model, (channels, *size), classes, per_pixel=spec.data.per_pixel), weights)


def flops_of(graph: Graph) -> float:
    """The floating-point operations of training on one sample, roughly."""
    convs = [node for node in graph.nodes if isinstance(node, Convolving)]
    # A conv uses each weight once for each pixel of its output, and a transposed conv for each of its input.
    maps = (node.shape if isinstance(node, Conv) else graph[node.inputs[0]].shape for node in convs)
    return sum(
        6.0 * math.prod([*graph.table[node.weight].shape, *own[1:]]) for node, own in zip(convs, maps, strict=True)
    )


def _steps_in_budget(spec: JobSpec, graph: Graph, samples: int) -> int:
    """A first guess at the steps that fit in the time budget. It assumes a fixed speed, so all hosts agree."""
    seconds = 1e-3 + min(spec.train.batch_size, samples) * flops_of(graph) / _USUAL_FLOPS
    return min(int((spec.train.time_budget or 0) / seconds) + 1, 2**30)


def _smaller_graphs(spec: JobSpec, graph: Graph, data: JobData) -> tuple[Graph, ...]:
    whole, graphs = graph.nodes[0].shape[1:], []
    for size in sizes_for(spec.train.resolution, (whole[0], whole[1])) if spec.train.resolution else ():
        try:
            if spec.model.file:
                graphs.append(resized(graph, size))
            else:
                graphs.append(for_task(_built_graph(spec, data, size), spec, len(data.classes)))
            if tensor_shapes(graphs[-1]) != tensor_shapes(graph):
                raise InputError("its weights depend on the size of the images; pool the last map to one pixel")
            if graphs[-1].logits.shape[1:] != (size if spec.data.per_pixel else (1, 1)):
                raise InputError("its output would not fit the labels")
        except InputError as error:
            raise InputError(f"train.resolution: the model cannot train at {size[0]}×{size[1]}: {error}") from None
    return tuple(graphs)
