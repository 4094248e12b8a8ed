"""A spec together with what follows from its data."""

from dataclasses import dataclass

from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Graph
from fusefleet.configs.layers import build_graph
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data import Dataset, open_dataset
from fusefleet.trainer.data.sampling import total_steps
from fusefleet.trainer.weights import initial_state


@dataclass(frozen=True)
class Job:
    spec: JobSpec
    data: Dataset
    graph: Graph
    total_steps: int


def open_job(spec: JobSpec, *, check_weights: bool = True) -> Job:
    """Whatever is wrong with the data, the model or the starting weights is an InputError here, before any run."""
    data = open_dataset(spec)
    graph = build_graph(spec.model, data.input_shape, len(data.classes), per_pixel=spec.data.per_pixel)
    if (weights := spec.train.class_weights) is not None and len(weights) != len(data.classes):
        raise InputError(
            f"train.class_weights: give one number for each of the {len(data.classes)} classes, not {len(weights)}"
        )
    if check_weights and spec.model.weights is not None:
        initial_state(graph, spec)
    return Job(spec, data, graph, total_steps(spec.train, len(data.train)))
