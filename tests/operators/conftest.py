from dataclasses import replace

import pytest

from fusefleet.kernels.codegen.target import ISAS
from fusefleet.kernels.microkernels.trial import proven_host
from fusefleet.kernels.operators.runtime import running_on


@pytest.fixture(params=["avx512", "avx2", "neon"])
def width(request):
    """Runs the operators at a vector width, with bounds checks on. Gives its number, as a seed."""
    number = request.param_index
    with running_on(replace(proven_host()[0], isa=ISAS[request.param], bounds=True), threads=1 + number):
        yield number
