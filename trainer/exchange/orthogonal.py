"""Muon: each hidden matrix's update is made from its whole gradient, before the layer applies it."""

from collections.abc import Sequence

from fusefleet.configs.sections.train import Muon
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.kernel import Kernel
from fusefleet.kernels.muon import Matrix, Momentum, orthogonalised
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.trainer.plan.buckets import Bucket
from fusefleet.trainer.plan.model import ModelState


class OrthogonalUpdates:
    def __init__(self, model: ModelState, pool: ThreadPool, spec: Muon, buckets: Sequence[Bucket]) -> None:
        parameters, solver = model.parameters, model.solver
        kernels: list[Kernel] = []
        self._starts = [0]  # of each bucket's calls
        for bucket in buckets:
            for name in (name for name in bucket.members if name in solver.directions):
                slot, gradient = parameters.learning[name], parameters.gradients[name]
                settings, mean = map(Buffer.over, (solver.settings, solver.averages["momentum"][slot.span]))
                update = Matrix.new(gradient.size // slot.grid[0], slot.grid[0])
                momentum = Momentum(spec.momentum, spec.nesterov, settings, gradient, mean, update)
                kernels += orthogonalised(momentum, spec.ns_steps, solver.directions[name])
            self._starts.append(len(kernels))
        self._program = Program(pool, kernels)

    def prepare(self, bucket: int) -> None:
        self._program.run(0, *self._starts[bucket : bucket + 2])
