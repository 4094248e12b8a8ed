"""A spec together with what follows from its data."""

from dataclasses import dataclass
from typing import Protocol

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.found import with_findings
from fusefleet.configs.graph import Graph
from fusefleet.configs.layers import build_graph
from fusefleet.configs.learning import with_output_weights
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data import Dataset, Split, open_dataset
from fusefleet.trainer.data.patches import epoch_samples
from fusefleet.trainer.data.sampling import total_steps, warn_of_tiny_batch
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.weights.fitting import fit
from fusefleet.trainer.weights.own_model import open_own_model, refuse_misfit, sized_for
from fusefleet.trainer.weights.pretrained import read_pretrained


@dataclass(frozen=True)
class Job:
    spec: JobSpec
    data: Dataset
    samples: Split  # those of an epoch: the training split, with an image repeated for each of its patches
    graph: Graph
    total_steps: int
    notes: tuple[str, ...] = ()  # for the user: files that were left out, and which weights were loaded


class Resumed(Protocol):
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
    resumed: Resumed | None = None,
) -> Job:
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
    graph = stored or own or build_graph(spec.model, data.input_shape, len(data.classes), per_pixel=spec.data.per_pixel)
    if not spec.model.file:
        graph = with_output_weights(graph, spec.train.output_weights)
    if (weights := spec.train.class_weights) is not None and len(weights) != len(data.classes):
        raise InputError(
            f"train.class_weights: give one number for each of the {len(data.classes)} classes, not {len(weights)}"
        )
    notes = fit(graph, spec, source, data.classes)[1] if source and check_weights else ()
    samples = epoch_samples(spec.data, data)
    all_notes = (*data.notes, *notes, *warn_of_tiny_batch(spec.train, len(samples)))
    return Job(spec, data, samples, graph, total_steps(spec.train, len(samples)), all_notes)
