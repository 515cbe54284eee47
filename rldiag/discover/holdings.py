"""What a program was seen to hold, and what its networks were seen to say."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rldiag.evidence.arrays import Array, to_numpy


@dataclass(eq=False)
class Held:
    """An array, a tensor, or a list of either or of numbers. Its rows lie along the first axis."""

    name: str
    source: Any

    @cached_property
    def size(self) -> int:
        items = self.source if isinstance(self.source, list) else [self.source]
        return sum(math.prod(getattr(item, "shape", ())) for item in items)

    @cached_property
    def numbers(self) -> Array:
        """(size,)"""
        if not isinstance(self.source, list):
            return widened(self.source).ravel()
        if not hasattr(self.source[0], "shape") and self.size == len(self.source):
            return np.array([float(item) for item in self.source])
        return np.concatenate([widened(item).ravel() for item in self.source])


def widened(value: Any) -> Array:
    """A tensor of floats as a float64 array. The device may have no such dtype, so NumPy does that."""
    array = to_numpy(value)
    return array.astype(np.float64) if array.dtype.kind == "f" and hasattr(value, "detach") else array


@dataclass
class Holdings:
    """All that the running frames hold."""

    arrays: list[Held] = field(default_factory=list)  # the nearest first
    fractions: dict[float, None] = field(default_factory=dict)  # each number that could be a gamma or a lambda


@dataclass(slots=True)
class Batch:
    """A module's input whose rows are observations that an env gave."""

    keys: Array  # (B,)
    entry: Any  # the module
    like: Any  # a tensor of one row, in the shape, dtype and device that it takes


@dataclass(slots=True)
class NetworkOutput:
    """A narrow output, such as a critic's or an actor's."""

    head: tuple[Any, int]  # the module, and the place among what it returned
    clock: int  # of the last env step before it
    version: int  # how many optimiser steps came before it
    batch: Batch | None
    rows: int
    values: Any  # (B,) an array or tensor, if it is one number for each row
    trained: Array | None = None  # (B,) got a gradient
