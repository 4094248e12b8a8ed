import zlib

from fusefleet.configs.graph import Dropout
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.sources import Dropped, Source
from fusefleet.trainer.plan.builder import Builder


def forward(b: Builder, node: Dropout) -> None:
    b.values[node.name] = b.values[node.inputs[0]]
    if b.setup.training:
        b.values[node.name] = _dropped(b, node, b.values[node.name])
        b.stored(node.name)  # a conv would draw each value's fate several times


def backward(b: Builder, node: Dropout) -> None:
    b.contribute(node.inputs[0], _dropped(b, node, b.gradient(node)))


def _dropped(b: Builder, node: Dropout, source: Source) -> Dropped:
    return Dropped(source, Buffer.over(b.setup.batch.keys), zlib.crc32(node.name.encode()), node.rate)
