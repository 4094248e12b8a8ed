from fusefleet.configs.graph import Frame, Upsample
from fusefleet.kernels.resampling import Mode, Resample
from fusefleet.trainer.plan.builder import Builder, Task


def forward(b: Builder, node: Frame | Upsample) -> None:
    sink = b.output(node.name)
    b.tasks.append(Task(Resample(*_how(node), b.values[node.inputs[0]], sink), node.name, "forward", sink.target))


def backward(b: Builder, node: Frame | Upsample) -> None:
    dy = b.gradient(node)
    sink = b.contribution(node.inputs[0], dy)
    b.tasks.append(Task(Resample(*_how(node), dy, sink, backward=True), node.name, "backward", sink.target))


def _how(node: Frame | Upsample) -> tuple[Mode, tuple[int, int]]:
    return ("frame", node.stride) if isinstance(node, Frame) else (node.mode, node.scale)
