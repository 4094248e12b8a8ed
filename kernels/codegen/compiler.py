"""Turns kernels into machine code in this process, through the cache."""

import ctypes
import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from llvmlite import binding

from fusefleet.kernels.codegen import workers
from fusefleet.kernels.codegen.cache import KernelCache, digest, sharing_work
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Kernel, describe
from fusefleet.kernels.codegen.target import Target

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.initialize_native_asmparser()

Progress = Callable[[int, int], None]  # (done, total)


@dataclass(frozen=True)
class Code:
    address: int
    scratch_bytes: int
    fixed_shares: bool  # its result depends on how the work is divided among the threads


class Compiler:
    """Compiles and loads kernels for one target. Loaded code is valid for as long as its compiler lives."""

    def __init__(self, target: Target) -> None:
        self.target, self.cache = target, KernelCache(target)
        self._machine = self._new_machine()
        self._engine: binding.ExecutionEngine | None = None
        self._loaded: dict[str, Code] = {}

    def load(self, kernels: Sequence[Kernel], progress: Progress | None = None, cpus: Sequence[int] = ()) -> list[Code]:
        """Compiles the kernels as needed, and links them. `cpus` are idle CPUs on which workers may help to compile."""
        names = [self._name(kernel) for kernel in kernels]
        missing = {name: kernel for name, kernel in zip(names, kernels, strict=True) if name not in self._loaded}
        for name, code in self._objects(missing, progress, cpus):
            self._link(name, code)
        return [self._loaded[name] for name in names]

    def prepare(self, kernels: Sequence[Kernel], progress: Progress | None, cpus: Sequence[int]) -> None:
        """Compiles the kernels into the cache without loading them. Does nothing if the cache cannot be written."""
        if self.cache.is_writable:
            deque(self._objects({self._name(kernel): kernel for kernel in kernels}, progress, cpus), maxlen=0)

    def _objects(
        self, kernels: dict[str, Kernel], progress: Progress | None, cpus: Sequence[int]
    ) -> Iterator[tuple[str, bytes]]:
        """Processes that want the same kernels at once divide the compiling among themselves."""
        new = [kernel for name, kernel in kernels.items() if name not in self.cache] if cpus else []
        with workers.compiling(self.target, new if new and self.cache.is_writable else (), cpus):
            for done, made in enumerate(
                sharing_work(list(kernels), lambda name, wait: self._cached(name, kernels[name], wait)), 1
            ):
                yield made
                if progress:
                    progress(done, len(kernels))

    def _cached(self, name: str, kernel: Kernel, wait: bool) -> bytes | None:
        return self.cache.get(name, lambda: self._object(kernel), wait)

    def assembly(self, kernel: Kernel) -> str:
        """The kernel's assembly code. The target need not be this CPU."""
        return str(self._machine.emit_assembly(self._module(kernel)))

    def _object(self, kernel: Kernel) -> bytes:
        return bytes(self._machine.emit_object(self._module(kernel)))

    def _module(self, kernel: Kernel) -> binding.ModuleRef:
        k = Emitter(self._name(kernel), self.target, describe(kernel)[1])
        kernel.emit(k)
        module = binding.parse_assembly(str(k.finish()), binding.create_context())
        module.data_layout = str(self._machine.target_data)
        module.verify()
        # The generators unroll, vectorise and hoist for themselves, so a few cheap passes are all that helps.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, binding.create_pass_builder(self._machine, binding.create_pipeline_tuning_options()))
        return module

    def _link(self, name: str, code: bytes) -> None:
        if self._engine is None:
            self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self._new_machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        scratch, fixed = (ctypes.c_int64 * 2).from_address(self._engine.get_global_value_address(f"{name}_needs"))
        self._loaded[name] = Code(self._engine.get_function_address(name), scratch, bool(fixed))

    def _new_machine(self) -> binding.TargetMachine:
        family = binding.Target.from_triple(self.target.triple)
        return family.create_target_machine(self.target.cpu, self.target.features, opt=2, jit=True)

    def _name(self, kernel: Kernel) -> str:
        return f"{type(kernel).__name__}_{digest(f'{describe(kernel)[0]} {self.target.guard}')}"


def work() -> None:
    """The entry point of a worker process that `workers.compiling` starts."""
    gc.set_threshold(50_000)  # as in `cli/main.py`: compiling makes many lasting objects, and little garbage
    target, kernels = workers.assigned()
    compiler = Compiler(target)
    for kernel in kernels:
        compiler._cached(compiler._name(kernel), kernel, wait=False)
