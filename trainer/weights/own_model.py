"""A job whose network comes from `model.file`, and so has its input shape and its classes fixed."""

import re
from pathlib import Path

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.checkpoints.model_file import ModelFile, read_model_file
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Graph, Pair, Shape
from fusefleet.configs.layers import scores_classes
from fusefleet.configs.learning import refuse_if_nothing_learns, with_output_weights, with_solver_keys
from fusefleet.configs.lowering import show
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.dataset import JobData
from fusefleet.trainer.data.opening import holds_image_files, open_dataset
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.weights.pretrained import Pretrained, refuse_other_architecture


def read_own_model(spec: JobSpec) -> ModelFile:
    try:
        return read_model_file(Path(str(spec.model.file)))
    except InputError as error:
        raise InputError(f"model.file: {error}") from None


def open_own_model(spec: JobSpec, weights: Pretrained | None) -> tuple[Graph, Preprocessing | None]:
    """The file's graph with the spec's training keys applied, and the preprocessing that its weights expect."""
    model = read_own_model(spec)
    if weights and (found := re.match(r"(timm|torchvision):(\w+)", model.origin)):
        refuse_other_architecture(weights, spec.model.model_copy(update={"arch": found[2]}))
    graph = with_output_weights(with_solver_keys(model.graph, spec.model), spec.train.output_weights)
    refuse_if_nothing_learns(graph)
    return graph, model.rule


def sized_for(spec: JobSpec, graph: Graph) -> JobSpec:
    """The spec with which to open the data: its unset image size, channels and classes suit the model's graph."""
    data, (channels, *size) = spec.data, graph.nodes[0].shape
    if data.image_size not in (None, tuple(size), tuple(size[1:]) if len(set(size)) == 1 else None):
        raise InputError(
            f"data.image_size: the model was converted for {show(tuple(size))}; leave the key out, or convert the "
            f"model again for {show(data.image_size or ())}"
        )
    found: dict[str, object] = {"image_size": tuple(size)}
    is_synthetic = data.builtin == "synthetic"
    can_convert = channels in (1, 3) and len(size) == 2 and data.path and holds_image_files(Path(data.path))
    if data.channels is None and (is_synthetic or can_convert):
        found["channels"] = channels
    if data.classes is None and is_synthetic:
        found["classes"] = max(graph.logits.shape[0], 2)
    return spec.model_copy(update={"data": data.model_copy(update=found)})


def refuse_misfit(graph: Graph, data: JobData, per_pixel: bool) -> None:
    given, (classes, *size) = graph.nodes[0].shape, graph.logits.shape
    if given != data.input_shape:
        problem = f"takes images of {show(given)}, but these are {show(data.input_shape)}; convert it for that shape"
    elif per_pixel and tuple(size) != given[1:]:
        problem = (
            f"gives {show(graph.logits.shape)}, but masks need a score for each class at each of the image's pixels"
        )
    elif not per_pixel and max(size) > 1:
        problem = f"gives maps of {show(tuple(size))}; for a label on each pixel, set `data.task: segmentation`"
    elif not scores_classes(classes, len(data.classes)):
        problem = f"tells {classes} classes apart, but the data has {len(data.classes)}; convert it for that many"
    else:
        return
    raise InputError(f"model.file: the model {problem}")


def shape_for_data(spec: JobSpec, rule: Preprocessing | None, size: Pair, progress: Progress) -> tuple[Shape, int]:
    """The input shape and the classes for which to convert a library's model, which was designed for `size`."""
    data = spec.data
    if data.path and not Path(data.path).exists():
        if data.class_count is None:
            raise InputError(
                f"data.path: {data.path} does not exist here, so its classes cannot be counted for the model. If the "
                "coordinator has it, add --set data.classes=N"
            )
        return (data.channels or 3, *(data.image_size or size)), data.class_count
    dataset = open_dataset(spec, rule, progress)
    return dataset.input_shape, len(dataset.classes)
