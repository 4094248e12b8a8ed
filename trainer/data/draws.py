"""Random numbers without state: each is a hash of the seed, its purpose, the epoch and the sample.

So no draw depends on which rank makes it, on the draws before it, or on the release of numpy.
"""

import hashlib

import numpy as np


def draw(seed: int, purpose: str, epoch: int, samples: np.ndarray) -> np.ndarray:
    """One uniform uint64 for each sample: the sample-th output of a SplitMix64 stream. No two samples tie."""
    stream = hashlib.blake2b(f"{seed} {purpose} {epoch}".encode(), digest_size=8).digest()
    x = samples.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(int.from_bytes(stream, "little"))
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(seed: int, purpose: str, epoch: int, samples: np.ndarray, count: int) -> np.ndarray:
    """float64 [count, N]: that many numbers in [0, 1) for each sample."""
    return (draw(seed, purpose, epoch, samples * count + np.arange(count)[:, None]) >> np.uint64(11)) * 2.0**-53


def permutation(seed: int, purpose: str, epoch: int, count: int) -> np.ndarray:
    return np.argsort(draw(seed, purpose, epoch, np.arange(count)))
