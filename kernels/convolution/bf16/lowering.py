"""The choices that a dense pass has on a bf16 unit, and the kernels that carry one out."""

from fusefleet.kernels.codegen.kernel import Kernel
from fusefleet.kernels.convolution.bf16.choices import direct_choices, is_backward, weight_choices, within
from fusefleet.kernels.convolution.bf16.direct import DirectPairs, FusedWeightGradient
from fusefleet.kernels.convolution.bf16.packing import PackPairs, Panels
from fusefleet.kernels.convolution.bf16.sums import CollectPairs, Sums
from fusefleet.kernels.convolution.bf16.weights import WeightPairs
from fusefleet.kernels.convolution.choices import Machine
from fusefleet.kernels.convolution.passes import BothGradients, Forward, Pass, WeightGradient
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.sources import Bundled


def unit_choices(work: Pass, machine: Machine) -> list[Choice]:
    layer, shape = work.layer, work.layer.shape
    if isinstance(work, WeightGradient):
        return weight_choices(shape, machine, layer.effort)
    if isinstance(work, Forward):
        return direct_choices(shape, False, machine, layer.effort)
    both = isinstance(work, BothGradients)
    # For both gradients, each thread has its own sums for all the weights, and updates them once for each block.
    if both and shape.weights * 4 > machine.l2_bytes // (8 if shape.taps == 1 else 3):
        return []
    return direct_choices(shape, True, machine, 0, both)


def unit_kernels(work: Pass, choice: Choice, machine: Machine) -> list[Kernel]:
    shape = work.layer.shape
    if isinstance(work, WeightGradient):
        layout = Sums(shape, is_backward(shape), choice)
        sums, operands = layout.buffer(), (work.dy, work.x) if layout.backward else (work.x, work.dy)
        if layout.is_final:
            return [WeightPairs(layout, *operands, work.gradient)]
        return [WeightPairs(layout, *operands, sums), CollectPairs(layout, sums, work.gradient)]
    panels = Panels(shape, not isinstance(work, Forward), choice)
    packed = panels.buffer()
    pack = PackPairs(panels, work.weights, packed, work.update if isinstance(work, Forward) else None)
    if not isinstance(work, BothGradients):
        return [pack, DirectPairs(panels, work.x if isinstance(work, Forward) else work.dy, packed, work.sink)]
    layout = within(shape, choice, machine)
    x = work.of_weights.x  # unwrapped below, since the sink evaluates it and adds the bundle's offset itself
    fused = FusedWeightGradient(layout, x.inner if isinstance(x, Bundled) else x, layout.buffer())
    both = DirectPairs(panels, work.of_inputs.dy, packed, work.sink, fused)
    return [pack, both, CollectPairs(layout, fused.sums, work.gradient)]
