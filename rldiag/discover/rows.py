"""Observations as rows of numbers, and keys by which equal rows are found wherever a script puts them."""

from typing import Any

import numpy as np

from rldiag.evidence.arrays import Array, Parts

MAX_NUMBERS = 512  # of a row; a wider one is sampled at even intervals
_WEIGHTS = np.random.default_rng(0).integers(2**63, size=MAX_NUMBERS, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


def flat(observations: Parts, rows: int) -> Array:
    """(rows, D) float32, a copy. The parts of a Dict or Tuple follow each other, less any that aren't numbers."""
    parts = [part.reshape(rows, -1) for part in map(np.asarray, observations.values()) if part.dtype.kind in "biuf"]
    return np.concatenate(parts or [np.zeros((rows, 1))], axis=1, dtype=np.float32)


def reduced(rows: Any) -> Any:
    """(B, at most MAX_NUMBERS) of a (B, D) array or tensor."""
    return rows[:, :: -(-rows.shape[1] // MAX_NUMBERS)]


def keys_of(rows: Array) -> Array:
    """(B,) for (B, d) reduced rows. The arithmetic is on integers, so the batch's size can't change a key."""
    bits = (rows.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)
    return ((bits ^ (bits << np.uint64(29))) * _WEIGHTS[: rows.shape[1]]).sum(axis=1)
