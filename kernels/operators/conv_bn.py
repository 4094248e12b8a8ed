"""`conv_bn`: a convolution, its batch norm, an add and a ReLU, fused as in training."""

import numpy as np

from fusefleet.kernels.operators import arguments, passes
from fusefleet.kernels.operators.arguments import Array, Names, Padding, PerAxis
from fusefleet.kernels.operators.geometry import Geometry, conv_geometry
from fusefleet.kernels.operators.layout import ChannelSums, from_last, pixels, tensor, to_last
from fusefleet.kernels.operators.normalisation import BatchNormMap, batch_moments, finish, options
from fusefleet.kernels.operators.results import BatchNormResult, Gradients
from fusefleet.kernels.operators.running import running_statistics
from fusefleet.kernels.operators.runtime import Runtime, shared_runtime


def conv_bn(
    x: Array,
    weight: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    *,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
    bn_stride: PerAxis = 1,
    training: bool = True,
    axis: int = 1,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
    unbiased: bool = True,
    debias: bool = False,
    count: Array | None = None,
    fix_gamma: bool = False,
    use_global_stats: bool = False,
    residual: Array | None = None,
    relu: bool = False,
) -> BatchNormResult:
    """`batch_norm` of `conv`, with the keywords of both. `stride` is the conv's, and `bn_stride` the batch norm's.

    In training the statistics are taken as the conv writes its output. Otherwise they fold into its weights.
    """
    g = conv_geometry(x, weight, stride, padding, dilation, groups, algorithm)
    o = options(
        g.output_shape,
        g.dtype,
        axis=axis,
        stride=bn_stride,
        eps=eps,
        fix_gamma=fix_gamma,
        relu=relu,
        stride_name="bn_stride",
    )
    if o.axis != 1:
        raise ValueError(f"axis: expected 1, where a conv puts its channels, got {axis}")
    gamma, beta = arguments.per_channel("gamma", gamma, g.filters), arguments.per_channel("beta", beta, g.filters)
    bias = None if bias is None else arguments.per_channel("bias", bias, g.filters).copy()
    residual = None if residual is None else o.like_y("residual", residual)
    inputs = dict.fromkeys(["x", "weight", "gamma", "beta"], True) | {
        "bias": bias is not None,
        "residual": residual is not None,
    }
    running = running_statistics(
        g.filters,
        running_mean,
        running_var,
        count,
        momentum=momentum,
        unbiased=unbiased,
        debias=debias,
        training=training,
        use_global_stats=use_global_stats,
    )
    with shared_runtime() as rt:
        x, weights, z = to_last(rt, x), passes.taps_first(rt, g, weight), None  # z: the conv's output
        if running.frozen:
            norm = BatchNormMap(o, gamma, running.mean, running.var, frozen=True)
            z = passes.forward(rt, g, x, weights, bias) if training else None
        else:
            moments = ChannelSums(rt, g.filters, moments=True)
            z = passes.forward(rt, g, x, weights, bias, moments)
            norm = BatchNormMap(o, gamma, *batch_moments(moments), frozen=False)
        y = _folded(rt, g, norm, x, weights, bias, beta, residual) if z is None else norm.forward(rt, z, beta, residual)
        output, statistics, gate = from_last(rt, y), norm.statistics, y if o.relu else None
        running.follow(norm.mean, norm.var, 0 if z is None else pixels(z))

    def backward(dy: Array, wrt: Names) -> Gradients:
        dy, names = o.like_y("dy", dy), arguments.wanted(wrt, inputs)
        with shared_runtime() as rt:
            # Folding made no z, and only gamma's gradient needs it.
            unfolded = passes.forward(rt, g, x, weights, bias) if z is None and norm.needs_input(names) else z
            return _gradients(rt, g, norm, dy, x, weights, unfolded, gate, names)

    return BatchNormResult(output, backward, *statistics)


def _folded(
    rt: Runtime,
    g: Geometry,
    norm: BatchNormMap,
    x: Array,
    weights: Array,
    bias: Array | None,
    beta: Array,
    residual: Array | None,
) -> Array:
    shift = beta + ((0 if bias is None else bias) - norm.mean) * norm.scale
    y = norm.o.keep(passes.forward(rt, g, x, weights * norm.scale.astype(np.float32), shift))
    return finish(rt, norm.o, tensor(y), residual, y) if norm.o.relu or residual is not None else y


def _gradients(
    rt: Runtime,
    g: Geometry,
    norm: BatchNormMap,
    dy: Array,
    x: Array,
    weights: Array,
    z: Array | None,
    gate: Array | None,
    names: frozenset[str],
) -> Gradients:
    backward = norm.backward(rt, dy, z, gate, names)
    gradients = backward.named(rt, names)
    if "bias" in names:  # subtracting the batch's mean cancels any bias, so its gradient is 0
        gradients["bias"] = (backward.dbeta * (norm.scale if norm.frozen else 0)).astype(np.float32)
    if not names & {"x", "weight"}:
        return Gradients(**gradients)
    dz = backward.input_gradient((g.batch, *g.output_shape[2:], g.filters), g.output_map)  # never stored
    dx, dweight = passes.backward(
        rt, g, dz, weights=weights if "x" in names else None, x=x if "weight" in names else None
    )
    return Gradients(None if dx is None else from_last(rt, dx), dweight, **gradients)
