"""Each loss on a tiny network, as the engine takes it in shares and parts. No PyTorch is imported here."""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import TypeAdapter

from fusefleet.configs import graph as g
from fusefleet.configs.sections.losses import Loss
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.plan.losses import Objective
from tests.trainer.fleets import momentum
from tests.trainer.nets import Net
from tests.trainer.plain import random_state, settings

COUNT, WEIGHTS = 7, (0.5, 2, 1, 3)


@dataclass(frozen=True)
class Case:
    loss: object
    labels: str  # classes, masks, flags or amounts
    logits: int = 4
    sigmoid: bool = False
    class_weights: tuple | None = None
    positive_weights: tuple | None = None
    smoothing: float = 0
    deep: bool = False  # a second output at half the size, which weighs 0.5
    precision: str = "fp32"

    @property
    def spec(self):
        return TypeAdapter(Loss).validate_python(self.loss)

    @property
    def graph(self):
        net = Net((3, 46, 50) if self.labels == "masks" else (3, 1, 1))
        outputs = [(net.conv(net.input, self.logits), 1)]
        if self.deep:
            outputs.append((net.conv(net.input, self.logits, stride=2), 0.5))
        graph = net.graph(*outputs)
        return replace(graph, outputs=tuple(replace(one, sigmoid=self.sigmoid) for one in graph.outputs))

    def inputs(self):
        """The state, the images and the labels. No mask has the last class, and the first sample's is all ignored."""
        rng, (channels, *size) = np.random.default_rng(0), self.graph.nodes[0].shape
        images = 2 * rng.standard_normal((COUNT, *size, channels), np.float32)
        if self.labels == "masks":
            labels = rng.integers(-1, max(self.logits - 1, 2), (COUNT, *size))
            labels[0], labels[1, :30] = -1, -1
        elif self.labels == "classes":
            labels = rng.integers(0, max(self.logits, 2), COUNT)
        else:
            labels = rng.standard_normal((COUNT, self.logits), np.float32) * 2
            labels = np.where(rng.random(labels.shape) < 0.2, np.nan, labels > 0 if self.labels == "flags" else labels)
        return random_state(self.graph, rng), images, labels


CASES = {
    "cross_entropy": Case("cross_entropy", "classes", class_weights=WEIGHTS, smoothing=0.1),
    "one logit": Case("cross_entropy", "classes", 1, True, class_weights=(1, 3)),
    "one logit, bce": Case("bce", "masks", 1, True, positive_weights=(2.5,)),
    "bce of classes": Case("bce", "classes", sigmoid=True),
    "bce": Case("bce", "flags", sigmoid=True, class_weights=WEIGHTS, positive_weights=WEIGHTS[::-1], smoothing=0.1),
    "focal": Case({"name": "focal", "gamma": 1.5, "alpha": 0.25}, "masks", class_weights=WEIGHTS),
    "sigmoid focal": Case({"name": "focal", "alpha": 0.25}, "flags", sigmoid=True),
    "dice": Case("dice", "masks"),
    "one logit, dice_ce": Case("dice_ce", "masks", 1, True),
    "dice_ce": Case({"name": "dice_ce", "background": False}, "masks", class_weights=WEIGHTS, deep=True),
    "dice in bf16": Case("dice", "masks", precision="bf16"),
    "several outputs": Case("cross_entropy", "masks", class_weights=WEIGHTS, deep=True),
    "mse": Case("mse", "amounts", 1),
    "mse of a sigmoid": Case("mse", "amounts", 2, True),
    "l1": Case("l1", "amounts", class_weights=WEIGHTS),
    "huber": Case({"name": "huber", "delta": 1.5}, "amounts"),
}


def stepped(fleet, shares):
    """Each case's loss and gradients. `shares[part][rank]` are the samples that a rank takes in each part."""
    results, rank = {}, fleet.rank if fleet else 0
    for name, case in CASES.items():
        has_targets = case.labels in ("flags", "amounts")
        objective = Objective(case.spec, has_targets, case.class_weights, case.positive_weights, case.smoothing)
        state, images, labels = case.inputs()
        with Engine(case.graph, settings(objective=objective, precision=case.precision), fleet) as engine:

            def load(part, engine=engine, images=images, labels=labels):
                mine = list(part[rank])
                engine.images[: len(mine)], engine.labels[: len(mine)] = images[mine], labels[mine]
                return len(mine)

            engine.load(state)
            for part in shares if engine.needs_weights and shares[1:] else ():
                engine.weigh(load(part))
            for part in shares[:-1]:
                engine.accumulate(1, load(part), COUNT)
            loss = engine.step(1, load(shares[-1]), COUNT, 0.1).loss
            engine.settle()
            results[name] = loss, momentum(engine)
    return results


def convs(graph):
    return [node for node in graph.nodes if isinstance(node, g.Conv)]
