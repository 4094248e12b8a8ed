"""Runs the tests' kernels in an aarch64 Python under qemu: `make test-aarch64`.

That Python finds out its own CPU, links the code, and runs it on a real pool of threads. The tests, their references
and the compiling stay in this process, where they are many times as fast: the code gets there through the cache.
"""

import contextlib
import dataclasses
import functools
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

from fusefleet.kernels.codegen.target import ISAS
from fusefleet.kernels.microkernels.trial import proven_host
from tests.kernels import harness

ROOT = Path(__file__).parents[2]
CPU = "max,pauth-impdef=on,sve-default-vector-length=32"  # cheap pointer checks, and a Neoverse V1's vectors
START = f"""
import sys, types
sys.modules["fusefleet"] = package = types.ModuleType("fusefleet")
package.__path__ = [{str(ROOT)!r}]
from tests.kernels.aarch64 import serve
serve()
"""


class Emulator:
    """`root` holds the Python and its wheels. qemu looks there first for any path, `/proc/cpuinfo` too."""

    def __init__(self, root):
        self._root, self._process = Path(root).absolute(), None

    def call(self, function, *arguments):
        """What a function returns over there. What it does to the arrays among its arguments is done to ours."""
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        arrays, request = [], io.BytesIO()
        _Packer(request, arrays).dump((function, arguments))
        try:
            pickle.dump(([_bytes_of(array).tobytes() for array in arrays], request.getvalue()), self._process.stdin)
            self._process.stdin.flush()
            result, contents = pickle.load(self._process.stdout)
        except BaseException as error:  # a crash over there, or a timeout here
            self._process.kill()
            error.add_note(f"the emulated Python ended with status {self._process.wait()}")
            raise
        for array, content in zip(arrays, contents, strict=True):
            if array.flags.writeable:
                _bytes_of(array)[:] = np.frombuffer(content, np.uint8)
        if isinstance(result, Exception):
            raise result
        return result

    @functools.cached_property
    def host(self):
        target, notes = self.call(proven_host)
        assert not notes, notes
        return target

    def rig(self, isa, threads, l2_bytes, bounds):
        """A test of another CPU's row gets Arm's: BFMMLA in place of any bf16 unit, and else plain NEON."""
        row = ISAS["neon-bf16" if ISAS[isa].bf16_unit else "neon"]
        target = dataclasses.replace(self.host, isa=row, l2_bytes=l2_bytes, bounds=bounds)
        return EmulatedRig(self, target, threads)

    def close(self):
        if self._process:
            self._process.communicate()

    def _start(self):
        root = self._root
        return subprocess.Popen(
            ["qemu-aarch64", "-cpu", CPU, "-L", root, root / "usr/bin/python3.11", "-s", "-c", START],
            cwd=ROOT,
            env=os.environ | {"PYTHONHOME": f"{root}/usr", "PYTHONPATH": f"{root}/wheels", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )


class EmulatedRig(harness.Rig):
    def __init__(self, emulator, target, threads):
        self._emulator, self.target, self.threads, self._fences = emulator, target, threads, []

    @property
    def pool(self):
        import pytest

        pytest.skip("it needs a pool in this process")

    def _execute(self, kernels, batch):
        compiler = harness.compiler(self.target)
        for kernel in kernels:
            compiler.cache.get(compiler._name(kernel), functools.partial(compiler._object, kernel))
        return self._emulator.call(_execute, self.target, self.threads, kernels, batch)


def _execute(target, threads, kernels, batch):
    with harness.ThreadPool(harness.compiler(target), threads) as pool:
        return harness.Rig(pool)._execute(kernels, batch)


def convolve(x, weights):
    """Through the public operator, which compiles for itself."""
    from fusefleet.kernels import conv

    return conv(x, weights).y


class _Packer(pickle.Pickler):
    """An array goes as its place in the array that owns its memory, so that views still overlap and fences hold."""

    def __init__(self, file, owners):
        super().__init__(file)
        self._owners = owners

    def persistent_id(self, array):
        if not isinstance(array, np.ndarray):
            return None
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if not any(owner is known for known in self._owners):
            self._owners.append(owner)
        number = next(number for number, known in enumerate(self._owners) if known is owner)
        return number, array.shape, array.dtype, array.ctypes.data - owner.ctypes.data, array.strides


def _bytes_of(array):
    return array.ravel("K").view(np.uint8)


def serve():
    """The emulated side."""
    with contextlib.suppress(EOFError):
        while True:
            contents, request = pickle.load(sys.stdin.buffer)
            owners = list(map(bytearray, contents))

            class Unpacker(pickle.Unpickler):
                def persistent_load(self, place, owners=owners):
                    number, shape, dtype, offset, strides = place
                    return np.ndarray(shape, dtype, owners[number], offset, strides)

            function, arguments = Unpacker(io.BytesIO(request)).load()
            try:
                result = function(*arguments)
            except Exception as error:
                result = error
            pickle.dump((result, owners), sys.stdout.buffer)
            sys.stdout.buffer.flush()
