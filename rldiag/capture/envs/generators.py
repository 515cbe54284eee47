"""Random generators: tell whether one was drawn from, and put the global ones back."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

KINDS = (np.random.Generator, np.random.RandomState, random.Random)
GLOBALS: dict[str, Any] = {"numpy": np.random, "python": random}


def held_by(owners: Iterable[Any]) -> dict[str, Any]:
    return {
        f"{depth}.{name}": value
        for depth, owner in enumerate(owners)
        for name, value in vars(owner).items()
        if isinstance(value, KINDS)
    }


def fingerprint(generator: Any) -> int:
    """Equal for equal states, also across processes: it hashes integers only."""
    if hasattr(generator, "getstate"):
        return hash(generator.getstate()[1])
    state = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    return _hash(state)


def _hash(state: Any) -> int:
    if isinstance(state, dict):
        return hash(tuple(_hash(part) for part in state.values()))
    if isinstance(state, np.ndarray):
        return hash(int.from_bytes(state.tobytes(), "big"))
    return hash(state) if isinstance(state, int) else 0


def is_as_seeded(generator: Any) -> bool:
    """Whether nothing is known to have been drawn since it was made."""
    bits: Any = generator.bit_generator if isinstance(generator, np.random.Generator) else None
    return bits is None or bits.seed_seq is None or _hash(type(bits)(bits.seed_seq).state) == _hash(bits.state)


@contextmanager
def global_states_kept() -> Iterator[None]:
    torch, states = sys.modules["torch"], (random.getstate(), np.random.get_state())
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
