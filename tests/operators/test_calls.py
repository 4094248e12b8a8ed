"""What a caller may rely on beside the numbers: plans, ownership, threads and errors."""

import gc
import os
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fusefleet import kernels
from fusefleet.kernels.operators import runtime
from fusefleet.system.topology import read_topology
from tests.operators.reference import BF16, normal

NAMES = {
    "conv": ["x", "weight", "bias"],
    "conv_transpose": ["x", "weight", "bias"],
    "batch_norm": ["x", "gamma", "beta", "residual"],
    "conv_bn": ["x", "weight", "bias", "gamma", "beta", "residual"],
}


def inputs(name, seed=0):
    """All operators map 2×4×5×5 to the same here, so that they share kernels."""
    rng = np.random.default_rng(seed)
    shapes = {"x": (2, 4, 5, 5), "residual": (2, 4, 5, 5), "weight": (4, 4, 1, 1)}
    given = {key: normal(rng, *shapes.get(key, (4,))) for key in NAMES[name]}
    if "gamma" in given:
        given |= {"running_mean": np.zeros(4, np.float32), "running_var": np.ones(4, np.float32), "relu": True}
    return given


DY = inputs("conv", 9)["x"]


def outputs(result):
    gradients = vars(result.backward(DY))
    return {"y": result.y.copy()} | {name: value for name, value in gradients.items() if value is not None}


@pytest.fixture
def ran(monkeypatch):
    """The work that is run, in order."""
    works, run = [], runtime.Runtime.run
    monkeypatch.setattr(runtime.Runtime, "run", lambda rt, work, batch: (works.append(work), run(rt, work, batch)))
    return works


@pytest.mark.parametrize("name", NAMES)
def test_a_repeated_call_makes_no_plan(name, monkeypatch):
    outputs(getattr(kernels, name)(**inputs(name)))
    monkeypatch.setattr(runtime, "ReusableProgram", None)
    monkeypatch.setattr(runtime, "Tuner", None)
    assert outputs(getattr(kernels, name)(**inputs(name, 1))).keys() == {"y", *NAMES[name]}


@pytest.mark.parametrize(("limit", "value"), [("MAX_PLANS", 3), ("MAX_PLAN_BYTES", 0)])
def test_the_cache_of_plans_is_bounded(monkeypatch, limit, value):
    runtime._shared.close()
    monkeypatch.setattr(runtime, limit, value)
    given = inputs("batch_norm") | {"residual": None}
    kernels.conv(**inputs("conv"))
    for rows in range(2, 8):
        kernels.batch_norm(**given | {"x": np.ones((rows, 4), np.float32)})
    with runtime.shared_runtime() as rt:
        assert (len(rt.plans) if value else sum(plan.arena.size for plan in rt.plans.values())) == value


def test_plans_keep_no_array_alive(ran):
    runtime._shared.close()
    kernels.conv(**inputs("conv"))
    held = weakref.ref(ran.pop().x.buffer.array.base)
    gc.collect()
    assert held() is None


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in NAMES), ("conv_bn", {"training": False})])
def test_a_result_owns_its_arrays(name, options):
    operator, given = getattr(kernels, name), inputs(name)
    expected, result = outputs(operator(**inputs(name), **options)), operator(**given, **options)
    for array in (*given.values(), *vars(result).values()):
        if isinstance(array, np.ndarray) and array is not result.y:
            array[...] = np.nan
    outputs(operator(**inputs(name, 1), **options))
    np.testing.assert_equal(outputs(result), expected)
    result.y[...] = 0
    np.testing.assert_equal(outputs(result), expected | {"y": result.y})
    for array in (result.y, *outputs(result).values()):
        assert array.flags.owndata and array.flags.c_contiguous and array.flags.writeable
    np.testing.assert_equal(DY, inputs("conv", 9)["x"])


@pytest.mark.parametrize("name", NAMES)
def test_wrt_computes_only_what_it_names(name, ran):
    result = getattr(kernels, name)(**inputs(name))
    everything = outputs(result)
    for wanted in NAMES[name]:
        ran.clear()
        gradients = {key: value for key, value in vars(result.backward(DY, wrt=wanted)).items() if value is not None}
        assert gradients.keys() == {wanted}
        np.testing.assert_allclose(gradients[wanted], everything[wanted], rtol=1e-5, atol=1e-5)
        passes = {"x": "forward" if name == "conv_transpose" else "input_gradient", "weight": "weight_gradient"}
        expected = [passes[wanted]] if wanted in passes and name != "batch_norm" else []
        assert [work.name for work in ran if hasattr(work, "layer")] == expected


def test_conv_bn_is_fused(ran):
    kernels.conv_bn(**inputs("conv_bn"))
    assert [(type(work).__name__, bool(work.sink.sums)) for work in ran] == [("Forward", True), ("Copy", False)]
    ran.clear()
    kernels.conv_bn(**inputs("conv_bn") | {"residual": None, "relu": False}, training=False)
    assert [type(work).__name__ for work in ran] == ["Forward"]


def test_an_interrupted_call_changes_nothing_and_the_next_one_works(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    given, expected = inputs("conv_bn"), kernels.conv_bn(**inputs("conv_bn")).y
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runtime.ReusableProgram, "run", interrupt)
        kernels.conv_bn(**given)
    assert not given["running_mean"].any()
    assert np.array_equal(kernels.conv_bn(**given).y, expected)


def test_threads_may_call_at_once():
    def work(seed):
        return outputs(kernels.conv_bn(**inputs("conv_bn", seed)))

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(work, range(40))), [work(seed) for seed in range(40)])


def test_a_process_imports_little_forks_and_exits():
    code = """
import os, signal, sys, threading
import fusefleet.kernels.sinks
assert "fusefleet.kernels.operators" not in sys.modules
import numpy as np
from fusefleet.kernels import conv
from fusefleet.kernels.microkernels.trial import proven_host
from fusefleet.kernels.operators.runtime import running_on

def check():
    assert (conv(np.ones((2, 4, 5, 5), "f4"), np.ones((4, 4, 1, 1), "f4")).y == 4).all()

def keep_busy():
    while True:
        check()

with running_on(proven_host()[0], 2):
    check()
    threading.Thread(target=keep_busy, daemon=True).start()
    for _ in range(3):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


def test_threads_follow_the_affinity_mask_and_leave_it_alone():
    mask = os.sched_getaffinity(0)
    try:
        for allowed in ({min(mask)}, mask):
            os.sched_setaffinity(0, allowed)
            kernels.conv(**inputs("conv"))
            assert os.sched_getaffinity(0) == allowed
            with runtime.shared_runtime() as rt:
                assert rt.threads == read_topology(allowed).usable_cores <= len(allowed)
    finally:
        os.sched_setaffinity(0, mask)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/cpu.max": "max 100",
                "sys/fs/cgroup/a/cpu.max": "350 100",
            },
            3,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50 100"}, 1),
        (
            {
                "proc/self/cgroup": "2:cpu:/job",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100",
            },
            2,
        ),
    ],
)
def test_threads_follow_cores_and_quotas(tmp_path, files, threads):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_topology(range(8), tmp_path).usable_cores == threads


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("name", "changes", "kind", "message"),
    [
        ("conv", {"x": zeros(2, 4, 5, 5, dtype=float)}, TypeError, "x: .*float32 or ml_dtypes.bfloat16, got float64"),
        ("conv", {"x": [[[1.0]]]}, TypeError, "x: .*got a list"),
        ("conv", {"x": zeros(2, 4)}, ValueError, r"1, 2 or 3 spatial axes.*got shape \(2, 4\)"),
        ("conv", {"x": zeros(2, 4, 0, 5)}, ValueError, r"with pixels, got shape \(2, 4, 0, 5\)"),
        ("conv", {"weight": zeros(4, 4, 1, 1, dtype=BF16)}, TypeError, "weight: .*float32, got bfloat16"),
        ("conv", {"weight": zeros(4, 4, 1)}, ValueError, r"weight: expected 4 axes.*got \(4, 4, 1\)"),
        ("conv", {"weight": zeros(4, 3, 1, 1)}, ValueError, r"expected shape \(4, 4, 1, 1\).*got \(4, 3, 1, 1\)"),
        ("conv", {"weight": zeros(4, 4, 7, 1)}, ValueError, r"kernel's \(7, 1\), got \(5, 5\)"),
        ("conv", {"bias": zeros(1)}, ValueError, r"bias: expected shape \(4,\).*got \(1,\)"),
        ("conv", {"groups": 3}, ValueError, "groups: expected a divisor of 4 channels and 4 filters, got 3"),
        ("conv", {"stride": 0}, ValueError, "stride: expected a number from 1.*got 0"),
        ("conv", {"stride": 1.5}, TypeError, "stride: expected a whole number, got 1.5"),
        ("conv", {"dilation": (1, 1, 1)}, ValueError, r"each of 2 spatial axes, got \(1, 1, 1\)"),
        ("conv", {"padding": (1, (0, -1))}, ValueError, "padding: .*got -1"),
        ("conv", {"padding": (1, (0, 1, 2))}, ValueError, r"padding: .*\(low, high\) pair"),
        ("conv", {"padding": "full"}, ValueError, "\"same\", got 'full'"),
        ("conv", {"algorithm": "fft"}, ValueError, "algorithm: .*got 'fft'"),
        ("conv", {"algorithm": "winograd"}, ValueError, r"expected a 3×3 kernel.*got kernel \(1, 1\)"),
        ("conv_transpose", {"weight": zeros(3, 4, 1, 1)}, ValueError, r"shape \(4, 4, 1, 1\).*got \(3, 4, 1, 1\)"),
        ("conv_transpose", {"output_padding": 1}, ValueError, r"less than the stride.*got \(1, 1\)"),
        ("conv_transpose", {"padding": 3}, ValueError, "padding: expected one that leaves some of y, got 3"),
        ("batch_norm", {"axis": 4}, ValueError, "axis: expected a number from -4 to 3, got 4"),
        ("batch_norm", {"axis": -1}, ValueError, r"gamma: expected shape \(5,\).*got \(4,\)"),
        ("batch_norm", {"stride": 2}, ValueError, r"residual: expected shape \(2, 4, 2, 2\).*got \(2, 4, 5, 5\)"),
        ("batch_norm", {"stride": 6}, ValueError, r"at most the map's size, \(5, 5\), got 6"),
        ("batch_norm", {"x": zeros(2, 4), "stride": 2}, ValueError, "no spatial axis, got 2"),
        ("batch_norm", {"residual": zeros(2, 4, 5, 5, dtype=BF16)}, TypeError, "residual: .*float32.*got bfloat16"),
        ("batch_norm", {"running_var": np.broadcast_to(np.float32(1), 4)}, ValueError, "running_var: .*read-only"),
        ("batch_norm", {"momentum": None, "count": None}, ValueError, "count: with momentum=None"),
        ("batch_norm", {"debias": True, "count": None}, ValueError, "count: with debias=True"),
        ("batch_norm", {"count": 3}, TypeError, "count: expected a numpy array of int64"),
        ("batch_norm", {"momentum": 1.5}, ValueError, "momentum: expected a number from 0 to 1, got 1.5"),
        ("batch_norm", {"eps": float("nan")}, ValueError, "eps: .*got nan"),
        ("batch_norm", {"training": "no"}, TypeError, "training: expected True or False, got 'no'"),
        ("conv_bn", {"axis": -1}, ValueError, "axis: expected 1"),
        ("conv_bn", {"bn_stride": 0}, ValueError, "bn_stride: .*got 0"),
        ("conv_bn", {"beta": zeros(4, 1)}, ValueError, r"beta: expected shape \(4,\).*got \(4, 1\)"),
    ],
)
def test_a_mistake_says_what_was_expected_and_changes_nothing(name, changes, kind, message):
    given = inputs(name) | ({"count": np.array(0)} if "gamma" in NAMES[name] else {})
    with pytest.raises(kind, match=message):
        getattr(kernels, name)(**given | changes)
    assert not np.any(given.get("running_mean")) and not given.get("count")


@pytest.mark.parametrize("name", NAMES)
def test_backward_checks_its_arguments(name):
    given = inputs(name)
    calls = [getattr(kernels, name)(**given).backward]
    if name != "conv_bn":
        rest = [given["weight"]] if "weight" in given else [given["gamma"], zeros(4), zeros(4)]
        calls.append(lambda dy, wrt=None: getattr(kernels, f"{name}_backward")(dy, given["x"], *rest, wrt=wrt))
    for backward in calls:
        with pytest.raises(ValueError, match=r"dy: expected shape \(2, 4, 5, 5\), as y has, got \(1, 4, 5, 5\)"):
            backward(DY[:1])
        with pytest.raises(TypeError, match=r"dy: .*float32, as y has, got bfloat16"):
            backward(DY.astype(BF16))
        with pytest.raises(ValueError, match=r"wrt: expected names among x, .*got 'weights'"):
            backward(DY, wrt=["x", "weights"])


def test_the_manuals_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/operators.md").read_text(), re.S)
    assert len(examples) >= 3
    exec("\n".join(examples), {})
