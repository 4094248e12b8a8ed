"""The bf16 units. Where this CPU lacks one, its plain lowering runs in the same loop nests."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.codegen.target import ISAS, Target, host
from fusefleet.kernels.convolution.choices import Machine
from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.convolution.lowering import choices_for, kernels_for
from fusefleet.kernels.convolution.passes import BothGradients, Forward, InputGradient, WeightGradient
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.microkernels import UNITS, trial
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Tensor
from tests.kernels.harness import BF16, rig
from tests.kernels.test_conv import check, square

UNIT_ISAS = ["amx", "avx512-bf16", "neon-bf16"]
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def on_unit(choices):
    found = [choice for choice in choices if choice.unit]
    return found[:1]


EDGES = [
    ("amx", square(7, 17, 65, 3, padding=1)),
    ("amx", square((13, 5), 65, 3, 3, stride=2, padding=1)),
    ("amx", square(21, 3, 64, 7, stride=2, padding=3)),
    ("amx", square(12, 16, 16, 3, padding=1)),
    ("amx", square(7, 272, 144, 1)),
    ("amx", square(7, 128, 128, 3, padding=1, groups=32)),
    ("avx512-bf16", square(4, 200, 40, 3, padding=1)),
    ("avx512-bf16", square(9, 4, 8, 1, stride=2)),
    ("neon-bf16", square((6, 9), 17, 33, 3, stride=2, padding=1)),
]


@pytest.mark.parametrize(("isa", "shape"), EDGES, ids=str)
def test_products_are_exact(isa, shape):
    with rig(isa, threads=2, l2_bytes=1 << 19) as r:
        assert on_unit(choices_for(passes(shape)[0], r.machine(4)))
        for batch in (3, 1, 0):
            check(r, shape, batch, "direct", capacity=4, bf16=True, pick=on_unit)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 90))])
def test_random_shapes_stay_in_bounds(seed):
    rng = np.random.default_rng(seed)

    def pair(low, high):
        return tuple(int(n) for n in rng.integers(low, high + 1, 2))

    while True:
        groups = int(rng.choice([1, 1, 1, 3]))
        channels, filters = (groups * int(rng.integers(2, rng.choice([10, 20, 70, 200]))) for _ in range(2))
        shape = ConvShape(
            pair(1, 14), channels, filters, pair(1, 4), pair(1, 3), (pair(0, 3), pair(0, 3)), pair(1, 2), groups
        )
        if min(shape.output) > 0:
            break

    def any_on_unit(choices):
        found = [choice for choice in choices if choice.unit]
        return found and [found[rng.integers(len(found))]]

    capacity, threads, l2_bytes = int(rng.integers(1, 7)), int(rng.choice([1, 2, 3, 7])), 1 << int(rng.integers(15, 22))
    with rig(UNIT_ISAS[seed % 3], threads, l2_bytes, bounds=True) as r:
        check(r, shape, int(rng.integers(1, capacity + 1)), "direct", capacity, True, any_on_unit)


def in_pairs(choices):
    return [choice for choice in choices if choice.paired]


@pytest.mark.parametrize(
    "shape",
    [
        square((14, 13), 33, 42, 3, padding=1),
        square((16, 15), 17, 34, 3, stride=2, padding=1),
        pytest.param(square(2, 9, 8, 3, padding=1), marks=pytest.mark.long),
        pytest.param(square((9, 5), 16, 130, 3), marks=pytest.mark.long),
        pytest.param(square(7, 272, 144, 3, padding=1), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_winograd_with_bf16_products(shape):
    with rig("avx512-bf16", threads=3, l2_bytes=1 << 19, bounds=True) as r:
        if r.target.isa.bf16_unit != "dot":
            pytest.skip("the emulator has Arm's unit in place of the dot product")
        assert choices_for(passes(shape, "auto", rough=True)[1], r.machine(4))[0].paired
        for batch in (3, 1, 0):
            check(r, shape, batch, "auto", 4, bf16=True, pick=lambda choices: in_pairs(choices)[:2], rough=True)


def test_only_gradients_that_may_be_rough_are():
    shape, machine = square(28, 64, 64, 3, padding=1), Machine(ISAS["avx512-bf16"], 1 << 20, 2, 8)

    def rough_ones(*layer):
        return [job.name for job in passes(shape, *layer) if in_pairs(choices_for(job, machine))]

    assert rough_ones("auto", True) == ["input_gradient", "weight_gradient", "both_gradients"]
    assert rough_ones("auto", False) == rough_ones("direct", True) == []


@pytest.mark.parametrize("isa", [*UNIT_ISAS, "avx2"])
def test_rounding_is_to_nearest_with_ties_to_even(isa):
    special = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 1 + 2**-8 + 2**-20, 3.4e38, np.inf, -np.inf, np.nan, 0]
    for channels in (64, 47):
        values = np.random.default_rng(0).standard_normal((1, 1, 3, channels)).astype(np.float32)
        values[..., 5::5][..., : len(special)] = special
        with rig(isa) as r:
            narrow, wide = r.empty(*values.shape, dtype=BF16), r.empty(*values.shape)
            r.run([Copy(r.tensor(values), Sink(narrow, others=((wide, narrow),)))], 1)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(wide.buffer.array, values.astype(BF16).astype(np.float32))
        np.testing.assert_array_equal(narrow.buffer.array.astype(np.float32), wide.buffer.array)


def passes(shape, algorithm="direct", rough=False):
    layer, weights = ConvProblem(shape, algorithm, bf16=True, rough_gradients=rough), Buffer(shape.weights)
    x, y = Tensor.new(8, *shape.size, shape.channels, "bf16"), Tensor.new(8, *shape.output, shape.filters, "bf16")
    halves = InputGradient(layer, y, weights, Sink(x)), WeightGradient(layer, x, y, weights)
    return [Forward(layer, x, weights, Sink(y)), *halves, BothGradients(*halves)]


@pytest.mark.parametrize(
    ("isa", "triple", "cpu", "instruction", "count", "rounding"),
    [
        ("amx", X86, "sapphirerapids", r"tdpbf16ps\s", 4, "vcvtne2ps2bf16"),
        ("avx512-bf16", X86, "znver4", r"vdpbf16ps\s.*zmm", 64, "vcvtne2ps2bf16"),
        ("neon-bf16", ARM, "neoverse-v1", r"bfmmla\s", 32, "bfcvtn"),
    ],
)
def test_each_unit_gets_its_own_instructions(isa, triple, cpu, instruction, count, rounding):
    row = ISAS[isa]
    compiler = Compiler(Target(row, 1 << 20, triple, cpu, ",".join(f"+{name}" for name in row.needs)))
    machine = Machine(row, 1 << 20, 1, 8)
    for job in passes(square(24, 64, 64, 3, stride=2, padding=1)):
        text = "".join(map(compiler.assembly, kernels_for(job, on_unit(choices_for(job, machine))[0], machine)))
        loop = max(re.split(r"\n\.LBB", text), key=lambda block: len(re.findall(instruction, block)))
        assert len(re.findall(instruction, loop)) >= count
        assert not re.search(r"mov[au]ps\s+%[yz]mm\d+, .*%r[sb]p\)|st[rp]\s+q.*\[sp", loop), "the tile spills"
        assert rounding in text or isinstance(job, WeightGradient)
        assert isa != "amx" or ("ldtilecfg" in text and "tilerelease" in text)


def test_a_unit_that_is_wrong_is_not_used(monkeypatch, tmp_path):
    claimed = replace(host(), isa=ISAS["neon-bf16"])
    monkeypatch.setattr(trial, "host", lambda: claimed)
    assert trial.proven_host.__wrapped__() == (claimed, ())
    monkeypatch.setenv("FUSEFLEET_CACHE", str(tmp_path))
    monkeypatch.setattr(UNITS["mmla"], "rearranged", lambda tile: tile)
    target, notes = trial.proven_host.__wrapped__()
    assert target.isa.name == "neon"
    assert notes == ("neon-bf16 is not used, since it got a trial product wrong; the kernels are made for neon",)


# Linux denies AMX to a process whose signal stack could not hold its registers, and on any CPU that has none.
DENIED = """
import ctypes, dataclasses
from fusefleet.kernels.codegen.target import ISAS, host
from fusefleet.kernels.microkernels import trial
stack = ctypes.create_string_buffer(4096)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_long * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
trial.host = lambda: dataclasses.replace(host(), isa=ISAS["amx"])
target, notes = trial.proven_host()
print(target.isa.name, "+amx-tile" in target.features, *notes)
"""


@pytest.mark.skipif(not host().triple.startswith("x86"), reason="AMX is asked for by a system call of x86")
def test_a_host_that_denies_amx_gets_the_vector_path():
    said = subprocess.run([sys.executable, "-c", DENIED], capture_output=True, text=True, check=True).stdout
    assert said.startswith("avx512-bf16 False amx is not used, since the system denied it (")
