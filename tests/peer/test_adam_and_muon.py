"""Adam's and Muon's updates against PyTorch's, from the same gradients."""

import numpy as np
import pytest

from fusefleet.configs.sections.train import Adam, Muon
from fusefleet.trainer.engine import Engine
from tests.trainer.plain import HEAD, conv, fill, make_graph, random_state, settings

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.peer

GRAPH = make_graph({"layers": [conv("stem"), conv("tall", filters=8), conv("wide", filters=70, kernel=1), *HEAD]})
HIDDEN = ("tall.weight", "wide.weight")


def adam(tensors, spec):
    return [torch.optim.Adam(tensors.values(), **spec.model_dump(exclude={"name"}))]


def muon(tensors, spec):
    own = spec.model_dump(include={"lr", "momentum", "nesterov", "weight_decay", "ns_steps"})
    rest = [tensor for name, tensor in tensors.items() if name not in HIDDEN]
    return [
        torch.optim.Muon([tensors[name] for name in HIDDEN], **own),
        torch.optim.AdamW(rest, spec.lr * spec.adamw_share, spec.betas, spec.eps, spec.weight_decay),
    ]


@pytest.mark.parametrize(
    ("spec", "solvers"), [(Adam(weight_decay=0.1), adam), (Muon(), muon), (Muon(nesterov=False, ns_steps=2), muon)]
)
def test_three_updates(spec, solvers, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor.clone())  # in which its Muon would iterate
    rng = np.random.default_rng(0)
    state = random_state(GRAPH, rng)
    tensors = {name: torch.tensor(value).double().reshape(len(value), -1) for name, value in state.items()}
    theirs = solvers(tensors, spec)
    with Engine(GRAPH, settings(optimizer=spec, threads=2, bounds=True)) as engine:
        engine.load(state)
        for step in (1, 2, 3):
            fill(engine, rng, 7)
            engine.step(step, 7, 7, spec.lr)
            for name, slot in engine.model.parameters.learning.items():
                gradient = slot.view(engine.model.parameters.gradient).reshape(tensors[name].shape)
                tensors[name].grad = torch.tensor(gradient).double()
            for solver in theirs:
                solver.step()
        engine.settle()
        for name, got in engine.state().items():
            right = tensors[name].numpy().reshape(got.shape)
            assert np.abs(got - right).max() < 5e-3 * np.abs(right - state[name]).max(), name
