"""Every norm is sums in the sink before it, a small kernel that finishes them, and an expression for its readers."""

import math
from collections.abc import Callable

import numpy as np

from fusefleet.configs.graph import Norm
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.group_norm import GroupFactor, GroupFactors, GroupGradients, GroupInputFactors
from fusefleet.kernels.leaves import Broadcast, PerChannel, rows_of
from fusefleet.kernels.normalisation import Factor, Fold, InputFactors, Normalise, ParameterGradients
from fusefleet.kernels.sinks import MOMENT_ROWS, RESULT
from fusefleet.kernels.sources import Source, Tensor, apply, padded
from fusefleet.kernels.totals import AcrossChannels, Merge, Reduction
from fusefleet.trainer.plan.builder import PlanBuilder
from fusefleet.trainer.plan.operations import Operation


def forward(b: PlanBuilder, node: Norm) -> None:
    gamma, beta = (
        b.parameter(node, name) if name else Buffer.over(np.full(node.shape[0], default, np.float32))
        for name, default in ((node.weight, 1), (node.bias, 0))
    )
    value = _OVER[node.over][0](b, node, b.stored(node.inputs[0]), gamma, beta)
    if node.over != "pixel":  # the kernel that made its factors has checked them
        b.finite.add(value)
    b.define(node, value, _word(node))


def backward(b: PlanBuilder, node: Norm) -> None:
    g = b.gradient(node, tensors=1 if b.measures(node) else 2)
    if gradient := _OVER[node.over][1](b, node, g, *b.saved[node.name]):
        b.add_gradient(node, node.inputs[0], gradient, _word(node))


def removes_bias(b: PlanBuilder, node: Norm) -> bool:
    """Whether adding a constant to a channel of its input changes nothing."""
    return b.measures(node) and (node.over == "batch" or (node.over == "sample" and node.groups == node.shape[0]))


def _word(node: Norm) -> str:
    return "bn" if node.over == "batch" else "norm"


def _learns(b: PlanBuilder, node: Norm) -> bool:
    return any(name in b.parameters.learning for name in node.parameters)


def _gradients(b: PlanBuilder, node: Norm) -> tuple[Buffer, Buffer, tuple[str, ...]]:
    """Where the gradients of the weight and the bias go, and the parameters that they finish."""
    (d_gamma, first), (d_beta, second) = (
        b.learning(name) or (Buffer(node.shape[0]), ()) for name in (node.weight, node.bias)
    )
    return d_gamma, d_beta, first + second


# Over the batch


def _batch_forward(b: PlanBuilder, node: Norm, y: Tensor, gamma: Buffer, beta: Buffer) -> Source:
    name, channels, statistics = node.name, node.shape[0], b.setup.model.statistics
    factors = Buffer(len(Factor) * padded(channels))
    if b.measures(node):
        partials, moments = b.moments(node, y, "bn_sums"), statistics.moments[statistics.spans[name]]
        totals, sync = Buffer.over(moments), _is_synchronised(b, node)
        normalise = Normalise(channels, node.eps, totals, gamma, beta, factors)
        b.tasks.append(
            Operation(Merge((partials,), totals), name, "forward", totals, synchronise=moments if sync else None)
        )
        b.tasks.append(Operation(normalise, name, "forward", moments=None if sync else name))
    else:
        assert node.running is not None
        mean, variance = (Buffer.over(statistics[row]) for row in (node.running.mean, node.running.variance))
        b.run(Fold(channels, node.eps, mean, variance, gamma, beta, factors), name)
    b.saved[name], rows = (y, factors), rows_of(factors, channels)
    return rows[Factor.SCALE] * y + rows[Factor.SHIFT]


def _batch_backward(b: PlanBuilder, node: Norm, g: Source, y: Tensor, factors: Buffer) -> Source | None:
    name, channels, rows = node.name, node.shape[0], rows_of(factors, node.shape[0])
    through_statistics = b.measures(node) and bool(b.flow.onward(node))
    totals = Buffer.over(np.zeros(2 * padded(channels)))
    if through_statistics or _learns(b, node):
        partials = b.sums(node, node.shape, g, g * (y - rows[Factor.MEAN]), word="bn_grad_sums")
        b.run(Merge(tuple(partials), totals), name, totals)
        # The parameters' gradients use this rank's sums, as they are allreduced later; the input's uses all ranks'.
        d_gamma, d_beta, finishes = _gradients(b, node)
        kernel = ParameterGradients(channels, totals, factors, d_gamma, d_beta)
        shared = totals.array if through_statistics and _is_synchronised(b, node) else None
        b.tasks.append(Operation(kernel, name, "weight_gradient", d_gamma, finishes, synchronise=shared))
    if not through_statistics:
        return g * rows[Factor.SCALE]
    result = Buffer(3 * padded(channels))
    b.run(InputFactors(channels, totals, factors, result), name)
    scale, slope, shift = rows_of(result, channels)
    return slope * y + (scale * g + shift)


def _is_synchronised(b: PlanBuilder, node: Norm) -> bool:
    sync_bn = b.setup.sync_bn if b.setup.training else None
    return sync_bn is not None and (sync_bn if node.sync == "auto" else node.sync)


# Over each sample's groups


def _sample_forward(b: PlanBuilder, node: Norm, y: Tensor, gamma: Buffer, beta: Buffer) -> Source:
    partials, totals = b.moments(node, y, "norm_sums"), _for_each_sample(b, node, MOMENT_ROWS, "f64")
    factors = _for_each_sample(b, node, len(GroupFactor))
    b.run(Merge((partials,), totals), node.name)
    b.run(GroupFactors(node.shape[0], node.groups, node.eps, totals, gamma, beta, factors), node.name)
    b.saved[node.name] = y, factors
    mean, scale, shift, *_ = _sample_rows(node, factors, len(GroupFactor))
    return (y - mean) * scale + shift


def _sample_backward(b: PlanBuilder, node: Norm, g: Source, y: Tensor, factors: Buffer) -> Source | None:
    (mean, scale, *_), totals = _sample_rows(node, factors, len(GroupFactor)), _for_each_sample(b, node, 2, "f64")
    partials = b.sums(node, node.shape, g, g * (y - mean), word="norm_grad_sums", by_sample=True)
    b.run(Merge(tuple(partials), totals), node.name)
    if _learns(b, node):
        d_gamma, d_beta, finishes = _gradients(b, node)
        kernel = GroupGradients(node.shape[0], totals, factors, d_gamma, d_beta)
        b.tasks.append(Operation(kernel, node.name, "weight_gradient", d_gamma, finishes))
    if not b.flow.onward(node):
        return None
    result, area = _for_each_sample(b, node, 2), math.prod(node.shape[1:])
    b.run(GroupInputFactors(node.shape[0], node.groups, area, totals, factors, result), node.name)
    slope, shift = _sample_rows(node, result, 2)
    return slope * (y - mean) + (scale * g + shift)


def _for_each_sample(b: PlanBuilder, node: Norm, rows: int, dtype: str = "f32") -> Buffer:
    return Buffer(b.setup.capacity * rows * padded(node.shape[0]), dtype)


def _sample_rows(node: Norm, buffer: Buffer, rows: int) -> list[Broadcast]:
    channels, area = node.shape[0], math.prod(node.shape[1:])
    whole = Tensor(buffer, 1, 1, rows * padded(channels))
    return [Broadcast(whole.slice(row * padded(channels), channels), area) for row in range(rows)]


# Over each pixel's channels


def _pixel_forward(b: PlanBuilder, node: Norm, y: Tensor, gamma: Buffer, beta: Buffer) -> Source:
    (mean, inv_std), average = _for_each_pixel(b, node), RESULT * (1 / node.shape[0])
    reductions = (
        Reduction(y, mean.tensor, average),
        Reduction((y - mean) * (y - mean), inv_std.tensor, 1 / apply("sqrt", average + node.eps)),
    )
    b.run(AcrossChannels(node.shape[0], reductions), node.name)
    b.saved[node.name] = (normalised := (y - mean) * inv_std), inv_std, PerChannel(gamma)
    return normalised * PerChannel(gamma) + PerChannel(beta)


def _pixel_backward(
    b: PlanBuilder, node: Norm, g: Source, normalised: Source, inv_std: Source, gamma: Source
) -> Source | None:
    for name, source in ((node.bias, g), (node.weight, g * normalised)):
        if learning := b.learning(name):
            (buffer, finishes), partials = learning, b.sums(node, node.shape, source, word="norm_grad_sums")
            kernel = Merge(tuple(partials), buffer)
            b.tasks.append(Operation(kernel, node.name, "weight_gradient", buffer, finishes))
    if not b.flow.onward(node):
        return None
    (shift, slope), minus_average = _for_each_pixel(b, node), RESULT * (-1 / node.shape[0])
    reductions = (
        Reduction(g * gamma, shift.tensor, minus_average),
        Reduction(g * gamma * normalised, slope.tensor, minus_average),
    )
    b.run(AcrossChannels(node.shape[0], reductions), node.name)
    return (slope * normalised + (g * gamma + shift)) * inv_std


def _for_each_pixel(b: PlanBuilder, node: Norm) -> list[Broadcast]:
    """Two new tensors, each with one number for each pixel, broadcast over the channels."""
    size = node.shape[1:]
    return [Broadcast(b.tensor(node.name, "f32", (1, *size)), math.prod(size)) for _ in range(2)]


_OVER: dict[str, tuple[Callable[..., Source], Callable[..., Source | None]]] = {
    "batch": (_batch_forward, _batch_backward),
    "sample": (_sample_forward, _sample_backward),
    "pixel": (_pixel_forward, _pixel_backward),
}
