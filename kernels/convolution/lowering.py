"""The choices that a pass has, and the kernels that carry one out. Stems and groups become dense passes."""

from dataclasses import replace

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.kernel import Kernel, describe
from fusefleet.kernels.convolution.accumulators import Accumulators, Collect
from fusefleet.kernels.convolution.bf16.lowering import unit_choices, unit_kernels
from fusefleet.kernels.convolution.bundles import Regroup, bundle_sizes, for_each_bundle, one_bundle
from fusefleet.kernels.convolution.choices import (
    Machine,
    depthwise_choices,
    direct_choices,
    pointwise_choices,
    shared_choice,
    weight_choices,
    winograd_choices,
    within,
)
from fusefleet.kernels.convolution.depthwise import CollectDepthwise, Correlating, Depthwise, Filtering, can_unroll
from fusefleet.kernels.convolution.direct import Direct
from fusefleet.kernels.convolution.direct_weights import DirectWeights
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.convolution.packing import Pack, packed_buffer
from fusefleet.kernels.convolution.passes import BothGradients, Forward, InputGradient, Pass, WeightGradient
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.convolution.stems import StackPixels, StackWeights, is_stem, stacked
from fusefleet.kernels.convolution.winograd import Correlation, Winograd, WinogradWeights
from fusefleet.kernels.convolution.winograd_shared import Map, ToPlanes, WeightProducts, convolution
from fusefleet.kernels.microkernels import UNITS
from fusefleet.kernels.microkernels.base import GROUP
from fusefleet.kernels.sources import Bundled, Source, Tensor, padded

_ALL_SUMS = 32 << 20  # bytes for all the threads' copies of a weight gradient
_MANY_THREADS = 8


def choices_for(work: Pass, machine: Machine) -> list[Choice]:
    """A pass's choices, the likeliest first. `BothGradients` may have none, and must then run as its two halves."""
    layer, unit = work.layer, UNITS.get(machine.isa.bf16_unit)
    if unit is None or not layer.bf16 or layer.algorithm == "winograd" or _runs_depthwise(layer):
        return _float_choices(work, machine)
    on_unit = _unit_choices(work, machine, unit.depth)
    if unit.outruns_winograd:
        return on_unit
    # Some CPUs multiply bf16 no faster than float32, so that is always tried too.
    floats = _float_choices(work, machine)
    winograd = [choice for choice in floats if choice.winograd]
    if in_pairs := _paired_choices(work, machine, floats):
        others = list(dict.fromkeys([winograd[0], *(choice for choice in winograd if choice.shared), *on_unit[:1]]))
        return others + in_pairs if winograd[0].shared else in_pairs + others
    return winograd + on_unit[:1] if floats[:1] == winograd[:1] != [] else on_unit + floats[:1]


def may_run_in_halves(work: BothGradients, machine: Machine) -> bool:
    """Whether two separate kernels are worth timing. In a volume, only with many threads or no fused choice."""
    return not work.layer.shape.is_volume or machine.threads >= _MANY_THREADS or not choices_for(work, machine)


def _paired_choices(work: Pass, machine: Machine, floats: list[Choice]) -> list[Choice]:
    """Winograd with bf16 dot products, if `floats` has Winograd. Stems and tiles of 5 would double the error."""
    layer, shape = work.layer, work.layer.shape
    if not layer.rough_gradients or machine.isa.bf16_unit != "dot" or isinstance(work, Forward) or shape.filters % 2:
        return []
    if (
        shape.groups > 1
        or shape.is_volume
        or not any(choice.winograd and not (choice.stacked or choice.shared) for choice in floats)
    ):
        return []
    m = min(4, layer.winograd_sizes[0])
    if isinstance(work, WeightGradient):
        choices = weight_choices(shape, m, machine)
    else:
        choices = winograd_choices(Scheme(shape, m, backward=True), machine, whole=isinstance(work, BothGradients))
    return [replace(choice, paired=True) for choice in dict.fromkeys(choices)]


def _runs_depthwise(layer: ConvProblem) -> bool:
    return layer.shape.is_depthwise and can_unroll(layer.shape) and layer.algorithm != "winograd"


def _unit_choices(work: Pass, machine: Machine, depth: int) -> list[Choice]:
    if work.layer.shape.groups == 1:
        return unit_choices(work, machine)
    return [
        replace(choice, bundle=groups)
        for groups in bundle_sizes(work.layer.shape, max(depth, GROUP))
        for choice in unit_choices(_one_bundle(work, groups, Buffer(0), Buffer(0)), machine)[:1]
    ]


def _float_choices(work: Pass, machine: Machine) -> list[Choice]:
    layer, shape = work.layer, work.layer.shape
    if is_stem(shape) and layer.algorithm == "auto" and isinstance(work, Forward | WeightGradient):
        if isinstance(work, Forward):
            ways = winograd_choices(Scheme(stacked(shape), 4), machine)
        else:
            ways = weight_choices(stacked(shape), 4, machine)
        return [*(replace(choice, stacked=True) for choice in ways), _dense_choices(work, machine)[0]]
    if shape.groups == 1:
        return _with_shared(work, machine, _dense_choices(work, machine))
    if _runs_depthwise(layer):
        backward = not isinstance(work, Forward)
        return depthwise_choices(Gather.of(shape, backward), machine, _effort(work), backward)
    return [
        replace(choice, bundle=groups)
        for groups in bundle_sizes(shape, machine.isa.lanes)
        for choice in _dense_choices(_one_bundle(work, groups, Buffer(0), Buffer(0)), machine)[:1]
    ]


def _with_shared(work: Pass, machine: Machine, choices: list[Choice]) -> list[Choice]:
    """Adds the `shared` choice if a thread's part of the planes is small next to the weights that it would read."""
    shape, sizes = work.layer.shape, work.layer.winograd_sizes
    if machine.threads < _MANY_THREADS or not sizes or shape.is_volume:
        return choices
    if isinstance(work, BothGradients) and shape.stride != (1, 1):
        return choices
    scheme = Scheme(shape, sizes[0], isinstance(work, InputGradient | BothGradients))
    planes = machine.batch * scheme.tiles / machine.threads * (shape.channels + shape.filters)
    # A thread's own sums of the weight gradient cost far more than reading the weights.
    gain = shape.channels * shape.filters / planes / (8 if isinstance(work, Forward | InputGradient) else 0.6)
    shared = shared_choice(scheme, machine, isinstance(work, WeightGradient))
    return [shared, *choices] if gain > 1 else [*choices, shared] if gain > 1 / 4 else choices


def kernels_for(work: Pass, choice: Choice, machine: Machine) -> list[Kernel]:
    if not (choice.depthwise or choice.bundle or choice.stacked):
        return _dense(work, choice, machine)  # its packing applies the update
    kernels = (_depthwise if choice.depthwise else _bundled if choice.bundle else _stacked)(work, choice, machine)
    return [work.update, *kernels] if isinstance(work, Forward) and work.update else kernels


def _effort(work: Pass) -> int:
    """The extra cycles to stage a vector. Only `x` can be costly: the input gradient stages `dy`, which is cheap."""
    return work.layer.effort if isinstance(work, Forward) else 0


def _dense_choices(work: Pass, machine: Machine) -> list[Choice]:
    layer, shape, backward = work.layer, work.layer.shape, not isinstance(work, Forward)
    schemes = layer.schemes(isinstance(work, InputGradient | BothGradients), machine.batch)
    if isinstance(work, WeightGradient):
        return layer.shortlist([weight_choices(shape, one.m, machine, layer.effort, one.depth_m) for one in schemes])
    if isinstance(work, BothGradients):
        if shape.is_pointwise and not (layer.bf16 and machine.isa.bf16_unit):
            return pointwise_choices(Gather.backward(shape), machine, layer.effort)
        if not layer.winograd_sizes or shape.stride != (1, 1) or shape.depth.stride > 1:
            return []
        # Each thread has sums of its own for all the weights, so they must stay within reach of the caches.
        most = max(4 * machine.l2_bytes, _ALL_SUMS // machine.threads) // (4 * shape.channels * shape.filters)
        schemes = [one for one in (schemes if shape.is_volume else schemes[:1]) if one.m]
        return layer.shortlist(
            [winograd_choices(one, machine, True) for one in schemes if one.points * one.terms <= most]
        )
    direct = direct_choices(Gather.of(shape, backward), machine, _effort(work))
    return layer.shortlist([winograd_choices(one, machine) if one.m else direct for one in schemes])


def _dense(work: Pass, choice: Choice, machine: Machine, correlation: Correlation | None = None) -> list[Kernel]:
    if choice.unit:
        return unit_kernels(work, choice, machine)
    if choice.shared:
        return _shared(work, choice, machine)
    shape, lanes = work.layer.shape, machine.isa.lanes
    if isinstance(work, BothGradients):
        layout = Accumulators(shape, replace(within(shape, choice, machine), splits=machine.threads), lanes, True)
        both = Correlation(layout, work.of_weights.x, layout.buffer())
        return [*_dense(work.of_inputs, choice, machine, both), Collect(layout, both.sums, work.gradient)]
    if isinstance(work, WeightGradient):
        layout = Accumulators(shape, choice, lanes)
        collect = Collect(layout, sums := layout.buffer(), work.gradient)
        if choice.winograd:
            return [WinogradWeights(work.dy, Correlation(layout, work.x, sums)), collect]
        return [DirectWeights(layout, work.x, work.dy, sums), collect]
    pack, source = _packing(work, choice, lanes)
    backward, packed = pack.backward, pack.packed
    if choice.winograd:
        return [
            pack,
            Winograd(Scheme.of(shape, choice, backward), choice, source, packed, work.sink, correlation),
        ]
    return [pack, Direct(Gather.of(shape, backward), choice, source, packed, work.sink, correlation)]


def _packing(work: Forward | InputGradient, choice: Choice, lanes: int) -> tuple[Pack, Source]:
    """The kernel that packs the weights, and the source that the packed weights multiply."""
    backward, source, update = (False, work.x, work.update) if isinstance(work, Forward) else (True, work.dy, None)
    # Keep only the fields that the layout depends on, so that different choices share the packing code.
    layout = Choice(
        choice.winograd, 1, choice.vectors, choice.chunk, 1, paired=choice.paired, winograd_depth=choice.winograd_depth
    )
    packed = packed_buffer(work.layer.shape, backward, layout, lanes)
    return Pack(work.layer.shape, backward, layout, work.weights, packed, work.layer.bf16, update), source


def _shared(work: Pass, choice: Choice, machine: Machine) -> list[Kernel]:
    scheme = Scheme(work.layer.shape, choice.winograd, isinstance(work, InputGradient | BothGradients))
    sizes = machine.batch, machine.isa.lanes
    if isinstance(work, Forward | InputGradient):
        pack, source = _packing(work, choice, sizes[1])
        return [pack, *convolution(scheme, choice, source, pack.packed, work.sink, *sizes)]
    layout = Accumulators(scheme.shape, shared_choice(scheme, machine, of_weights=True), sizes[1], scheme.backward)
    x, sums, width = Map.new(scheme, True, *sizes), layout.buffer(), layout.panels * layout.width
    collect = Collect(layout, sums, work.gradient)
    if isinstance(work, WeightGradient):
        dy = ToPlanes(work.dy, "outputs", Map.new(scheme, False, *sizes, width))
        return [dy, ToPlanes(work.x, "inputs", x), WeightProducts(layout, x, dy.target, sums), collect]
    pack, source = _packing(work.of_inputs, choice, sizes[1])
    dy, products, dx = convolution(scheme, choice, source, pack.packed, work.sink, *sizes, width)
    both = WeightProducts(layout, x, dy.target, sums)
    return [pack, dy, ToPlanes(work.of_weights.x, "outputs", x), products, dx, both, collect]


def _depthwise(work: Pass, choice: Choice, machine: Machine) -> list[Kernel]:
    shape = work.layer.shape
    filtering = None if isinstance(work, WeightGradient) else Filtering(work.weights, work.layer.bf16, work.sink)
    if isinstance(work, Forward):
        return [Depthwise(shape, False, choice, work.x, filtering)]
    if isinstance(work, InputGradient):
        return [Depthwise(shape, True, choice, work.dy, filtering)]
    weights = work.of_weights if isinstance(work, BothGradients) else work
    sums = Buffer(machine.threads * shape.taps * padded(shape.channels), "f64")
    kernel = Depthwise(shape, True, choice, weights.dy, filtering, Correlating(weights.x, sums))
    return [kernel, CollectDepthwise(shape, sums, work.gradient)]


def _stacked(work: Pass, choice: Choice, machine: Machine) -> list[Kernel]:
    assert isinstance(work, Forward | WeightGradient)
    shape, layer = work.layer.shape, replace(work.layer, shape=stacked(work.layer.shape))
    x, weights = Tensor.new(machine.batch, *layer.shape.size, layer.shape.channels), Buffer(layer.shape.weights)
    pixels = StackPixels(shape, work.x, x)
    if isinstance(work, Forward):
        dense = _dense(Forward(layer, x, weights, work.sink), choice, machine)
        return [StackWeights(shape, work.weights, weights, to_stacked=True), pixels, *dense]
    dense = _dense(WeightGradient(layer, x, work.dy, weights), choice, machine)
    return [pixels, *dense, StackWeights(shape, work.gradient, weights, to_stacked=False)]


def _bundled(work: Pass, choice: Choice, machine: Machine) -> list[Kernel]:
    shape = work.layer.shape
    count, size = shape.groups // choice.bundle, one_bundle(shape, choice.bundle).weights
    weights, gradient = Buffer(size), Buffer(size)
    wider = {weights: Buffer(count * size), gradient: Buffer(count * size)}
    one = _dense(_one_bundle(work, choice.bundle, weights, gradient), choice, machine)
    kernels = for_each_bundle(one, count, describe(work)[1], wider)
    if not isinstance(work, WeightGradient):
        kernels.insert(0, Regroup(shape, choice.bundle, work.weights, wider[weights], to_dense=True))
    if isinstance(work, WeightGradient | BothGradients):
        kernels.append(Regroup(shape, choice.bundle, work.gradient, wider[gradient], to_dense=False))
    return kernels


def _one_bundle(work: Pass, groups: int, weights: Buffer, gradient: Buffer) -> Pass:
    """The dense pass of one bundle, on these dense weights or into this dense gradient."""
    layer = replace(work.layer, shape=one_bundle(work.layer.shape, groups))
    channels, filters = layer.shape.channels, layer.shape.filters

    def of_inputs(work: InputGradient) -> InputGradient:
        return InputGradient(layer, Bundled(work.dy, filters), weights, replace(work.sink, bundle=channels))

    def of_weights(work: WeightGradient) -> WeightGradient:
        return WeightGradient(layer, Bundled(work.x, channels), Bundled(work.dy, filters), gradient)

    match work:
        case Forward():
            return Forward(layer, Bundled(work.x, channels), weights, replace(work.sink, bundle=filters))
        case InputGradient():
            return of_inputs(work)
        case WeightGradient():
            return of_weights(work)
        case BothGradients():
            return BothGradients(of_inputs(work.of_inputs), of_weights(work.of_weights))
