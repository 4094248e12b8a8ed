"""The arena, the pool, the cache, and the instructions that each CPU gets."""

import ctypes
import dataclasses
import itertools
import os
import re
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from fusefleet.kernels.codegen import cache, workers
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.codegen.kernel import describe
from fusefleet.kernels.codegen.target import ISAS, Target, host
from fusefleet.kernels.convolution.choices import Machine
from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.convolution.lowering import choices_for, kernels_for
from fusefleet.kernels.convolution.passes import Forward, InputGradient, WeightGradient
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.elementwise import Check, Copy
from fusefleet.kernels.normalisation import Normalise
from fusefleet.kernels.resampling import Permute
from fusefleet.kernels.runtime.memory import place
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.runtime.stages import stages
from fusefleet.kernels.runtime.walker import Walk
from fusefleet.kernels.sinks import RESULT, Partials, Sink, Total
from fusefleet.kernels.sources import Tensor
from fusefleet.kernels.totals import Merge
from tests.kernels.harness import rig


@pytest.mark.parametrize("seed", range(20))
def test_live_buffers_never_overlap(seed):
    rng = np.random.default_rng(seed)
    buffers = [Buffer(int(rng.choice([100, 5000, 70_000]))) for _ in range(30)]
    uses = [[buffers[min(29, call // 2 + step)] for step in rng.integers(0, 4, 3)] for call in range(60)]
    in_place = {new: old for old, new in itertools.pairwise(buffers)}
    offsets, size = place(uses, in_place)
    lives = {b: [i for i, used in enumerate(uses) if b in used] for b in offsets}
    for a, b in itertools.permutations(offsets, 2):
        if offsets[a] <= offsets[b] < offsets[a] + a.nbytes:
            handed_on = [(new, old) for new, old in ((a, b), (b, a)) if in_place.get(new) is old]
            apart = lives[a][-1] < lives[b][0] or lives[b][-1] < lives[a][0]
            assert apart or any(lives[new][0] == lives[old][-1] for new, old in handed_on)
    assert all(offset % 64 == 0 and offset + b.nbytes <= size for b, offset in offsets.items())
    assert size < sum(b.nbytes for b in offsets) / 2


def stages_of(kernels, in_place=None):
    return [list(stage) for stage in stages(kernels, [describe(one)[1] for one in kernels], in_place or {}, 2)]


def test_only_calls_that_share_no_memory_go_without_a_barrier():
    a, b, c, d, e = (Tensor.new(1, 2, 2, 16) for _ in range(5))
    assert stages_of([Copy(a, Sink(b)), Copy(c, Sink(d)), Copy(b, Sink(e))]) == [[0, 1], [2]]
    assert stages_of([Copy(a, Sink(b)), Copy(c, Sink(d))], {d.buffer: a.buffer}) == [[0], [1]]
    assert stages_of([Copy(a, Sink(b)), Check(Tensor.new(1, 256, 256, 16))]) == [[0], [1]]  # the arena would grow

    flat = np.zeros(128, np.float32)
    low, middle, high = (Tensor(Buffer.over(flat[first:][:64]), 2, 2, 16) for first in (0, 63, 64))
    assert stages_of([Copy(a, Sink(low)), Copy(b, Sink(high)), Copy(middle, Sink(c))]) == [[0, 1], [2]]
    flat.flags.writeable = False
    constant = Tensor(Buffer.over(flat[:64]), 2, 2, 16)
    assert stages_of([Copy(constant, Sink(a)), Copy(constant, Sink(b))]) == [[0, 1]]


def test_kernels_that_keep_to_the_same_channels_go_without_a_barrier():
    totals, gamma, beta, factors = (Buffer.over(np.zeros(192)) for _ in range(4))
    merge = Merge((Partials.new(2, 32, moments=True),), totals)
    assert stages_of([merge, Normalise(32, 1e-5, totals, gamma, beta, factors)]) == [[0, 1]]
    assert stages_of([merge, Normalise(16, 1e-5, totals, gamma, beta, factors)]) == [[0], [1]]


@pytest.mark.parametrize("threads", [2, 8, 9, 19])
def test_no_thread_passes_a_barrier_before_all_have_come(threads):
    """Each call reverses the rows, so a thread reads what others wrote."""
    values = np.arange(57 * 16, dtype=np.float32).reshape(1, 57, 1, 16)
    with rig(threads=threads) as r:
        a, b, rows = r.tensor(values), r.empty(*values.shape), r.buffer(values[0, ::-1], np.int32)
        r.run([Permute(rows, False, a, Sink(b, RESULT + 1)), Permute(rows, False, b, Sink(a, RESULT + 1))] * 50, 1)
    assert np.array_equal(a.buffer.array, values + 100)


def test_slices_that_start_at_other_channels_share_their_code():
    values = np.arange(2 * 3 * 4 * 21, dtype=np.float32).reshape(2, 3, 4, 21)
    with rig(bounds=True) as r:
        source, target, loaded = r.tensor(values), r.empty(*values.shape), len(r.pool.compiler._loaded)
        r.run([Copy(source.slice(first, 7), Sink(target.slice(14 - first, 7))) for first in (0, 7, 14)], 2)
        assert len(r.pool.compiler._loaded) == loaded + 1
    assert np.array_equal(target.buffer.array, np.concatenate(np.split(values, 3, 3)[::-1], 3))


@pytest.mark.parametrize("shape", [ConvShape((7, 7), 512, 512, (3, 3)), ConvShape((7, 7), 2048, 512, (1, 1))], ids=str)
def test_weight_gradient_scratch_is_not_threads_times_weights(shape):
    x, dy = Tensor.new(64, *shape.size, shape.channels), Tensor.new(64, *shape.output, shape.filters)
    job = WeightGradient(ConvProblem(shape), x, dy, Buffer(shape.taps * shape.channels * shape.filters))

    def largest(threads):
        machine = Machine(ISAS["avx512"], 1 << 20, threads, 64)
        return max(kernels_for(job, choice, machine)[-1].sums.nbytes for choice in choices_for(job, machine))

    assert largest(64) <= 4 * largest(1)


def test_denormals_are_flushed_and_the_caller_s_mode_is_kept():
    tiny = np.full((4, 1, 1, 16), 1e-39, np.float32)
    with rig(threads=2) as r:
        x, out = r.tensor(tiny), r.empty(*tiny.shape)
        r.run([Copy(x + x, Sink(out))], 4)
    assert not out.buffer.array.any()
    assert (tiny + tiny).all()


def test_threads_are_pinned_wake_from_sleep_and_let_go():
    before = os.sched_getaffinity(0)
    cpus = [min(before), max(before)]
    with rig() as r:
        pool = r.pool = ThreadPool(r.pool.compiler, 2, cpus)
        for value in (1, 2):
            x, out = r.tensor(np.full((2, 1, 1, 16), value)), r.empty(2, 1, 1, 16)
            r.run([Copy(x, Sink(out))], 2)
            assert (out.buffer.array == value).all()
            time.sleep(0.2)
        assert [os.sched_getaffinity(thread) for thread in (0, pool._helpers[0].native_id)] == [{c} for c in cpus]
        pool.close()
    assert os.sched_getaffinity(0) == before


@pytest.mark.parametrize("gap_s", [0, 3600])
def test_the_first_thread_polls_inside_a_kernel_when_it_is_due(gap_s):
    seen = []
    hook = ctypes.CFUNCTYPE(None)(lambda: seen.append(threading.get_ident()))
    with rig(threads=2) as r:
        x = r.tensor(np.ones((8, 16, 16, 16)))
        r.pool.poll_with(ctypes.cast(hook, ctypes.c_void_p).value, gap_s)
        r.run([Copy(x, Sink(x))], 8)
    assert (len(seen) > 1, set(seen)) == (gap_s == 0, {threading.get_ident()})


@pytest.mark.parametrize("threads", [2, 11])
def test_neighbours_take_the_work_of_a_thread_that_is_held_up(threads):
    values = np.arange(threads * 4 * 64 * 64 * 16, dtype=np.float32).reshape(-1, 64, 64, 16)
    with rig(threads=threads) as r:
        x, out, seen = r.tensor(values), r.empty(*values.shape), []

        def hold():
            """Until the last of the first thread's four images is there, which that thread cannot have made."""
            deadline = time.monotonic() + 20
            while not seen and np.isnan(out.buffer.array[3]).any() and time.monotonic() < deadline:
                time.sleep(0.01)
            seen.append(not np.isnan(out.buffer.array[3]).any())

        hook = ctypes.CFUNCTYPE(None)(hold)
        r.pool.poll_with(ctypes.cast(hook, ctypes.c_void_p).value)
        r.run([Copy(x, Sink(out)), *[Copy(out + 1, Sink(out))] * 20], len(values))
    assert all(seen)
    assert np.array_equal(out.buffer.array, values + 20)  # each piece ran once


def test_a_kernel_with_sums_for_each_thread_keeps_its_shares():
    x, partials = Tensor.new(1, 2, 2, 16), Partials.new(2, 16)
    kernels = [Copy(x, Sink(x)), Copy(x, Sink(x, sums=(Total(x, partials),))), Merge((partials,), Buffer(16))]
    assert [code.fixed_shares for code in Compiler(host()).load(kernels)] == [False, True, True]


def test_shares_that_are_timed_in_turn_do_the_whole_call():
    with rig(threads=5) as r:
        x, out = r.tensor(np.arange(7 * 4 * 4 * 16).reshape(7, 4, 4, 16)), r.empty(7, 4, 4, 16)
        seconds = Program(r.pool, [Copy(x, Sink(x)), Copy(x + x, Sink(out))]).shares(6, 1)
    assert (seconds.shape, seconds.min() >= 0) == ((5,), True)
    assert (out.buffer.array[:6] == 2 * x.buffer.array[:6]).all()
    assert np.isnan(out.buffer.array[6]).all()


def test_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_CACHE", str(tmp_path))
    store = cache.KernelCache(host())
    assert [store.get("a", lambda: b"first"), store.get("a", lambda: b"second")] == [b"first", b"first"]
    (store.folder / "a").write_bytes((store.folder / "a").read_bytes()[:-1] + b"!")
    assert store.get("a", lambda: b"third") == b"third"


def test_the_key_covers_the_cpu_the_library_and_the_generator(monkeypatch):
    folders = [cache.KernelCache(target).folder for target in (host(), dataclasses.replace(host(), cpu="other"))]
    monkeypatch.setattr(cache.llvmlite, "__version__", "0")
    folders.append(cache.KernelCache(host()).folder)
    monkeypatch.setattr(cache, "source_digest", lambda: "edited")
    folders.append(cache.KernelCache(host()).folder)
    assert len(set(folders)) == 4


def test_a_cache_that_cannot_be_written_still_compiles(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    monkeypatch.setenv("FUSEFLEET_CACHE", str(tmp_path / "file"))
    assert Compiler(host()).load([Walk()])[0].address


LOAD = """
from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.codegen.target import host
from fusefleet.kernels.elementwise import Check
from fusefleet.kernels.sources import Tensor
from fusefleet.kernels.totals import Merge

class Counting(Compiler):
    def _object(self, kernel):
        print(kernel.tensor.channels)
        return super()._object(kernel)

assert all(code.address for code in Counting(host()).load([Check(Tensor.new(1, 1, 1, c)) for c in range(1, 31)]))
"""


def test_processes_compile_each_kernel_once_among_them(tmp_path):
    env = os.environ | {"FUSEFLEET_CACHE": str(tmp_path)}
    ranks = [subprocess.Popen([sys.executable, "-c", LOAD], env=env, stdout=subprocess.PIPE) for _ in range(3)]
    compiled = [int(word) for rank in ranks for word in rank.communicate()[0].split()]
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert sorted(compiled) == list(range(1, 31))


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("isa", "triple", "cpu", "instruction"),
    [
        ("avx512", X86, "skylake-avx512", r"vfmadd\d+ps\s.*zmm"),
        ("avx2", X86, "haswell", r"vfmadd\d+ps\s.*ymm"),
        ("neon", ARM, "neoverse-n1", r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_cpu_gets_its_own_instructions(isa, triple, cpu, instruction):
    row = ISAS[isa]
    compiler = Compiler(Target(row, 1 << 20, triple, cpu, ",".join(f"+{name}" for name in row.needs)))
    layer = ConvProblem(ConvShape((24, 24), 64, 64, (3, 3), (2, 2), ((1, 1), (1, 1))), "direct")
    x, y, weights = Tensor.new(8, 24, 24, 64), Tensor.new(8, 12, 12, 64), Buffer(9 * 64 * 64)
    machine = Machine(row, 1 << 20, 1, 8)
    jobs = Forward(layer, x, weights, Sink(y)), InputGradient(layer, y, weights, Sink(x))
    for job in (*jobs, WeightGradient(layer, x, y, weights)):
        choice = choices_for(job, machine)[0]
        blocks = re.split(r"\n\.LBB", "".join(map(compiler.assembly, kernels_for(job, choice, machine))))
        loop = max(blocks, key=lambda block: len(re.findall(instruction, block)))
        assert len(re.findall(instruction, loop)) >= 4 * choice.rows * choice.vectors
        assert not re.search(r"mov[au]ps\s+%[yz]mm\d+, .*%r[sb]p\)|st[rp]\s+q.*\[sp", loop), "the tile spills"
    assert "sched_yield" in compiler.assembly(Walk())


def test_idle_cpus_compile_into_the_cache_and_leave_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_CACHE", str(tmp_path))
    compiler, before = Compiler(host()), psutil.Process().children()
    compiler.load([Walk()])
    kernels = [Check(Tensor(Buffer.over(np.zeros(c, np.float32)), 1, 1, c)) for c in range(1, 49)]
    with workers.compiling(host(), kernels, sorted(os.sched_getaffinity(0))):
        (worker,) = set(psutil.Process().children()) - set(before)
        while worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    assert psutil.Process().children() == before
    monkeypatch.setattr(Compiler, "_object", None)
    assert len({code.address for code in compiler.load(kernels)}) == 48
