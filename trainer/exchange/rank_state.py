"""State that differs between the ranks, as a checkpoint holds it: for each tensor, an array of [ranks, ...]."""

from collections.abc import Mapping

import numpy as np

from fusefleet.trainer.plan.parameters import Slot, copies


def by_rank(prefix: str, slots: dict[str, Slot], rows: np.ndarray) -> dict[str, np.ndarray]:
    """`rows` has a flat array from each rank."""
    each = [copies(slots, row) for row in rows]
    return {f"{prefix}/{name}": np.stack([own[name] for own in each]) for name in each[0]}


def rows_of(
    tensors: Mapping[str, np.ndarray], prefix: str, slots: dict[str, Slot], shape: tuple[int, int]
) -> np.ndarray | None:
    """Undoes `by_rank`. None if the tensors are missing, or were stored by another number of ranks."""
    rows = np.zeros(shape, np.float32)
    for name, slot in slots.items():
        if len(stored := tensors.get(f"{prefix}/{name}", ())) != len(rows):
            return None
        for row, own in zip(rows, stored, strict=True):
            slot.view(row)[...] = np.reshape(own, slot.grid)
    return rows
