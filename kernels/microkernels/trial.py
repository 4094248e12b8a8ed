"""A bf16 unit is used only once the system has granted it and it has got a small product right."""

import ctypes
import functools
import os
from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.target import Target, host
from fusefleet.kernels.microkernels import UNITS
from fusefleet.kernels.microkernels.base import GROUP, Product
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program

_SIDE, _DEPTH = 2 * GROUP, 64
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # from Linux's guide to the x86 extended state


@functools.cache
def proven_host() -> tuple[Target, tuple[str, ...]]:
    """The best target that works here, and a line for the log about each that does not."""
    target, notes = host(), []
    while target.isa.bf16_unit and (fault := _permission_fault(target) or _trial_fault(target)):
        name, target = target.isa.name, target.without_unit()
        notes.append(f"{name} is not used, since {fault}; the kernels are made for {target.isa.name}")
    return target, tuple(notes)


def _permission_fault(target: Target) -> str:
    """Linux gives AMX's registers only to a process that asks."""
    if target.isa.bf16_unit != "amx":
        return ""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    failed = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
    return f"the system denied it ({os.strerror(ctypes.get_errno())})" if failed else ""


def _trial_fault(target: Target) -> str:
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-8, 9, (_SIDE, _DEPTH)).astype(np.float32) for _ in range(2))  # so every sum is exact
    paired = b.reshape(_SIDE, -1, 2).transpose(1, 0, 2)
    halves = (np.ascontiguousarray(one.view(np.uint32) >> 16, np.uint16) for one in (a, paired))
    left, right = (Buffer(half.size, "bf16", half) for half in halves)
    product = np.zeros((_SIDE, _SIDE), np.float32)
    with ThreadPool(Compiler(target), 1) as pool:
        Program(pool, [_Trial(left, right, Buffer.over(product))]).run(1)
    return "" if np.array_equal(product, (a[:, None] * b).sum(axis=2)) else "it got a trial product wrong"


@dataclass(frozen=True)
class _Trial:
    a: Buffer
    b: Buffer
    c: Buffer

    def emit(self, k: Emitter) -> None:
        unit, b = UNITS[k.target.isa.bf16_unit], k[self.b].view("bf16x2")
        product = Product(
            rows=2,
            steps=_DEPTH // unit.depth,
            a=k[self.a].view("bf16x2"),
            a_pitch=_DEPTH // 2,
            a_group=GROUP * _DEPTH // 2,
            a_offset=lambda step: step * (unit.depth // 2),
            b=[b, b + GROUP],
            b_pitch=_SIDE,
            b_step=unit.depth // 2 * _SIDE,
            c=k[self.c],
            c_pitch=_SIDE,
        )
        with unit.session(k):
            unit.multiply(k, product, lambda _: None)
