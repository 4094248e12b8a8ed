"""From a module to a model file."""

import copy
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.checkpoints.model_file import ModelFile, write_model_file
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.graph import Graph, Output, Parameter, Shape, pruned
from fusefleet.configs.graph_check import MAX_ELEMENTS, dump_graph, parse_graph
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.checking import check_against
from fusefleet.pytorch.layout import BATCH, Unsupported, numbering
from fusefleet.pytorch.libraries import picture_rule, timm_rule
from fusefleet.pytorch.outputs import output_for
from fusefleet.pytorch.state import table_of, unwrapped
from fusefleet.pytorch.tracing import ConversionRefused, RefusedCall, Tracer


def convert(
    module: nn.Module,
    input_shape: Sequence[int],
    path: str | os.PathLike[str],
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> None:
    """Writes the module's layers and tensors to `path`, for a spec's `model.file`. The module is left as it was.

    `input_shape` is one sample's (channels, height, width), or (channels, depth, height, width) for volumes.
    `mean` and `std`, for pixels in 0..1, are the normalisation of trained weights. Without them, a timm model's own
    are used, and for any other model they are measured on the data.
    A module that cannot be converted is an `InputError`, which lists every operator that stands in the way.
    """
    shape, rule = _checked(input_shape), None
    if mean is not None or std is not None:
        if mean is None or std is None or not len(mean) == len(std) == shape[0] or min(std) <= 0:
            raise InputError(
                f"give both `mean` and a positive `std`, with a number for each of the {shape[0]} channels"
            )
        rule = picture_rule(shape, mean, std)
    elif "mean" in (config := getattr(unwrapped(module), "pretrained_cfg", None) or {}):
        rule = timm_rule(config)
    write_model_file(Path(path), to_model_file(module, shape, rule))


def to_model_file(
    module: nn.Module, input_shape: Sequence[int], rule: Preprocessing | None = None, origin: str = ""
) -> ModelFile:
    shape = _checked(input_shape)
    with torch.random.fork_rng(devices=()), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        module, images = _copy_of(unwrapped(module)), torch.randn(BATCH, *shape)
        if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
            raise InputError("this module has lazy layers with no weights yet; call it once before you convert it")
        rows, state = table_of(module)
        arrays = {row.name: state[row.name].detach().numpy().astype(row.dtype) for row in rows}
        if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise InputError(f"these tensors of the module hold NaN or Inf: {some(broken)}")
        builder = GraphBuilder(shape)
        tracer = Tracer(module, builder, state)
        outputs = _trace(tracer, builder, images)
        graph = pruned(Graph(tuple(builder.nodes.values()), (), outputs))
        read = {name for node in graph.nodes for name in node.rows}
        constants = {name: tensor.clone() for name, tensor in builder.constants.items() if name in read}
        rows += [Parameter(name=name, shape=tuple(one.shape), frozen=True) for name, one in constants.items()]
        graph = replace(graph, parameters=tuple(rows))
        try:
            parse_graph(dump_graph(graph).encode())
        except InputError as error:
            raise InputError(f"this module cannot be converted: {error}") from None
        has_hooks = any(one._backward_hooks or one._backward_pre_hooks for one in module.modules())
        check_against(module, graph, state | constants, gradients=tracer.has_own_backward or has_hooks)
    arrays |= {name: tensor.numpy() for name, tensor in constants.items()}
    return ModelFile(graph=graph, tensors=arrays, rule=rule and _for_shape(rule, shape), origin=origin)


def _checked(shape: Sequence[int]) -> Shape:
    if len(shape) not in (3, 4) or not all(isinstance(size, int) and size > 0 for size in shape):
        raise InputError(
            "give one sample's (channels, height, width), such as (3, 224, 224), or a volume's "
            f"(channels, depth, height, width), not {tuple(shape)}"
        )
    if math.prod(shape) > MAX_ELEMENTS // 32:
        raise InputError(f"an input of {tuple(shape)} is over the limit of {MAX_ELEMENTS // 32:,} values")
    return tuple(shape)


def _copy_of(module: nn.Module) -> nn.Module:
    """A deep copy in training mode. Non-leaf tensors, such as a kept activation, are detached so that they copy."""
    held = (one for part in module.modules() for one in vars(part).values() if isinstance(one, torch.Tensor))
    twin = copy.deepcopy(module, {id(one): one.detach().clone() for one in held if not one.is_leaf})
    twin.to("cpu", torch.float32).train()
    return twin


def _trace(tracer: Tracer, builder: GraphBuilder, images: torch.Tensor) -> tuple[Output, ...]:
    try:
        returned = tracer.run(images)
    except InputError:
        raise
    except Exception as error:
        where = f", in `{builder.path}`" if builder.path else ""
        hint = "\nFour numbers are a volume's shape. For images give three, with no batch." * (builder.axes == 3)
        raise InputError(
            f"the module fails on a batch of shape {tuple(images.shape)}{where}: {type(error).__name__}: {error}{hint}"
        ) from error
    finally:
        numbering.cache_clear()
    problems, outputs = set(tracer.problems), list[Output]()
    for name, tensor in returned.items():
        if isinstance(value := tracer.value_of(tensor), ConversionRefused):
            problems |= value.problems
            continue
        try:
            outputs.append(output_for(builder, name, value, is_first=not outputs))
        except Unsupported as error:
            problems.add(RefusedCall(1 << 30, f"output `{name}`", "", str(error)))
    if problems:
        raise InputError(_refusal(problems))
    return tuple(outputs)


def _refusal(problems: Iterable[RefusedCall]) -> str:
    places: dict[str, dict[str, None]] = {}
    for problem in sorted(problems):
        what = problem.operator + (f" ({problem.reason})" if problem.reason else "")
        places.setdefault(what, {})[f"`{problem.path}`" if problem.path else "the module's own forward"] = None
    lines = (f"  {what}: in {', '.join(paths)}" for what, paths in places.items())
    return "\n".join(["this module cannot be converted, since these operators are not supported:", *lines])


def _for_shape(rule: Preprocessing, shape: Shape) -> Preprocessing:
    if len(rule.mean) != shape[0]:  # the library has adapted its first conv to these channels
        mean, std = ((sum(values) / len(values),) * shape[0] for values in (rule.mean, rule.std))
        rule = replace(rule, mean=mean, std=std)
    return replace(rule, input_shape=shape)
