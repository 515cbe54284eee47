import numpy as np

from rldiag.envs.toy import Toy
from rldiag.evidence.arrays import Array


class Counter(Toy):
    """Shows 1, 2, 3 whatever the agent does. The last step pays 1 and terminates, showing 4."""

    def __init__(self, length: int = 3) -> None:
        super().__init__(0, length + 1, 1)
        self.length = length

    def observe(self) -> list[float]:
        return [self.steps_taken + 1]

    def outcome(self, action: int) -> tuple[float, bool, bool]:
        last = self.steps_taken >= self.length
        return float(last), last, False

    def true_values(self, gamma: float) -> Array:
        """(length,) the discounted return from each step of an episode."""
        return gamma ** np.arange(self.length)[::-1]
