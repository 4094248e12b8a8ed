"""What bf16 would gain on a CPU, from the arithmetic and the traffic of both plans. Nothing is compiled or run."""

from fusefleet.configs.graph import Graph
from fusefleet.kernels.codegen.kernel import describe
from fusefleet.kernels.codegen.target import Target
from fusefleet.kernels.convolution.passes import BothGradients, Forward, Pass
from fusefleet.trainer.plan.footprint import bare_plan

# What one core does in a cycle, averaged over whole training steps.
_BYTES = 4.5
_FLOPS_A_LANE = 3
_WINOGRAD = 2.5  # times the direct algorithm's speed
_ALONG_DEPTH = 1.8  # times that, in a volume
_PAIRED = 1.5  # times that, with its products on the dot product
_UNITS = {"amx": 3.8, "dot": 1.8, "mmla": 3}  # times float32's; the last is a projection, with no steps measured


def bf16_gain(graph: Graph, capacity: int, target: Target) -> float:
    """A step's time in float32 over its time in bf16."""
    unit = _UNITS.get(target.isa.bf16_unit, 1)
    if target.isa.bf16_unit == "dot" and not target.cpu.startswith("znver"):
        unit = 1  # Intel's dot product is no faster than its float32
    paired = _PAIRED if target.isa.bf16_unit == "dot" and unit > 1 else 1

    def cycles(bf16: bool) -> float:
        total = 0.0
        for task in bare_plan(graph, capacity, bf16).tasks:
            traffic = sum(buffer.nbytes for buffer in describe(task.work)[1]) / _BYTES
            # Without a unit, converting by integer instructions takes about as long as the bytes that are saved.
            total += traffic * (2 if bf16 and not target.isa.bf16_unit else 1)
            if isinstance(work := task.work, Pass):
                shape, is_winograd = work.layer.shape, bool(work.layer.winograd_sizes)
                floats = _WINOGRAD * (_ALONG_DEPTH if shape.depth.kernel == 3 else 1) if is_winograd else 1
                speed = max(floats, unit if bf16 else 1)
                if work.layer.rough_gradients and is_winograd and not (shape.is_volume or isinstance(work, Forward)):
                    speed *= paired
                flops = shape.flops * capacity * (2 if isinstance(work, BothGradients) else 1)
                total += flops / (target.isa.lanes * _FLOPS_A_LANE * (1 / 8 if shape.is_depthwise else speed))
        return total

    return cycles(bf16=False) / cycles(bf16=True)
