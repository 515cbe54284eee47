from collections.abc import Sequence
from typing import Literal

from rldiag.envs.toy import Toy


class Lock(Toy):
    """Enter a key, one digit (0 or 1) a step. The observation says which digit is next.

    With `pays="at the end"`, the last step pays 1 if every digit was right. With `pays="at once"`, each right
    digit pays its share of 1 on its own step.
    """

    best_return = 1.0

    def __init__(self, key: Sequence[int] = (1, 0, 1), pays: Literal["at the end", "at once"] = "at the end") -> None:
        if pays not in ("at the end", "at once"):
            raise ValueError(f"pays must be 'at the end' or 'at once', but it is {pays!r}.")
        super().__init__(0, 1, len(key))
        self.key, self.pays = tuple(key), pays
        self.chance_return = 0.5 if pays == "at once" else 0.5 ** len(key)
        self._all_right = True

    def begin(self) -> None:
        self._all_right = True

    def observe(self) -> list[float]:
        return [float(place == self.steps_taken) for place in range(len(self.key))]

    def outcome(self, action: int) -> tuple[float, bool, bool]:
        right = action == self.key[self.steps_taken - 1]
        self._all_right &= right
        last = self.steps_taken == len(self.key)
        reward = right / len(self.key) if self.pays == "at once" else float(last and self._all_right)
        return reward, last, False
