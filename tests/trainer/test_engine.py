"""The planner's fusions, against the same graph run layer by layer in float64."""

import numpy as np
import pytest

from fusefleet.configs import graph as nodes
from fusefleet.configs.sections.train import Sgd
from fusefleet.kernels.convolution.passes import InputGradient, Pass
from fusefleet.kernels.elementwise import Copy
from fusefleet.trainer.engine import Engine, EngineSettings
from fusefleet.trainer.plan.footprint import bare_plan
from tests.kernels import reference
from tests.kernels.harness import error
from tests.trainer.fleets import momentum
from tests.trainer.plain import HEAD, conv, fill, joined, layer, make_graph, plain_step, random_state, settings

MODELS = {
    "residual": [
        conv("stem", "conv_bn", relu=True),
        layer("pool", "max_pool", kernel=3, stride=2, padding=1),
        conv("a", "conv_bn", relu=True),
        conv("b", "conv_bn", residual="pool", relu=True),
        conv("c", "conv_bn", stride=2, filters=32),
        conv("down", "conv_bn", inputs=["b"], kernel=1, padding=0, stride=2, filters=32, residual="c", relu=True),
        *HEAD,
    ],
    # One tensor feeds two BNs, one layer twice, and a conv beside its own residual; nothing is in the usual order.
    "tangled": [
        layer("first", "batch_norm"),
        conv("a"),
        layer("n1", "batch_norm", "a"),
        layer("n2", "batch_norm", "a"),
        layer("twice", "add", "n1", "n1", "n2", "a"),
        layer("r1", "relu"),
        layer("r2", "relu"),
        conv("b", "conv_bn", residual="r2"),
        layer("n3", "batch_norm"),
        layer("avg", "avg_pool", kernel=3, stride=2, padding=1),
        layer("r3", "relu"),
        layer("hidden", "linear", features=20),
        layer("r4", "relu"),
        layer("fc", "linear", features="classes", bias=False),
    ],
    "convolutional_head": [
        layer("shrink", "avg_pool", kernel=2),
        conv("a", filters="classes", dilation=2, padding=2),
        layer("r", "relu"),
        layer("gap", "global_avg_pool"),
        layer("n", "batch_norm"),
    ],
    # Sums that only 1×1 convs and other sums read, with and without a ReLU.
    "bottleneck": [
        conv("stem", "conv_bn", relu=True),
        conv("a", "conv_bn", kernel=1, padding=0, residual="stem", relu=True),
        conv("b", "conv_bn", kernel=1, padding=0, residual="a", relu=True),
        conv("c", "conv_bn", kernel=1, padding=0, residual="b"),
        conv("d", "conv_bn", kernel=1, padding=0, stride=2),
        *HEAD,
    ],
    "mobile": [
        conv("wide", "conv_bn", kernel=1, padding=0, filters=36),
        layer("r1", "relu6"),
        conv("depthwise", "conv_bn", filters=36, groups=36, stride=2, debias=True),
        layer("r2", "relu6"),
        conv("grouped", "conv_bn", filters=96, groups=3, relu=True, fix_gamma=True),
        conv("next", "conv_bn", filters=96, groups=12, bn_stride=2, use_global_stats=True, lr_mult=[0.5, 2]),
        *HEAD,
    ],
    "segmenting": [
        layer("pad", "pad", multiple=2),
        conv("skip", "conv_bn", relu=True),
        layer("pool", "max_pool", kernel=2),
        conv("up", "conv_transpose", kernel=2, stride=2, padding=0, filters=6, decay_mult=[3, 0]),
        layer("smooth", "upsample", "pool", scale=2, mode="bilinear"),
        conv("wide", "conv_transpose", inputs=["pool"], stride=2, dilation=2, padding=2, output_padding=1, filters=3),
        layer("joined", "concat", "skip", "up", "smooth", "wide"),
        conv("head", filters="classes", kernel=1, padding=0),
        layer("crop", "crop", like="input"),
    ],
}


@pytest.mark.parametrize(
    ("model", "isa", "threads"),
    [
        ("residual", "avx512", 1),
        ("residual", "avx2", 3),
        ("residual", "neon", 32),
        ("tangled", "avx512", 3),
        ("convolutional_head", "avx2", 1),
        ("bottleneck", "avx512", 2),
        ("mobile", "avx512", 3),
        ("segmenting", "avx512", 2),
    ],
)
def test_steps_equal_the_unfused_graph(model, isa, threads):
    rng, graph = np.random.default_rng(1), make_graph({"layers": MODELS[model]}, per_pixel=model == "segmenting")
    state, velocity = random_state(graph, rng), {}
    if model == "mobile":  # so that the ceilings bite
        state["wide.bn.weight"] *= 4
        state["depthwise.bn.weight"] *= 4
        state["grouped.bn.weight"][:] = 1
    with Engine(graph, settings(isa, threads=threads, optimizer=Sgd(nesterov=True, weight_decay=0.01))) as engine:
        engine.load(state)
        for step, count in enumerate([7, 4, 7], 1):
            loss, gradients, values = plain_step(graph, state, *fill(engine, rng, count))
            assert engine.step(step, count, count, 0.02).loss == pytest.approx(loss, rel=1e-5)
            for name, gradient in gradients.items():
                rate, decay = 0.02 * graph.table[name].lr_mult, 0.01 * graph.table[name].decay_mult
                state[name], velocity[name] = reference.sgd(
                    state[name], gradient, velocity.get(name, 0 * gradient), rate, 0.9, decay, True
                )
            for node in graph.nodes:
                if isinstance(node, nodes.Norm) and not node.use_global_stats:
                    y, share = values[node.inputs[0]], 0.1 / (1 - 0.9**step) if node.running.debias else 0.1
                    for name, value in {"mean": y.mean((0, 1, 2)), "var": y.var((0, 1, 2), ddof=1)}.items():
                        state[f"{node.name}.running_{name}"] += share * (value - state[f"{node.name}.running_{name}"])
        engine.settle()
        assert error(joined(momentum(engine), velocity), joined(velocity, velocity)) < 2e-5
        got = engine.state()
        for name, right in state.items():
            assert error(got[name], right) < 2e-5, name

        images, labels = fill(engine, rng, 5)
        loss, _, values = plain_step(graph, state, images, labels, training=False)
        scores, logits = engine.evaluate(5), values[graph.nodes[-1].name]
        assert scores.losses.sum() / np.count_nonzero(labels >= 0) == pytest.approx(loss, rel=1e-5)
        assert error(scores.logits, logits) < 2e-5
        assert scores.predictions.ravel().tolist() == logits.argmax(3).ravel().tolist()


@pytest.mark.parametrize(("model", "isa"), [("residual", "amx"), ("mobile", "avx2"), ("segmenting", "avx512-bf16")])
def test_bf16_follows_float64_to_its_own_rounding(model, isa):
    rng, graph = np.random.default_rng(2), make_graph({"layers": MODELS[model]}, per_pixel=model == "segmenting")
    state = random_state(graph, rng)
    with Engine(graph, settings(isa, threads=2, precision="bf16")) as engine:
        engine.load(state)
        batch = fill(engine, rng, 7)
        assert error(engine.evaluate(7).logits, plain_step(graph, state, *batch, False)[2][graph.nodes[-1].name]) < 0.02
        loss, gradients, _ = plain_step(graph, state, *batch)
        assert 1e-6 < abs(engine.step(1, 7, 7, 0.1).loss / loss - 1) < 5e-3
        engine.settle()
        got, right = joined(momentum(engine), gradients), joined(gradients, gradients)
        assert got @ right / np.linalg.norm(got) / np.linalg.norm(right) > 0.99
        assert np.linalg.norm(got) == pytest.approx(np.linalg.norm(right), rel=0.03)


def test_a_transposed_conv_s_forward_pass_is_never_rough():
    graph = make_graph({"layers": [conv("a"), conv("up", "conv_transpose", stride=2), conv("b"), *HEAD]})
    tasks = [task for task in bare_plan(graph, 2, bf16=True).tasks if isinstance(task.work, Pass)]
    assert [type(task.work) for task in tasks if (task.layer, task.phase) == ("up", "forward")] == [InputGradient]
    assert {task.layer for task in tasks if task.work.layer.rough_gradients} == {"a", "b"}


@pytest.mark.parametrize(("model", "stored"), [("residual", ["b.relu", "down.relu"]), ("bottleneck", ["b.relu"])])
def test_bn_and_relu_cost_no_pass_of_their_own(model, stored):
    with Engine(make_graph({"layers": MODELS[model]}), settings()) as engine:
        passes = [(call.task.layer, call.task.phase) for call in engine.calls if isinstance(call.kernel, Copy)]
    # One for each residual sum that is stored, one for the linear layer's bias, and the average's backward pass.
    assert passes == [*((layer, "forward") for layer in stored), ("fc", "backward"), ("gap", "backward")]


def test_tuned_choices_are_remembered_and_repeat_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_CACHE", str(tmp_path))
    graph = make_graph({"layers": [conv("a", "conv_bn", relu=True), conv("b"), *HEAD]})

    def run():
        rng = np.random.default_rng(3)
        with Engine(graph, EngineSettings(7, threads=3, precision="auto")) as engine:
            engine.load(random_state(graph, rng))
            for step in (1, 2):
                fill(engine, rng, 7)
                engine.step(step, 7, 7, 0.1)
            engine.settle()
            return engine.plan, {name: value.tobytes() for name, value in engine.state().items()}

    first = run()
    monkeypatch.setattr("fusefleet.kernels.tuner.Tuner._best", lambda *_: pytest.fail("tuned again"))
    monkeypatch.setattr("fusefleet.kernels.codegen.compiler.Compiler._object", lambda *_: pytest.fail("compiled again"))
    assert run() == first
    assert first[0]["precision"] in ("fp32", "bf16")
    assert "a.conv/forward" in first[0]["choices"]
