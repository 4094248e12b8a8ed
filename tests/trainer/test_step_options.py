"""Accumulation, clipping, the loss's options, dropout, freezing, inference alone, skipping and layer statistics."""

import numpy as np
import pytest

from fusefleet.configs.sections.train import AdamW, Sgd
from fusefleet.kernels.convolution.passes import BothGradients, InputGradient
from fusefleet.kernels.elementwise import Copy
from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.plan.footprint import footprint
from fusefleet.trainer.plan.losses import Objective
from tests.kernels import reference
from tests.kernels.harness import error
from tests.trainer.fleets import momentum
from tests.trainer.plain import HEAD, conv, fill, joined, layer, make_graph, plain_step, random_state, settings

LAYERS = [conv("a", "conv_bn", relu=True), conv("b", "conv_bn", residual="a", relu=True)]
GRAPH = make_graph({"layers": LAYERS + HEAD})
PER_PIXEL = make_graph({"layers": [conv("a", filters="classes")]}, per_pixel=True)
RNG = np.random.default_rng


def bits(engine):
    engine.settle()
    return {name: tensor.tobytes() for name, tensor in (engine.state() | engine.solver_state()).items()}


def test_parts_add_up_to_the_whole_batch_s_weighted_mean():
    state, weights, rng = random_state(PER_PIXEL, RNG(0)), np.array([1, 4, 0.5, 0, 2]), RNG(1)
    with Engine(PER_PIXEL, settings(objective=Objective(class_weights=weights, smoothing=0.1))) as engine:
        engine.load(state)
        parts = []
        for count in (7, 1, 4):
            parts.append([array.copy() for array in fill(engine, rng, count)])
            outcome = engine.step(1, 4, 12, 0.1) if count == 4 else engine.accumulate(1, count, 12)
        engine.settle()
        whole = map(np.concatenate, zip(*parts, strict=True))
        loss, gradients, _ = plain_step(PER_PIXEL, state, *whole, weights=weights, smoothing=0.1)
        assert outcome.loss == pytest.approx(loss, rel=1e-5)
        assert error(joined(momentum(engine), gradients), joined(gradients, gradients)) < 1e-5


def test_running_statistics_take_the_whole_batch_once():
    state = random_state(GRAPH, RNG(0))
    with Engine(GRAPH, settings()) as engine:
        engine.load(state)
        first = fill(engine, RNG(1), 7)[0].copy()
        engine.accumulate(1, 7, 9)
        images = np.concatenate([first, fill(engine, RNG(2), 2)[0]])
        engine.step(1, 2, 9, 0.1)
        after = engine.state()
    variance = plain_step(GRAPH, state, images, np.zeros(9, int))[2]["a.conv"].var((0, 1, 2), ddof=1)
    assert error(after["a.bn.running_var"], 0.9 * state["a.bn.running_var"] + 0.1 * variance) < 1e-5
    assert after["a.bn.num_batches_tracked"] == 1


def test_a_batch_of_ignored_pixels_has_no_loss_and_no_gradient():
    with Engine(PER_PIXEL, settings(clip_norm=1)) as engine:
        engine.load(random_state(PER_PIXEL, RNG(0)))
        fill(engine, RNG(1), 7)[1][:] = -1
        assert engine.step(1, 7, 7, 0.1).loss == 0
        engine.settle()
        assert not any(tensor.any() for tensor in momentum(engine).values())


@pytest.mark.parametrize("share", [0.25, 2])
def test_clipping_shortens_only_a_long_gradient(share):
    state = random_state(GRAPH, RNG(0))
    batch = RNG(1).standard_normal((7, 9, 11, 3), np.float32), np.arange(7) % 5
    gradients = plain_step(GRAPH, state, *batch)[1]
    whole = joined(gradients, gradients)
    with Engine(GRAPH, settings(clip_norm=share * np.linalg.norm(whole))) as engine:
        engine.load(state)
        engine.images[:], engine.labels[:] = batch
        engine.step(1, 7, 7, 0.1)
        engine.settle()
        assert error(joined(momentum(engine), gradients), whole * min(share, 1)) < 2e-5


def test_adamw_does_not_count_a_skipped_step_and_resumes_exactly():
    def train(steps, start, bad=None):
        with Engine(GRAPH, settings(optimizer=AdamW())) as engine:
            engine.load(*start)
            for step in steps:
                fill(engine, RNG(step), 7)
                engine.accumulate(step, 7, 10)
                if step == bad:
                    engine.images[0, 0, 0, 0] = np.inf
                    with pytest.raises(BlowUp) as caught:
                        engine.step(step, 3, 10, 0.01)
                    assert caught.value.skippable
                else:
                    engine.step(step, 3, 10, 0.01)
            return bits(engine), (engine.state(), engine.solver_state())

    start = (random_state(GRAPH, RNG(0)),)
    after_one, saved = train([1], start)
    gradient = saved[1]["momentum/fc.weight"] * 10
    right = reference.adamw(start[0]["fc.weight"], gradient, 0, 0, 0.01, 0.01, 1)[0]
    assert error(saved[0]["fc.weight"], right) < 1e-6
    assert train([1, 2], start, bad=2)[0] == after_one
    assert train([1, 2, 3], start, bad=2)[0] == train([3], saved)[0] != after_one


def test_a_squared_gradient_that_overflows_is_a_blow_up():
    with Engine(PER_PIXEL, settings(optimizer=AdamW())) as engine:
        engine.load(random_state(PER_PIXEL, RNG(0)))
        fill(engine, RNG(1), 7)[0][:] *= 1e25
        engine.step(1, 7, 7, 0.1)
        with pytest.raises(BlowUp) as caught:
            engine.settle()
    assert (caught.value.phase, caught.value.tensor, caught.value.skippable) == ("update", "a.weight.variance", False)


def test_dropout_follows_the_sample_and_the_step_and_is_off_in_evaluation():
    layers = [layer("n", "batch_norm", use_global_stats=True), layer("drop", "dropout", rate=0.5), HEAD[1]]
    graph = make_graph({"layers": layers}, (40, 1, 1))
    state = random_state(graph, RNG(0))
    with Engine(graph, settings(optimizer=Sgd(momentum=0))) as engine:

        def kept(step, sample):
            engine.load(state)
            engine.images[:], engine.labels[:], engine.samples[:] = 1, 0, sample
            engine.step(step, 1, 1, 0)
            engine.settle()
            forward, backward = momentum(engine)["fc.weight"][0] != 0, momentum(engine)["n.bias"] != 0
            assert forward.tolist() == backward.tolist()
            assert 8 < forward.sum() < 32
            return tuple(forward)

        assert kept(1, 5) == kept(1, 5)
        assert len({kept(1, 5), kept(2, 5), kept(1, 6)}) == 3
        plain = make_graph({"layers": [layers[0], layers[2]]}, (40, 1, 1))
        right = plain_step(plain, state, engine.images, engine.labels, training=False)[2]["fc"]
        assert error(engine.evaluate(7).logits, right) < 1e-5


@pytest.mark.parametrize(
    ("model", "differentiated"),
    [
        ({"layers": LAYERS + HEAD, "freeze": ["a", "b"]}, {"fc"}),
        ({"layers": [LAYERS[0], LAYERS[1] | {"stop_gradient": True}, *HEAD]}, {"fc", "gap", "b.bn", "b.conv"}),
    ],
)
def test_no_gradient_is_computed_that_nothing_needs(model, differentiated):
    graph = make_graph(model)
    state = random_state(graph, RNG(0))
    with Engine(graph, settings(optimizer=Sgd(weight_decay=0.1))) as engine:
        backward = [call for call in engine.calls if call.task.phase in ("backward", "weight_gradient")]
        assert {call.task.layer for call in backward} == differentiated
        onward = {c.task.layer for c in backward if isinstance(c.task.work, InputGradient | BothGradients)}
        assert onward == ({"fc"} if "gap" in differentiated else set())
        engine.load(state)
        fill(engine, RNG(1), 7)
        engine.step(1, 7, 7, 0.1)
        engine.settle()
        after = engine.state()
    changed = {name for name in state if not np.array_equal(state[name], after[name])}
    assert {name.rpartition(".")[0] for name in changed if "running" not in name} == differentiated - {"gap"}
    assert any("running" in name for name in changed) == ("freeze" not in model)


def test_inference_alone_has_no_gradient_or_solver_memory():
    state = random_state(GRAPH, RNG(0))
    with Engine(GRAPH, settings(training=False, optimizer=AdamW())) as engine, Engine(GRAPH, settings()) as trainer:
        engine.load(state)
        batch = fill(engine, RNG(1), 6)
        assert error(engine.evaluate(6).logits, plain_step(GRAPH, state, *batch, training=False)[2]["fc"]) < 1e-5
        assert [a.size for a in (engine.model.parameters.gradient, *engine.model.solver.averages.values())] == [0] * 3
        assert {call.task.phase for call in engine.calls} == {"forward"}
        assert not any(isinstance(call.kernel, Copy) for call in engine.calls)  # the residual is added in the conv
        assert engine.program.arena.size < trainer.program.arena.size


def test_the_footprint_grows_with_the_batch_and_is_near_the_true_size():
    graph = make_graph({"arch": "resnet50"}, (3, 224, 224))
    assert 1800 < footprint(graph, 32, "fp32") >> 20 < 2300  # a worker peaks at 2,273 MiB
    assert footprint(graph, 2**20, "fp32") > 1.8 * footprint(graph, 2**20, "bf16") > 2**44


def test_layer_statistics_equal_the_unfused_graph_s_and_change_nothing():
    state, results = random_state(GRAPH, RNG(0)), []
    for asked in (False, True):
        with Engine(GRAPH, settings(threads=3)) as engine:
            engine.load(state)
            _, gradients, values = plain_step(GRAPH, state, *fill(engine, RNG(1), 5))
            reports = engine.step(4, 5, 5, 0.1, statistics=asked).reports
            results.append(bits(engine))
    assert results[0] == results[1]
    right = {(name, "output"): value for name, value in values.items()}
    for name, gradient in gradients.items():
        layer_name, _, kind = name.rpartition(".")
        right |= {(layer_name, kind): state[name], (layer_name, f"{kind}.grad"): gradient}
    got = {(report.layer, kind): figures for report in reports for kind, figures in report.tensors.items()}
    assert set(got) == set(right)
    for key, value in right.items():
        figures = {"min": value.min(), "max": value.max(), "mean": value.mean(), "norm": np.linalg.norm(value)}
        assert got[key] == pytest.approx(figures, rel=1e-4, abs=1e-6), key


def test_a_stored_plan_is_followed_only_in_its_own_circumstances(monkeypatch):
    with Engine(GRAPH, settings()) as engine:
        plan = engine.plan
    with Engine(GRAPH, settings(threads=3, plan=plan)) as engine:
        assert not engine.follows_plan
    monkeypatch.setattr("fusefleet.kernels.tuner.Tuner.choose", lambda *_: pytest.fail("chose again"))
    with Engine(GRAPH, settings(plan=plan, precision="auto", reproducible=False)) as engine:
        assert engine.follows_plan
        assert engine.plan == plan
