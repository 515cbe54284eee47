"""Toy deterministic envs, small enough to work out by hand. Each carries its exact answer."""

from rldiag.envs.counter import Counter
from rldiag.envs.lock import Lock
from rldiag.envs.recall import Recall
from rldiag.envs.scripted import Scripted

__all__ = ["Counter", "Lock", "Recall", "Scripted"]
