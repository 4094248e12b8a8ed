"""How fast this machine trains, roughly, without timing anything."""

from fusefleet.kernels.codegen.target import host

_FLOPS_A_LANE = 8e9  # per vector lane, core and second on a typical server, counted as direct convs
_DEPTH_GAIN = 2  # what Winograd saves along the third axis


def flops_per_second(cores: int, *, of_volumes: bool = False) -> float:
    return _FLOPS_A_LANE * host().isa.lanes * cores * (_DEPTH_GAIN if of_volumes else 1)
