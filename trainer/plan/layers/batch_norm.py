import numpy as np

from fusefleet.configs.graph import BatchNorm
from fusefleet.kernels.batch_norm import Factor, Fold, InputFactors, Merge, Normalise, ParameterGradients
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.sinks import MOMENT_ROWS, Product
from fusefleet.kernels.sources import Affine, padded
from fusefleet.trainer.plan.builder import Builder, Task


def forward(b: Builder, node: BatchNorm) -> None:
    name, channels, statistics = node.name, node.shape[0], b.setup.statistics
    gamma, beta = b.update(node, "weight"), b.update(node, "bias")
    factors = Buffer(len(Factor) * padded(channels))
    if b.setup.training:
        y, partials = b.measured(node.inputs[0])
        moments = statistics.moments[statistics.spans[name]]
        totals, sync = Buffer.over(moments), b.setup.sync_bn
        merge = Merge(channels, partials, MOMENT_ROWS, tuple(range(MOMENT_ROWS)), totals)
        normalise = Normalise(channels, node.eps, totals, gamma, beta, factors)
        b.tasks.append(Task(merge, name, "forward", totals, synchronise=moments if sync else None))
        b.tasks.append(Task(normalise, name, "forward", moments=None if sync else name))
        b.norms[name] = Product(y, factors)
    else:
        y = b.stored(node.inputs[0])
        mean, variance = (Buffer.over(row) for row in statistics.running_of(name))
        b.tasks.append(Task(Fold(channels, node.eps, mean, variance, gamma, beta, factors), name, "forward"))
    b.define(node, Affine((y,), factors))


def backward(b: Builder, node: BatchNorm) -> None:
    name, channels, g = node.name, node.shape[0], b.gradient(node)
    norm, sums = b.norms[name], b.gradient_sums[name]
    totals = Buffer.over(np.zeros(2 * padded(channels)))
    b.tasks.append(Task(Merge(channels, sums.partials, sums.rows, (0, sums.product), totals), name, "backward", totals))

    # The parameters take this rank's own sums, which the gradient's allreduce adds up; the input takes everyone's.
    names = f"{name}.weight", f"{name}.bias"
    d_gamma, d_beta = (b.parameters[parameter].gradient for parameter in names)
    onward = b.wants_gradient(node.inputs[0])
    shared = totals.array if b.setup.sync_bn and onward else None
    kernel = ParameterGradients(channels, totals, norm.factors, d_gamma, d_beta)
    b.tasks.append(Task(kernel, name, "weight_gradient", d_gamma, finishes=names, synchronise=shared))
    if onward:
        factors = Buffer(3 * padded(channels))
        b.tasks.append(Task(InputFactors(channels, totals, norm.factors, factors), name, "backward"))
        b.contribute(node.inputs[0], Affine((g, norm.y), factors))
