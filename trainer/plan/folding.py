"""At inference no BN waits for its batch, so conv → BN → add → ReLU is the conv and its epilogue."""

from dataclasses import replace

from fusefleet.kernels.convolution.passes import Forward
from fusefleet.kernels.sources import Affine, Rectified, Source, Sum, Tensor


def folded(conv: Forward, norm: Affine, value: Source, target: Tensor) -> Forward:
    """The conv, storing `value`: a sum with `norm` of the conv's result among its terms, perhaps under a ReLU."""
    rest = tuple(term for term in terms_of(value) if term != norm)
    sink = replace(conv.sink, target=target, factors=norm.factors, addend=Sum(rest))
    if isinstance(value, Rectified):
        sink = replace(sink, rectified=True, ceiling=value.ceiling)
    return replace(conv, sink=sink)


def terms_of(value: Source) -> tuple[Source, ...]:
    inner = value.inner if isinstance(value, Rectified) else value
    return inner.terms if isinstance(inner, Sum) else ()
