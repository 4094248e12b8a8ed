"""The checkpoint: plain HDF5 that h5py alone can read, with all that is needed to use a model or train it further."""

import json
import math
from collections.abc import Callable, Container, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
from pydantic import TypeAdapter

from fusefleet.checkpoints.hdf5 import create_hdf5, open_hdf5
from fusefleet.checkpoints.run_state import RunState
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import CONSTANT, Graph, Pair, Shape
from fusefleet.configs.graph_check import dump_graph, parse_graph
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.upgrade import upgrade_spec
from fusefleet.system.strict_json import to_json

FORMAT = "fusefleet"
FORMAT_VERSION = 2
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The model's input is `(pixel * scale - mean[channel]) / std[channel]`."""

    input_shape: Shape
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # An image of another size is stretched (`whole`); or resized to cover the input size divided by `crop_fraction`,
    # and its middle taken (`crop`); or left at its own scale (`none`), to take its middle or its tiles.
    resize: Literal["whole", "crop", "none"] = "whole"
    crop_fraction: float = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    # The training images' type, and their values for black and white. Other images are brought to that range.
    pixel_type: str | None = None
    pixel_range: tuple[float, float] | None = None
    # Before all that, a volume is turned upright and resampled to `spacing` (in mm), if there is one. Each channel is
    # then brought to mean 0 and deviation 1 (`zscore`), clipped to its bounds in `clip` (`ct`), or left (`dataset`).
    spacing: tuple[float, ...] = ()
    normalise: tuple[str, ...] = ()
    clip: tuple[tuple[float, ...], ...] = ()

    @property
    def is_for_volumes(self) -> bool:
        return len(self.input_shape) == 4

    @property
    def plane(self) -> Pair:
        """The input's height and width."""
        return self.input_shape[-2], self.input_shape[-1]

    def as_json(self) -> dict[str, Any]:
        """For a model of images, the keys that apply only to volumes are left out."""
        left_out = () if self.is_for_volumes else ("spacing", "normalise", "clip")
        return {key: value for key, value in asdict(self).items() if key not in left_out}


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """How the model's outputs are read. Each field has a number for every output, or is empty."""

    mean: tuple[float, ...] = ()  # regression: an amount is `output * std + mean`
    std: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()  # multilabel: the probability from which a label is given; else 0.5


@dataclass(frozen=True, eq=False)
class SampleDigests:
    """Sorted uint64 hashes of the images that a run trained and validated on."""

    train: np.ndarray
    val: np.ndarray


@dataclass(frozen=True, kw_only=True)
class CheckpointData:
    """A checkpoint's contents. It has no random state: order and augmentation follow from the seed and the step."""

    step: int  # the last step that was taken or skipped
    model: Mapping[str, np.ndarray]  # a tensor for each row of the graph's table
    solver: Mapping[str, np.ndarray]  # by names such as `momentum/fc.weight`; float32, or int64 counters
    classes: tuple[str, ...]
    spec: JobSpec
    preprocessing: Preprocessing
    data_fingerprint: str
    plan: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float | None] = field(default_factory=dict)  # the evaluation of this very step, if any
    run_state: RunState = field(default_factory=RunState)
    graph: Graph | None = None  # if None, as in version 1, it is built from the spec's layers
    samples: SampleDigests | None = None
    calibration: Calibration = Calibration()


def with_pixel_range(rule: Preprocessing) -> Preprocessing:
    """Infers what version 1 does not record: the pixel type from `scale`, and the range from `mean` and `std`."""
    types = {name: int(np.iinfo(name).max) for bits in (8, 16, 32, 64) for name in (f"uint{bits}", f"int{bits}")}
    name = next((name for name, top in types.items() if math.isclose(rule.scale * top, 1)), None)
    if name is None or not rule.mean or not rule.std:  # float pixels, whose range cannot be inferred
        return rule
    mean, std = float(np.mean(rule.mean)) / rule.scale, float(np.mean(rule.std)) / rule.scale
    bounds = mean - 4 * std, mean + 4 * std
    if mean > 0 or name.startswith("u"):
        least = mean + std * std / mean if mean > 0 else math.inf  # the least maximum that allows this mean and std
        bounds = 0.0, float(min([types[name], *(2**bits - 1 for bits in (8, 12, 16) if least < 2**bits)]))
    # A type of 32 or 64 bits was only a container, and its maximum would make an export's input absurdly small.
    factor = 1 / (max(map(abs, bounds)) * rule.scale) if types[name] > 65535 else 1
    means, stds = (tuple(value * factor for value in values) for values in (rule.mean, rule.std))
    return replace(rule, scale=rule.scale * factor, mean=means, std=stds, pixel_type=name, pixel_range=bounds)


class NewerFormatError(InputError):
    """The checkpoint is from a newer release. It is intact, so it must not be treated as damaged."""


class NonFiniteStateError(ArithmeticError):
    """The state holds a NaN or an Inf, so it was not written."""


def write_checkpoint(path: Path, checkpoint: CheckpointData, progress: Callable[[], None] = lambda: None) -> None:
    """Whatever happens, `path` is left either as it was or as the whole new checkpoint."""
    constants = {name: tensor for name, tensor in checkpoint.model.items() if name.startswith(CONSTANT)}
    state = {name: tensor for name, tensor in checkpoint.model.items() if name not in constants}
    groups = {"model": state, "solver": checkpoint.solver} | ({"constants": constants} if constants else {})
    documents = {
        "spec": checkpoint.spec.model_dump(mode="json", exclude_none=True),
        "preprocessing": checkpoint.preprocessing.as_json(),
        "data": {"fingerprint": checkpoint.data_fingerprint},
        "plan": checkpoint.plan,
        "metrics": checkpoint.metrics,
        "course": asdict(checkpoint.run_state),
    }
    if checkpoint.calibration != Calibration():
        documents["calibration"] = asdict(checkpoint.calibration)
    with create_hdf5(path) as file:
        file.attrs.update(format=FORMAT, format_version=FORMAT_VERSION, step=checkpoint.step)
        for group_name, tensors in groups.items():
            group = file.create_group(group_name, track_order=True)
            for name, tensor in tensors.items():
                is_counter = name.endswith(".num_batches_tracked") or np.asarray(tensor).dtype.kind in "iu"
                stored = np.asarray(tensor, np.int64 if is_counter else np.float32)
                if not np.isfinite(stored).all():
                    raise NonFiniteStateError(
                        f"step {checkpoint.step} was not saved: {group_name}/{name} is not finite"
                    )
                _write_array(group, name, stored)
                progress()
        if graph := checkpoint.graph:
            _write_array(file, "graph", _strings(dump_graph(graph)))
            for row in graph.parameters:
                for alias in row.aliases:  # a hard link, so that `model` is the whole state dict at no cost
                    file["model"][alias] = file["model"][row.name]
        for split, digests in vars(checkpoint.samples).items() if checkpoint.samples else ():
            if len(digests):
                _write_array(file, f"samples/{split}", digests)
        _write_array(file, "classes", _strings(*checkpoint.classes))
        for name, document in documents.items():
            _write_array(file, name, _strings(to_json(document)))


def _strings(*texts: str) -> np.ndarray:
    """An array of fixed-length strings, since HDF5 keeps variable-length ones in a heap that has no checksum."""
    encoded = [text.encode() for text in texts]
    return np.array(encoded, h5py.string_dtype("utf-8", max([1, *map(len, encoded)])))


def _write_array(group: h5py.Group, name: str, array: np.ndarray) -> None:
    if array.ndim == 0:
        # A scalar cannot take a filter. Stored compactly, it lies inside its header, which has a checksum.
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_layout(h5py.h5d.COMPACT)
        kind, space = h5py.h5t.py_create(array.dtype), h5py.h5s.create(h5py.h5s.SCALAR)
        parent, _, leaf = name.rpartition("/")
        holder = group.require_group(parent) if parent else group
        h5py.Dataset(h5py.h5d.create(holder.id, leaf.encode(), kind, space, dcpl=creation))[()] = array
    else:
        # The chunks are equal in size, since HDF5 stores a short last chunk at full size.
        rows = math.ceil(len(array) / math.ceil(array.nbytes / _CHUNK_BYTES))
        group.create_dataset(name, data=array, chunks=(rows, *array.shape[1:]), fletcher32=True)


def read_checkpoint(path: Path) -> CheckpointData:
    """Read and verify all of a checkpoint. A damaged or foreign file is an InputError that names it."""
    with open_hdf5(path) as file:
        reader = _Reader(path, file)
        tensors, document = reader.tensors, reader.document
        graph = reader.graph()
        aliases = {alias for row in graph.parameters for alias in row.aliases} if graph else set()
        model = tensors("model", but=aliases) | (tensors("constants") if "constants" in file else {})
        if graph and model.keys() != graph.table.keys():
            raise InputError(f"{path} is damaged: its tensors are not those of its graph")
        classes = tuple(str(name, "utf-8") for name in reader.array(file["classes"]))
        return CheckpointData(
            step=int(file.attrs["step"]),
            model=model,
            graph=graph,
            solver=tensors("solver"),
            classes=classes,
            calibration=reader.calibration(len(classes)),
            spec=reader.spec(),
            preprocessing=reader.preprocessing(),
            samples=reader.samples(),
            data_fingerprint=document("data")["fingerprint"],
            plan=TypeAdapter(dict[str, Any]).validate_python(document("plan")),
            metrics=TypeAdapter(dict[str, float | None]).validate_python(document("metrics")),
            run_state=TypeAdapter(RunState).validate_python(document("course")),
        )


def read_spec(path: Path) -> JobSpec:
    """A checkpoint's spec, without reading its tensors."""
    with open_hdf5(path) as file:
        return _Reader(path, file).spec()


class _Reader:
    def __init__(self, path: Path, file: h5py.File) -> None:
        if str(file.attrs.get("format")) != FORMAT:
            raise InputError(f"{path} is not a fusefleet checkpoint")
        self._path, self._file, self._version = path, file, int(file.attrs["format_version"])
        if not 1 <= self._version <= FORMAT_VERSION:
            raise NewerFormatError(
                f"{path} has format version {self._version}, which this release cannot read; upgrade fusefleet"
            )
        self._budget = path.stat().st_size  # nothing is compressed, so a small file cannot ask for much memory

    def array(self, dataset: h5py.Dataset, kinds: str = "S") -> np.ndarray:
        if not isinstance(dataset, h5py.Dataset) or dataset.nbytes > self._budget:
            raise InputError(f"{self._path} is damaged: it does not hold the arrays that it lists")
        if dataset.dtype.kind not in kinds or dataset.shape is None:
            raise InputError(f"{self._path} is damaged: `{dataset.name}` holds the wrong kind of values")
        self._budget -= dataset.nbytes
        return np.asarray(dataset[()])

    def tensors(self, group_name: str, but: Container[str] = ()) -> dict[str, np.ndarray]:
        if not isinstance(group := self._file[group_name], h5py.Group):
            raise InputError(f"{self._path} is damaged: `{group_name}` is not a group")
        names: list[str] = []
        group.visit_links(names.append) if group_name == "solver" else names.extend(group)
        items = ((name, group[name]) for name in names if name not in but)
        return {name: self.array(item, "fi") for name, item in items if not isinstance(item, h5py.Group)}

    def document(self, name: str) -> Any:
        return json.loads(self.array(self._file[name]).item())

    def graph(self) -> Graph | None:
        if "graph" not in self._file:
            return None
        text = self.array(self._file["graph"]).item()
        try:
            return parse_graph(text)
        except InputError as error:
            raise InputError(f"{self._path} is damaged: {error}") from None

    def preprocessing(self) -> Preprocessing:
        rule = TypeAdapter(Preprocessing).validate_python(self.document("preprocessing"))
        return with_pixel_range(rule) if self._version == 1 else rule

    def calibration(self, outputs: int) -> Calibration:
        found = TypeAdapter(Calibration).validate_python(
            self.document("calibration") if "calibration" in self._file else {}
        )
        if any(len(numbers) not in (0, outputs) for numbers in asdict(found).values()):
            raise InputError(f"{self._path} is damaged: its calibration does not suit its {outputs} outputs")
        return found

    def samples(self) -> SampleDigests | None:
        if "samples" not in self._file:
            return None
        found = (self._file.get(f"samples/{split}") for split in ("train", "val"))
        return SampleDigests(
            *(np.zeros(0, np.uint64) if one is None else self.array(one, "u").ravel() for one in found)
        )

    def spec(self) -> JobSpec:
        stored = self.document("spec")
        return JobSpec.model_validate(upgrade_spec(stored) if self._version == 1 else stored)
