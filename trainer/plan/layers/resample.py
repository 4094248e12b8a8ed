from fusefleet.configs.graph import Frame, Pool, Resize
from fusefleet.kernels.resampling import Resample, Taps
from fusefleet.kernels.sinks import Sink
from fusefleet.trainer.plan.builder import PlanBuilder, depths
from fusefleet.trainer.plan.layers.axes import entries


def forward(b: PlanBuilder, node: Frame | Pool | Resize) -> None:
    x, shape, sink = b.values[node.inputs[0]], b.shape(node.inputs[0]), b.output(node.name)
    axes = tuple(Taps.of(*entries(node, axis, size), node.shape[1 + axis]) for axis, size in enumerate(shape[1:]))
    b.run(Resample(axes, x, sink, depths(shape, node.shape)), node.name, sink.target)


def backward(b: PlanBuilder, node: Frame | Pool | Resize) -> None:
    dy, shape, dx = b.gradient(node), b.shape(node.inputs[0]), b.tensor(node.inputs[0])

    def transposed(axis: int, size: int) -> Taps:
        outputs, inputs, weights = entries(node, axis, size)
        return Taps.of(inputs, outputs, weights, size)

    axes = tuple(transposed(axis, size) for axis, size in enumerate(shape[1:]))
    b.run(Resample(axes, dy, Sink(dx), depths(node.shape, shape)), node.name, dx)
    b.add_stored_gradient(node, node.inputs[0], dx)
