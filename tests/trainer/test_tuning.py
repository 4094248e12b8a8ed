"""What timing a network's convs leaves behind."""

import gc
import weakref

from fusefleet.kernels import tuner
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.trainer.engine import Engine
from tests.trainer.plain import HEAD, conv, make_graph, settings


def test_a_timing_frees_its_memory_without_a_garbage_collection(monkeypatch, tmp_path):
    arrays = []

    def remembered(*arguments):
        arrays.append(weakref.ref(array := allocate(*arguments)))
        return array

    monkeypatch.setenv("FUSEFLEET_CACHE", str(tmp_path))
    monkeypatch.setattr(tuner, "allocate", remembered)
    graph = make_graph({"layers": [conv("a", "conv_bn", relu=True), conv("b", "conv_bn", relu=True), *HEAD]})
    gc.disable()
    try:
        with Engine(graph, settings(reproducible=False)):
            assert arrays and not any(array() is not None for array in arrays)
    finally:
        gc.enable()
