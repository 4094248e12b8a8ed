"""The solver's state, and the update that a step leaves pending."""

import math
from collections.abc import Mapping

import numpy as np

from fusefleet.configs.graph import Graph, Weighted
from fusefleet.configs.sections.train import Adam, AdamW, AnyOptimizer, Lamb, Lars, Muon
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.solver import Rule, Setting, Update
from fusefleet.trainer.plan.parameters import Parameters, Slot, copies

AVERAGE = "ema"
_ADAPTIVE = Adam | AdamW | Lamb | Muon
_RAMP = 9  # early in a run, the moving average spans about one part in this many of the steps so far


class Solver:
    def __init__(self, graph: Graph, parameters: Parameters, spec: AnyOptimizer, ema: float | None) -> None:
        self._parameters, self.spec, self._ema = parameters, spec, ema
        self.settings = settings = allocate(len(Setting))
        settings[Setting.DECAY] = spec.weight_decay
        kinds = ("momentum", "variance") if isinstance(spec, _ADAPTIVE) else ("momentum",)
        self.averages = {kind: allocate(parameters.gradient.size) for kind in (*kinds, *[AVERAGE] * bool(ema))}
        matrices = _hidden_matrices(graph, parameters) if isinstance(spec, Muon) else []
        self.directions = {name: Buffer.over(allocate(parameters.gradients[name].size)) for name in matrices}
        self.count = np.zeros(1, np.int64)  # the number of updates, which excludes skipped steps
        if isinstance(spec, _ADAPTIVE):
            rule: Rule = "adam" if isinstance(spec, Adam) else "adamw"
            settings[[Setting.MOMENTUM, Setting.BETA2, Setting.EPS]] = *spec.betas, spec.eps
            settings[[Setting.NEW1, Setting.NEW2]] = [1 - beta for beta in spec.betas]
        elif isinstance(spec, Lars):
            rule, settings[Setting.MOMENTUM] = "lars", spec.momentum
        else:
            rule, settings[Setting.MOMENTUM] = "nesterov" if spec.nesterov else "sgd", spec.momentum
        self._rule = rule
        # Each tensor's factors for the rate and for the decay. LARS and LAMB set the first anew for each update.
        rows = [slot.row for slot in parameters.learning.values()]
        self.multipliers = np.array([(row.lr_mult, row.decay_mult) for row in rows], np.float32).reshape(-1, 2)
        if isinstance(spec, Muon):
            self.multipliers[[row.name not in self.directions for row in rows], 0] *= spec.adamw_share
        self._multipliers = {row.name: own for row, own in zip(rows, self.multipliers, strict=True)}
        self.updates = {
            name: self._update(slot, slot.span, parameters.buffers[name]) for name, slot in parameters.learning.items()
        }

    def updates_within(self, span: slice) -> list[Update]:
        """An update for each tensor's part of a span of the flat arrays."""
        weights = self._parameters.weights
        parts = ((slot, slot.within(span)) for slot in self._parameters.learning.values())
        return [self._update(slot, part, Buffer.over(weights[part])) for slot, part in parts if part.start < part.stop]

    def _update(self, slot: Slot, span: slice, weights: Buffer) -> Update:
        multipliers = self._multipliers[slot.row.name]
        read_only = self.settings.view()  # so that updates need no barrier between them
        read_only.flags.writeable = False
        settings, size, own = map(Buffer.over, (read_only, np.array([weights.size], np.int64), multipliers))
        momentum, variance, average = (
            Buffer.over(self.averages[kind][span]) if kind in self.averages else None
            for kind in ("momentum", "variance", AVERAGE)
        )
        if direction := self.directions.get(slot.row.name):
            return Update("muon", settings, size, own, weights, direction, average=average)
        gradient = Buffer.over(self._parameters.gradient[span])
        return Update(self._rule, settings, size, own, weights, gradient, momentum, variance, average)

    @property
    def is_due(self) -> bool:
        return bool(self.settings[Setting.DUE])

    def make_due(self, rate: float, scale: float) -> None:
        """The next kernels that hold an update will apply it, with the gradient times `scale`."""
        self.count += 1
        with np.errstate(over="ignore"):  # the guard reports it
            self.settings[[Setting.DUE, Setting.RATE, Setting.SCALE]] = 1, rate, scale
        if self._ema:  # the first update is taken whole, so the random start has no share
            self.settings[Setting.AVERAGED] = max(1 - self._ema, _RAMP / (int(self.count[0]) + _RAMP - 1))
        if isinstance(self.spec, _ADAPTIVE):
            first, second = (1 - beta ** int(self.count[0]) for beta in self.spec.betas)
            self.settings[[Setting.DEBIAS1, Setting.DEBIAS2]] = 1 / first, 1 / math.sqrt(second)

    def mark_done(self) -> None:
        self.settings[Setting.DUE] = 0

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Restores the state that `read` gave, or resets it if `tensors` is empty."""
        self.count[0] = tensors.get("updates", 0)
        for kind, flat in self.averages.items():
            for name, slot in self._parameters.learning.items():
                slot.view(flat)[...] = np.reshape(tensors[f"{kind}/{name}"], slot.grid) if tensors else 0

    def read(self) -> dict[str, np.ndarray]:
        averages = {kind: copies(self._parameters.learning, flat) for kind, flat in self.averages.items()}
        tensors = {f"{kind}/{name}": tensor for kind, named in averages.items() for name, tensor in named.items()}
        return tensors | {"updates": np.array(self.count[0])}


def _hidden_matrices(graph: Graph, parameters: Parameters) -> list[str]:
    """The weights that Muon takes: not those that read the images or give the logits, and no depthwise ones."""
    outer = set()
    nearest: dict[str, set[str]] = {}  # for each layer, the last weights on each path to it
    for node in graph.nodes:
        nearest[node.name] = set().union(*(nearest[name] for name in node.inputs))
        if isinstance(node, Weighted):
            outer |= set() if nearest[node.name] else {node.weight}
            nearest[node.name] = {node.weight}
    outer = outer.union(*(nearest[output.node] for output in graph.outputs))
    slots = parameters.learning.items()
    return [name for name, slot in slots if len(slot.grid) > 1 and min(slot.grid[:2]) > 1 and name not in outer]
