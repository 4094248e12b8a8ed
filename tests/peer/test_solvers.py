"""Each key of the solver and the loss, on networks so small that no ReLU flips and PyTorch must be met closely."""

from dataclasses import replace

import pytest

from tests.peer.jobs import CLASSES, Job, excess, run_ours, run_theirs

pytestmark = pytest.mark.peer

TOLERANCES = {"loss": 1e-5, "statistics": 1e-4, "weights": 1e-4}
CLASS_WEIGHTS = [0.5, 3, 1, 0, 2]


def block(**keys):
    conv_bn = {"op": "conv_bn", "filters": 6, "kernel": 3, "padding": 1, "relu": True}
    layers = [
        conv_bn | {"name": "stem"},
        conv_bn | {"name": "block", "residual": "stem"} | keys,
        {"name": "both", "op": "concat", "inputs": ["block", "stem"]},
        {"name": "pool", "op": "global_avg_pool"},
        {"name": "fc", "op": "linear", "features": "classes"},
    ]
    return {"layers": layers}


EVERY_OP = [
    {"name": "pad", "op": "pad", "multiple": 4},
    {"name": "stem", "op": "conv_bn", "filters": 8, "kernel": 3, "padding": "same"},
    {"name": "six", "op": "relu6"},
    {"name": "norm", "op": "batch_norm", "stride": 2, "eps": 1e-3, "momentum": 0.3},
    {"name": "blur", "op": "avg_pool", "inputs": "six", "kernel": 3, "stride": 2, "padding": 1},
    {"name": "half", "op": "add", "inputs": ["norm", "blur"]},
    {"name": "grouped", "op": "conv", "filters": 12, "kernel": 3, "dilation": 2, "groups": 2, "padding": [2, [3, 1]]},
    {"name": "up", "op": "conv_transpose", "filters": 6, "kernel": 3, "stride": 2, "padding": 1}
    | {"output_padding": 1, "groups": 3},
    {"name": "quarter", "op": "max_pool", "inputs": "grouped", "kernel": 2},
    {"name": "near", "op": "upsample", "scale": 4},
    {"name": "smooth", "op": "upsample", "inputs": "half", "scale": 2, "mode": "bilinear"},
    {"name": "join", "op": "concat", "inputs": ["up", "near", "smooth"]},
    {"name": "head", "op": "conv", "filters": "classes", "kernel": 1},
    {"name": "crop", "op": "crop", "like": "input"},
]


def scaled(model, lr, decay):
    """As `MULTIPLIED` says, in groups of parameters."""
    for name, tensor in model.named_parameters():
        is_weight = tensor.dim() > 1
        rate = {"stem": 1, "block": 0.5, "fc": 3 if is_weight else 2}[name.split(".")[0]]
        yield {"params": [tensor], "lr": lr * rate, "weight_decay": decay * (2 if is_weight else 0)}


MULTIPLIED = block(lr_mult=0.5) | {
    "multipliers": [{"layers": "*", "decay_mult": [2, 0]}, {"layers": "fc", "lr_mult": [3, 2]}]
}
SGD = Job(
    block(),
    (8, 8),
    {"optimizer": {"name": "sgd", "lr": 0.1, "weight_decay": 0.1}},
    optimizer=lambda optim, model: optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1),
)
ADAMW = replace(
    SGD,
    train={"optimizer": {"name": "adamw", "lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-4, "weight_decay": 0.5}},
    optimizer=lambda optim, model: optim.AdamW(model.parameters(), 0.01, (0.8, 0.9), 1e-4, 0.5),
)


def with_keys(job, loss=None, **train):
    return replace(job, train=job.train | train, loss=loss or {})


def with_both_losses(job, **train):
    loss = {"weight": CLASS_WEIGHTS, "label_smoothing": 0.2}
    return with_keys(job, loss, class_weights=CLASS_WEIGHTS, label_smoothing=0.2, **train)


JOBS = {
    "sgd": SGD,
    "nesterov": replace(
        SGD,
        train={"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.8, "nesterov": True}},
        optimizer=lambda optim, model: optim.SGD(model.parameters(), 0.1, 0.8, nesterov=True),
    ),
    "adamw": ADAMW,
    "sgd-multipliers": replace(
        SGD, model=MULTIPLIED, optimizer=lambda optim, m: optim.SGD(scaled(m, 0.1, 0.1), momentum=0.9)
    ),
    "adamw-multipliers": replace(
        ADAMW,
        model=MULTIPLIED,
        optimizer=lambda optim, m: optim.AdamW(scaled(m, 0.01, 0.5), betas=(0.8, 0.9), eps=1e-4),
    ),
    "sgd-clipping": with_keys(SGD, clip_norm=0.2),
    "adamw-clipping": with_keys(ADAMW, clip_norm=0.01),
    "label-smoothing": with_keys(SGD, {"label_smoothing": 0.2}, label_smoothing=0.2),
    "class-weights": with_keys(SGD, {"weight": CLASS_WEIGHTS}, class_weights=CLASS_WEIGHTS),
    "accumulation": with_both_losses(SGD, accumulate=2, clip_norm=1.0),
    "freeze": replace(SGD, model=block() | {"freeze": "block"}, prepare=lambda m: m.block.requires_grad_(False).eval()),
    "global-statistics": replace(SGD, model=block(use_global_stats=True), prepare=lambda m: m.block.eval()),
    "stop-gradient": replace(SGD, model=block(stop_gradient=True), prepare=lambda m: setattr(m, "stops", True)),
    "every-op": with_both_losses(replace(SGD, model={"layers": EVERY_OP}, size=(7, 10), per_pixel=True)),
}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return run_ours(tmp_path_factory.mktemp("solvers"), JOBS)


def theirs(job):
    from tests.peer import twins

    return run_theirs(job, (twins.EveryOp if job.per_pixel else twins.Block)(CLASSES))


@pytest.mark.parametrize("name", JOBS)
def test_steps_are_pytorchs(ours, name):
    assert excess(JOBS[name], ours(name), theirs(JOBS[name]), **TOLERANCES) == {}


@pytest.mark.parametrize("name", [name for name in JOBS if name not in ("sgd", "every-op")])
def test_a_key_that_did_nothing_would_be_noticed(ours, name):
    plain = "adamw" if name.startswith("adamw-") else "sgd"
    assert "weights" in excess(JOBS[name], ours(plain), theirs(JOBS[name]), **TOLERANCES)
