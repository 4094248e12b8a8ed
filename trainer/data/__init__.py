"""Data sets: opening and checking them, and choosing each step's samples. Only loading needs the compiler."""

from fusefleet.trainer.data.dataset import Dataset, Split
from fusefleet.trainer.data.opening import open_dataset

__all__ = ["Dataset", "Split", "open_dataset"]
