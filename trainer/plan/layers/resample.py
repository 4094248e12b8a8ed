from fusefleet.configs.graph import Frame, Pool, Resize
from fusefleet.kernels.resampling import Resample, Taps
from fusefleet.kernels.sinks import Sink
from fusefleet.trainer.plan.builder import Builder
from fusefleet.trainer.plan.layers.axes import entries


def forward(b: Builder, node: Frame | Pool | Resize) -> None:
    x, sink = b.values[node.inputs[0]], b.output(node.name)
    down, across = (Taps.of(*entries(node, axis, x.shape[axis]), node.shape[1 + axis]) for axis in (0, 1))
    b.run(Resample(down, across, x, sink), node.name, sink.target)


def backward(b: Builder, node: Frame | Pool | Resize) -> None:
    dy, dx = b.gradient(node), b.tensor(node.inputs[0])

    def transposed(axis: int) -> Taps:
        outputs, inputs, weights = entries(node, axis, dx.shape[axis])
        return Taps.of(inputs, outputs, weights, dx.shape[axis])

    b.run(Resample(transposed(0), transposed(1), dy, Sink(dx)), node.name, dx)
    b.contributed(node, node.inputs[0], dx)
