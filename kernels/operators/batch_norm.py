"""`batch_norm` and its gradients."""

from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.operators import arguments
from fusefleet.kernels.operators.arguments import Array, Names, PerAxis
from fusefleet.kernels.operators.layout import ChannelSums, empty, from_last, pixels, tensor, to_last
from fusefleet.kernels.operators.normalisation import BatchNormMap, batch_moments, options
from fusefleet.kernels.operators.results import BatchNormResult, Gradients
from fusefleet.kernels.operators.running import is_frozen, running_statistics
from fusefleet.kernels.operators.runtime import Runtime, shared_runtime
from fusefleet.kernels.sinks import RESULT, Sink


def batch_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    *,
    training: bool = True,
    axis: int = 1,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
    unbiased: bool = True,
    debias: bool = False,
    count: Array | None = None,
    fix_gamma: bool = False,
    use_global_stats: bool = False,
    stride: PerAxis = 1,
    residual: Array | None = None,
    relu: bool = False,
) -> BatchNormResult:
    """Normalises each channel on `axis`, keeps every `stride`-th pixel, adds `residual`, and applies a ReLU.

    In training it uses the batch's statistics and moves the running ones towards them in place, by `momentum`.
    `momentum=None` gives their cumulative average and `debias` Caffe's; both need `count`, a 0-d int64 array that is
    raised in place. Otherwise, or with `use_global_stats`, the running statistics normalise and stay as they are.
    """
    x = arguments.activation("x", x)
    o = options(x.shape, x.dtype, axis=axis, stride=stride, eps=eps, fix_gamma=fix_gamma, relu=relu)
    channels, added = x.shape[o.axis], residual is not None
    gamma, beta = arguments.per_channel("gamma", gamma, channels), arguments.per_channel("beta", beta, channels)
    residual = o.like_y("residual", residual) if added else None
    running = running_statistics(
        channels,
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
        x = to_last(rt, x, o.axis)
        norm = BatchNormMap(
            o, gamma, *((running.mean, running.var) if running.frozen else _measure(rt, x)), running.frozen
        )
        y = norm.forward(rt, x, beta, residual)
        output, statistics, gate = from_last(rt, y, o.axis), norm.statistics, y if o.relu else None
        running.follow(norm.mean, norm.var, pixels(x))

    def backward(dy: Array, wrt: Names) -> Gradients:
        dy, names = o.like_y("dy", dy), _wanted(wrt, added)
        with shared_runtime() as rt:
            return _gradients(rt, norm, dy, x, gate, names)

    return BatchNormResult(output, backward, *statistics)


def batch_norm_backward(
    dy: Array,
    x: Array,
    gamma: Array,
    mean: Array,
    var: Array,
    *,
    wrt: Names = None,
    training: bool = True,
    axis: int = 1,
    eps: float = 1e-5,
    fix_gamma: bool = False,
    use_global_stats: bool = False,
    stride: PerAxis = 1,
    relu: bool = False,
    y: Array | None = None,
) -> Gradients:
    """The gradients of `batch_norm` for x, gamma and beta, or for those named in `wrt`, with no forward call.

    `mean` and `var` (biased) are the statistics that normalised x. With `relu`, the output `y` gives the ReLU's mask.
    """
    x = arguments.activation("x", x)
    o = options(x.shape, x.dtype, axis=axis, stride=stride, eps=eps, fix_gamma=fix_gamma, relu=relu)
    given = {"gamma": gamma, "mean": mean, "var": var}
    gamma, mean, var = (arguments.per_channel(name, value, x.shape[o.axis]) for name, value in given.items())
    if o.relu and y is None:
        raise ValueError("y: with relu=True, expected the output of the forward pass, got None")
    dy, y = o.like_y("dy", dy), o.like_y("y", y) if o.relu else None
    names, frozen = _wanted(wrt, False), is_frozen(training, use_global_stats)
    with shared_runtime() as rt:
        gate = None if y is None else to_last(rt, y, o.axis)
        return _gradients(rt, BatchNormMap(o, gamma, mean, var, frozen), dy, to_last(rt, x, o.axis), gate, names)


def _wanted(wrt: Names, added: bool) -> frozenset[str]:
    return arguments.wanted(wrt, {"x": True, "gamma": True, "beta": True, "residual": added})


def _measure(rt: Runtime, x: Array) -> tuple[Array, Array]:
    sums, source = ChannelSums(rt, x.shape[-1], moments=True), tensor(x)
    rt.run(Copy(source, Sink(source, None, (sums.of(RESULT),))), pixels(x))
    return batch_moments(sums)


def _gradients(
    rt: Runtime, norm: BatchNormMap, dy: Array, x: Array, gate: Array | None, names: frozenset[str]
) -> Gradients:
    backward = norm.backward(rt, dy, x, gate, names)
    gradients = backward.named(rt, names)
    if "x" in names:
        dx = empty(x.shape, x.dtype)
        rt.run(Copy(backward.input_gradient(x.shape), Sink(tensor(dx))), pixels(x))
        gradients["x"] = from_last(rt, dx, norm.o.axis)
    return Gradients(**gradients)
