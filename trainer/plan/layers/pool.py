from fusefleet.configs.graph import Pool
from fusefleet.kernels.pooling import PoolBackward, PoolForward, Window
from fusefleet.trainer.plan.builder import Builder, Task


def forward(b: Builder, node: Pool) -> None:
    window, sink = Window(node.kernel, node.stride, node.padding), b.output(node.name)
    if node.kind == "max":
        b.saved[node.name] = b.tensor(node.name, window.winner_dtype)
    kernel = PoolForward(window, b.values[node.inputs[0]], sink, b.saved.get(node.name))
    b.tasks.append(Task(kernel, node.name, "forward", sink.target))


def backward(b: Builder, node: Pool) -> None:
    dy = b.gradient(node)
    sink = b.contribution(node.inputs[0], dy)
    kernel = PoolBackward(Window(node.kernel, node.stride, node.padding), dy, sink, b.saved.get(node.name))
    b.tasks.append(Task(kernel, node.name, "backward", sink.target))
