import json
import subprocess
import sys

import pytest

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


def profile(*arguments):
    command = [sys.executable, "-m", "fusefleet.cli", "profile", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path / "spec.yaml"


def test_each_layer_and_pass_has_its_algorithm_time_and_shares(spec):
    result = json.loads(profile(spec, "--json").stdout)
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


def test_the_table_names_layers_and_peaks(spec):
    table = profile(spec, "--steps", 1).stdout
    assert "a.bn" in table
    assert "GFLOP/s" in table


def test_a_missing_spec_is_named(tmp_path):
    result = profile(tmp_path / "absent.yaml")
    assert (result.returncode, "absent.yaml" in result.stderr, "Traceback" in result.stderr) == (2, True, False)
