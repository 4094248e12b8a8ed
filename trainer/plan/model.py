"""All that lasts from one step to the next."""

import copy

import numpy as np

from fusefleet.configs.graph import Graph
from fusefleet.configs.sections.train import AnyOptimizer
from fusefleet.trainer.plan.flow import Flow, with_nested_concats
from fusefleet.trainer.plan.parameters import Parameters
from fusefleet.trainer.plan.solver import Solver
from fusefleet.trainer.plan.statistics import Statistics


class ModelState:
    def __init__(self, graph: Graph, optimizer: AnyOptimizer, training: bool = True, ema: float | None = None) -> None:
        """Unless `training`, nothing learns, so there is no gradient and no solver state."""
        self.graph = graph = with_nested_concats(graph)
        self.flow, self.statistics = Flow(graph, training), Statistics(graph)
        self.parameters = Parameters(graph, self.flow, self.statistics)
        self.solver = Solver(graph, self.parameters, optimizer, ema)

    def resized(self, graph: Graph) -> "ModelState":
        """The same tensors and state, in the graph for images of another size."""
        model = copy.copy(self)
        model.graph = with_nested_concats(graph)
        model.flow = Flow(model.graph, training=True)
        return model

    @property
    def arrays(self) -> list[np.ndarray]:
        solver, statistics = self.solver, self.statistics
        return [
            self.parameters.weights,
            *solver.averages.values(),
            solver.count,
            statistics.running,
            statistics.batches,
        ]
