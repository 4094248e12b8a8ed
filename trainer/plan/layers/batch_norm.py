import numpy as np

from fusefleet.configs.graph import BatchNorm
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.normalisation import Factor, Fold, InputFactors, Merge, Normalise, ParameterGradients
from fusefleet.kernels.sinks import MOMENT_ROWS, Product
from fusefleet.kernels.sources import Affine, padded
from fusefleet.trainer.plan.builder import Builder, Task


def forward(b: Builder, node: BatchNorm) -> None:
    name, channels, statistics = node.name, node.shape[0], b.setup.model.statistics
    gamma, beta = b.update(node, "weight"), b.update(node, "bias")
    factors = Buffer(len(Factor) * padded(channels))
    if b.measures(node):
        y, partials = b.measured(node.inputs[0])
        moments = statistics.moments[statistics.spans[name]]
        totals, sync = Buffer.over(moments), _is_synchronised(b, node)
        merge = Merge(channels, partials, MOMENT_ROWS, tuple(range(MOMENT_ROWS)), totals)
        normalise = Normalise(channels, node.eps, totals, gamma, beta, factors)
        b.tasks.append(Task(merge, name, "forward", totals, synchronise=moments if sync else None))
        b.tasks.append(Task(normalise, name, "forward", moments=None if sync else name))
    else:
        y = b.stored(node.inputs[0])
        mean, variance = (Buffer.over(row) for row in statistics.running_of(name))
        b.tasks.append(Task(Fold(channels, node.eps, mean, variance, gamma, beta, factors), name, "forward"))
    b.norms[name] = Product(y, factors)
    b.offer_to_fold(node, value := Affine((y,), factors))
    b.define(node, value)


def backward(b: Builder, node: BatchNorm) -> None:
    name, channels, g, norm = node.name, node.shape[0], b.gradient(node), b.norms[node.name]
    through_statistics = b.measures(node) and bool(b.flow.onward(node))
    if b.needs_sums(node):
        sums, totals = b.gradient_sums[name], Buffer.over(np.zeros(2 * padded(channels)))
        merge = Merge(channels, sums.partials, sums.rows, (0, sums.product), totals)
        b.tasks.append(Task(merge, name, "backward", totals))
        # The parameters take this rank's own sums, which the gradient's allreduce adds up; the input takes everyone's.
        names = f"{name}.weight", f"{name}.bias"
        d_gamma, d_beta = (b.parameters.gradients.get(parameter, Buffer(channels)) for parameter in names)
        kernel = ParameterGradients(channels, totals, norm.factors, d_gamma, d_beta)
        shared = totals.array if through_statistics and _is_synchronised(b, node) else None
        learning = tuple(parameter for parameter in names if parameter in b.parameters.learning)
        b.tasks.append(Task(kernel, name, "weight_gradient", d_gamma, finishes=learning, synchronise=shared))
    if through_statistics:
        factors = Buffer(3 * padded(channels))
        b.tasks.append(Task(InputFactors(channels, totals, norm.factors, factors), name, "backward"))
        b.contribute(node.inputs[0], Affine((g, norm.y), factors))
    elif b.flow.onward(node):
        b.contribute(node.inputs[0], Affine((g,), norm.factors, shifted=False))


def _is_synchronised(b: Builder, node: BatchNorm) -> bool:
    return b.setup.sync_bn is not None and (b.setup.sync_bn if node.sync == "auto" else node.sync)
