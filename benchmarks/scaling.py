"""A step on many hosts, from its layers' measured times and a latency-bandwidth model of the links."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusefleet.comms.link import Link
from fusefleet.comms.pipeline import WINDOW
from fusefleet.trainer.plan.buckets import sending_order


@dataclass(frozen=True)
class Layer:
    forward: float  # seconds
    backward: float
    size: int  # bytes of gradient


@dataclass(frozen=True)
class Network:
    latency: float  # of one message
    bandwidth: float  # bytes a second, each way
    cpu_per_byte: float  # seconds that the polling thread takes to send a byte, receive one and add it

    def allreduce(self, hosts: int) -> Link:
        """Reduce-scatter by halving, then allgather by doubling."""
        return Link(2 * math.log2(hosts) * self.latency, self.bandwidth / _traffic(hosts))


def _traffic(hosts: int) -> float:
    return 2 * (hosts - 1) / hosts


def scaled(layers: Sequence[Layer], step_seconds: float) -> list[Layer]:
    factor = step_seconds / sum(layer.forward + layer.backward for layer in layers)
    return [replace(layer, forward=layer.forward * factor, backward=layer.backward * factor) for layer in layers]


def step_seconds(layers: Sequence[Layer], network: Network, hosts: int) -> float:
    """From the start of one backward pass to the start of the next."""
    link, clock = network.allreduce(hosts), 0.0
    layers = scaled(
        layers, sum(x.forward + x.backward + x.size * _traffic(hosts) * network.cpu_per_byte for x in layers)
    )
    ready, chunks, seconds, owners = [], [], [], []
    for number, layer in enumerate(reversed(layers)):
        clock += layer.backward
        count = math.ceil(layer.size / link.chunk_bytes)
        ready.append(clock)
        chunks.append(range(len(seconds), len(seconds) + count))
        seconds += [layer.size / count / link.bandwidth + link.latency / WINDOW for _ in range(count)]
        owners += [number] * count
    free, arrived = 0.0, [0.0] * len(layers)
    for chunk in sending_order(chunks, ready, seconds):
        free = arrived[owners[chunk]] = max(free, ready[owners[chunk]]) + seconds[chunk]
    clock += link.latency + min(max(free - clock, 0), WINDOW * max(seconds))  # the verdict, behind what is in flight
    for layer, arrival in zip(layers, reversed(arrived), strict=True):
        clock = max(clock, arrival) + layer.forward
    return clock
