import json
import re
from importlib.resources import files
from pathlib import Path

import pytest

from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.train import AdamW, Cosine, OneCycle
from fusefleet.configs.spec import JobSpec, dump_spec, load_spec, parse_spec
from tests.configs.capped import run_capped

MODEL = "model: {arch: resnet20}\n"
DATA = "data: {builtin: synthetic}\n"
SHORTEST = MODEL + DATA
ROOT = Path(__file__).parents[2]


def test_the_shortest_spec_gets_the_documented_defaults():
    spec = parse_spec(SHORTEST).model_dump(mode="json", exclude_none=True)
    assert (spec["name"], spec["seed"]) == ("job", 0)
    assert spec["model"] == {
        "arch": "resnet20",
        "zero_gamma": False,
        "freeze": [],
        "multipliers": [],
        "batch_norm": {"sync": "auto", "momentum": 0.1, "eps": 1e-5},
    }
    assert spec["train"] == {
        "epochs": 10,
        "batch_size": 128,
        "last_batch": "even",
        "accumulate": 1,
        "recompute": "auto",
        "precision": "fp32",
        "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "nesterov": False, "weight_decay": 0.0},
        "schedule": {"name": "cosine", "warmup_steps": "auto", "min_lr": 0.0},
        "label_smoothing": 0.0,
        "log_every": 10,
        "tta": False,
        "reproducible": False,
    }
    assert spec["data"].items() >= {"val_fraction": 0.1, "shuffle": True, "augment": []}.items()
    assert spec["fleet"].items() >= {"launcher": "mpirun", "ranks": "auto", "threads": "auto"}.items()
    assert spec["comms"].items() >= {"overlap": True, "compression": "none", "shard_update": False}.items()
    assert spec["checkpoint"].items() >= {"every_minutes": 15, "keep_last": 3}.items()


def test_an_optimizer_with_a_name_and_a_rate_runs_as_in_pytorch():
    schedule = parse_spec(SHORTEST + "train: {optimizer: {name: sgd, lr: 0.5}}").train.schedule
    assert (schedule.name, schedule.warmup_steps) == ("constant", 0)


def test_starting_weights_change_only_the_default_optimizer():
    tuned = "model: {arch: resnet20, weights: w.safetensors}\n" + DATA
    assert parse_spec(tuned).train.optimizer == AdamW(lr=3e-4, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)
    assert parse_spec(tuned).train.schedule == Cosine(warmup_steps="auto")
    assert parse_spec(tuned + "train: {schedule: one_cycle}").train.schedule == OneCycle()
    assert parse_spec(tuned + "train: {optimizer: sgd}").train.optimizer.lr == 0.1


@pytest.mark.parametrize("name", ["no", "on", "2024", "007", "1.10", "true", "2024-01-01", "1e3", "été 🐜"])
def test_a_name_is_text_as_written(name):
    spec = parse_spec(f"name: {name}\n{SHORTEST}")
    assert spec.name == name
    assert parse_spec(dump_spec(spec)) == spec


@pytest.mark.parametrize("text", ["1e-3", "1.0e-3", "1E-3", ".001", "0.001"])
def test_numbers_follow_yaml_1_2(text):
    assert parse_spec(SHORTEST + f"train: {{optimizer: {{lr: {text}}}}}").train.optimizer.lr == 0.001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_editors_encodings_give_the_same_spec(encoding, newline):
    spec = parse_spec("name: é🐜\n" + SHORTEST)
    for text in (dump_spec(spec), json.dumps(spec.model_dump(mode="json"), indent="\t")):
        assert parse_spec(text.replace("\n", newline).encode(encoding)) == spec


def test_layers_round_trip_and_may_use_anchors():
    spec = parse_spec(
        DATA
        + """
model:
  layers:
    - &block {name: a, op: conv_bn, filters: 8, kernel: [3, 1], padding: [[0, 1], 2], relu: true}
    - {<<: *block, name: 2, padding: same, residual: a}
    - {name: p, op: max_pool, kernel: 2, inputs: 2}
train: {steps: 5, schedule: {name: multistep, milestones: [2, 4]}}
"""
    )
    _, second, pool = spec.model.layers
    assert (second.name, second.kernel, second.padding) == ("2", (3, 1), "same")
    assert (pool.inputs, pool.stride) == (("2",), (2, 2))
    assert spec.train.epochs is None
    assert parse_spec(dump_spec(spec)) == spec
    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the spec is empty"),
        ("[1]", "the spec: should be a mapping"),
        (MODEL, "data: this key is required"),
        (b"\x89HDF\xff", "save it as UTF-8"),
        (SHORTEST + "seed: 1\nseed: 2", "line 4: the key `seed` is repeated"),
        ('{"seed": 1,\n"seed": 2}', "line 2: the key `seed` is repeated"),
        (SHORTEST + "train: {epochs: 1\n", "line 4: not valid YAML"),
        (SHORTEST + "name: \x00", "not valid YAML"),
        (SHORTEST + "name: !!python/name:os.getcwd ''", "cannot hold the tag"),
        (SHORTEST + "seed: !!int x", "line 3: cannot read `x`"),
        (SHORTEST + "trian: {}", "trian: unknown key; did you mean `train`?"),
        (SHORTEST + "train: {batchsize: 1}", "train.batchsize: unknown key; did you mean `batch_size`?"),
        (SHORTEST + "train: {schedule: {name: cosine, gamma: 1}}", "train.schedule.gamma: unknown key"),
        (SHORTEST + "train: {schedule: onecycle}", "did you mean `one_cycle`?"),
        (SHORTEST + "train: {schedule: multistep}", "train.schedule.milestones: this key is required"),
        (SHORTEST + "train: {epochs: 1, steps: 1}", "train: give either `epochs` or `steps`"),
        (SHORTEST + "train: {epochs: true}", "train.epochs: should be a valid integer, not true"),
        (SHORTEST + "train: {batch_size: 0}", "train.batch_size: should be greater than or equal to 1"),
        (SHORTEST + "train: {optimizer: {lr: .nan}}", "train.optimizer.lr: should be"),
        (SHORTEST + "train: {optimizer: {name: adamv}}", '"adamv" is not supported; did you mean `adam'),
        (SHORTEST + "train: {optimizer: {name: adamw, momentum: 0.9}}", "train.optimizer.momentum: unknown key"),
        (SHORTEST + "train: {optimizer: {name: adamw, betas: [0.9, 1]}}", "betas: should be two numbers"),
        (SHORTEST + "train: {batch_size: 4, accumulate: 5}", "at most the `batch_size` of 4"),
        (SHORTEST + "train: {class_weights: [0, 0]}", "one at least above 0"),
        (SHORTEST + "train: {early_stopping: {}}", "train.early_stopping.patience: this key is required"),
        (DATA + "model: {arch: unet, init: {name: he, std: 1}}", "model.init: `he` takes only `fan`"),
        (DATA + "model: {arch: unet, multipliers: [{layers: head}]}", "model.multipliers[0]: give some"),
        (DATA + "model: {layers: [{name: b, op: batch_norm, init: he}]}", "the gamma of `b` has no fan"),
        (DATA + "model: {layers: [{name: b, op: batch_norm, lr_mult: [1]}]}", "lr_mult: should be a number"),
        (SHORTEST + "train: {optimizer: {nesterov: true, momentum: 0}}", "`nesterov` needs"),
        (SHORTEST + "fleet: {ranks: 0}", "fleet.ranks: should be a whole number from 1, or `auto`, not 0"),
        (SHORTEST + "guard: {on_blowup: ignore}", "guard.on_blowup"),
        (SHORTEST + "comms: {local_steps: 8, compression: int8}", "`local_steps` sends no gradients"),
        (SHORTEST + "comms: {compression: powersgd, shard_update: true}", "choose one of them"),
        (SHORTEST + "comms: {compression: fp16}", "did you mean `bf16`?"),
        (DATA + "model: {arch: resnet-18}", "did you mean `resnet18`?"),
        (DATA + "model: {arch: unet, weights: 'https://example.invalid/w'}", "model.weights: a URL will not do"),
        (DATA + "model: {arch: unet, weights: 'hf:../x'}", "model.weights: write `hf:OWNER/NAME`"),
        (DATA + "model: {arch: unet, weights: 'job:a1/final'}", "best, latest or step-N"),
        (SHORTEST + "checkpoint: {best_by: mean_iou}", "needs `data.task: segmentation`"),
        (DATA + "model: {layers: []}", "model: give either `arch`"),
        (DATA + "model: {layers: [{name: a}]}", "model.layers[0]: the key `op` is required"),
        (DATA + "model: {layers: [{name: a/b, op: relu}]}", "model.layers[0].name: should be a name"),
        (DATA + "model: {layers: [{name: a, op: conv, filter: 1}]}", "layers[0].filter: unknown key; did you mean"),
        (DATA + "model: {layers: [{name: p, op: max_pool, kernel: 3, padding: 2}]}", "padding of `p` may be at most"),
        (MODEL + "data: {path: 'https://example.invalid/x.h5'}", "data.path: only a local path"),
        (MODEL + 'data: {path: "a\\0b"}', "data.path: may not hold control characters"),
        (MODEL + "data: {path: a, builtin: synthetic}", "data: give either `path`"),
        (MODEL + "data: {path: a, samples: 5}", "`samples` goes only with"),
        (MODEL + "data: {path: a, augment: [flip, flip]}", "only once"),
        (MODEL + "data: {path: a, augment: [flip, padcrop]}", "data.augment[1]: "),
        ('{"\\ud800": 1}', "unknown key"),
        (SHORTEST + '"\\ud800": 1\n"\\ud800": 2', "line 3: not valid YAML"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        parse_spec(text)
    assert str(caught.value).encode()


def test_paths_start_from_the_specs_folder(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.yaml").write_text("model: {arch: resnet20, weights: /w.safetensors}\ndata: {path: 2024}")
    monkeypatch.chdir(tmp_path)
    spec = load_spec("jobs/a.yaml")
    assert (spec.data.path, spec.model.weights) == (str(tmp_path / "jobs/2024"), "/w.safetensors")
    with pytest.raises(InputError, match=r"b\.yaml: cannot read this spec: No such file"):
        load_spec("b.yaml")


@pytest.mark.parametrize("weights", ["hf:timm/resnet18.a1_in1k", "hf:a/b@v1.0", "job:0a-1/step-20"])
def test_references_to_weights_are_not_paths(tmp_path, weights):
    (tmp_path / "a.yaml").write_text(f"model: {{arch: resnet18, weights: '{weights}'}}\n{DATA}")
    assert load_spec(tmp_path / "a.yaml").model.weights == weights


def test_segmentation_is_judged_by_mean_iou_unless_told_otherwise():
    masks = "model: {arch: unet}\ndata: {builtin: synthetic, task: segmentation}\n"
    assert parse_spec(SHORTEST).checkpoint.best_by == "accuracy"
    assert parse_spec(masks + "checkpoint: {keep_last: 1}").checkpoint.best_by == "mean_iou"
    assert parse_spec(masks + "checkpoint: {best_by: accuracy}").checkpoint.best_by == "accuracy"


@pytest.mark.parametrize("name", ["demo", "fashion-mnist"])
def test_recipes_load(name):
    assert load_spec(str(files("fusefleet.configs") / "recipes" / f"{name}.yaml")).name == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(15)), "50,000 values"),
        ("a: &a [*a]", "20 levels"),
        ("[" * 100_000, "20 levels"),
        ("a: " + "[" * 100_000, "20 levels"),
        ("a: [" + "1," * 500_000 + "]", "50,000 values"),
        ("#" * (2 << 20), "at most 1 MiB"),
        ("seed: " + "9" * 100_000, "cannot read"),
        (DATA + "model: {layers: [&r {name: r, op: relu}" + ", *r" * 2000 + "]}", "at most 2000 items"),
    ],
    ids=["aliases", "cycle", "json-depth", "yaml-depth", "values", "bytes", "digits", "layers"],
)
def test_limits_refuse_in_bounded_time_and_memory(tmp_path, text, message):
    (tmp_path / "spec.yaml").write_text(text)
    code = """
        import sys
        from fusefleet.configs.spec import InputError, load_spec
        try:
            load_spec(sys.argv[1])
        except InputError as error:
            print(error)
    """
    assert message in run_capped(code, tmp_path / "spec.yaml")
