"""What only an Arm host does for itself. Only `make test-aarch64` collects these."""

import numpy as np

from tests.kernels.aarch64 import convolve


def test_a_neoverse_v1_is_found_to_have_bfmmla_and_passes_its_trial(emulator):
    assert (emulator.host.triple.split("-")[0], emulator.host.cpu) == ("aarch64", "neoverse-v1")
    assert (emulator.host.isa.name, emulator.host.is_native) == ("neon-bf16", True)


def test_an_operator_is_compiled_and_run_there(emulator):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((2, 5, 6, 7), np.float32), rng.standard_normal((9, 5, 3, 3), np.float32)
    assert np.allclose(emulator.call(convolve, x, weights), convolve(x, weights), atol=1e-4)
