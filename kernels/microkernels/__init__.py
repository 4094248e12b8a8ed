"""The bf16 microkernels, one for each kind of unit. A row of `ISAS` names the one that its CPUs have."""

from fusefleet.kernels.microkernels.amx import Amx
from fusefleet.kernels.microkernels.base import Microkernel
from fusefleet.kernels.microkernels.vector import Dot, Mmla

UNITS: dict[str, Microkernel] = {"amx": Amx(), "dot": Dot(), "mmla": Mmla()}
