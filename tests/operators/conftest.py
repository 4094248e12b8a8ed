from dataclasses import replace

import pytest

from fusefleet.kernels.codegen.target import ISAS, host
from fusefleet.kernels.operators.runtime import running_on


@pytest.fixture(params=[("avx512", 1), ("avx2", 3), ("neon", 2)], ids=lambda param: param[0])
def width(request):
    """Runs the operators at a vector width, with bounds checks on. Gives its number, as a seed."""
    isa, threads = request.param
    with running_on(replace(host(), isa=ISAS[isa], bounds=True), threads):
        yield ISAS[isa].lanes
