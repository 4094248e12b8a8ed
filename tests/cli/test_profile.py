import json
from dataclasses import replace

import pytest

from fusefleet.configs.spec import validate_spec
from fusefleet.kernels.codegen.target import ISAS, host
from fusefleet.trainer.job import open_job
from fusefleet.trainer.plan.gain import bf16_gain

SPEC = """
model:
  layers:
    - {name: a, op: conv_bn, filters: 16, kernel: 3, padding: 1, relu: true}
    - {name: b, op: conv, filters: 16, kernel: 3, padding: 1, algorithm: winograd}
    - {name: pool, op: global_avg_pool}
    - {name: fc, op: linear, features: classes}
data: {builtin: synthetic, image_size: 8, samples: 40}
train: {batch_size: 8, reproducible: true}
fleet: {threads: 1}
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path / "spec.yaml"


def test_each_layer_and_pass_has_its_algorithm_time_and_shares(fusefleet, spec):
    result = json.loads(fusefleet("profile", spec, "--json").out)
    convs = [row for row in result["rows"] if row["arithmetic"]]
    assert [(row["layer"], row["pass"], row["algorithm"].split()[0]) for row in convs] == [
        ("a.conv", "forward", "direct"),
        ("b", "forward", "winograd4"),
        ("fc", "forward", "direct"),
        ("fc", "weight_gradient", "direct"),
        ("fc", "input_gradient", "direct"),
        ("b", "both_gradients", "winograd4"),
        ("a.conv", "weight_gradient", "direct"),
    ]
    # 8 images of 4 tiles, with 36 products for each channel and filter.
    assert convs[1]["arithmetic"] * convs[1]["seconds"] * result["peak"]["flops"] == pytest.approx(2 * 32 * 36 * 256)
    assert all(row["seconds"] > 0 and row["bandwidth"] > 0 for row in result["rows"])


def test_the_table_names_layers_and_peaks(fusefleet, spec):
    table = fusefleet("profile", spec, "--steps", 1).out
    assert "a.bn" in table
    assert "GFLOP/s" in table


def test_a_missing_spec_is_named(fusefleet):
    assert "absent.yaml" in fusefleet("profile", "absent.yaml", status=2).err


def test_check_and_profile_give_the_same_estimate_of_bf16(fusefleet, spec):
    said = [line for command in ("check", "profile") for line in fusefleet(command, spec).out.splitlines()]
    first, second = (line for line in said if line.startswith("Precision: on this CPU"))
    assert first == second


@pytest.mark.parametrize(
    ("isa", "cpu", "low", "high"),
    [
        ("amx", "sapphirerapids", 2.2, 3),
        ("avx512-bf16", "znver4", 1.3, 2),
        ("avx512-bf16", "cooperlake", 1, 1.15),
        ("avx2", "znver3", 0.9, 1.05),
    ],
)
def test_the_estimate_follows_the_unit(isa, cpu, low, high):
    job = open_job(
        validate_spec(
            {"model": {"arch": "resnet50"}, "data": {"builtin": "synthetic", "image_size": 224, "samples": 32}}
        )
    )
    assert low < bf16_gain(job.graph, 32, replace(host(), isa=ISAS[isa], cpu=cpu)) < high
