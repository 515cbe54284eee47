from typing import Any

from rldiag.envs.toy import Toy
from rldiag.evidence.arrays import Array


class Trading(Toy):
    """A shop that holds one share through sessions of 3 to 7 steps, whatever the agent does.

    Each step pays the move in the price, which `profit` adds up. The last step's info has it under "profit".
    """

    def __init__(self) -> None:
        super().__init__(0, 1, 1)
        self.profit = 0.0

    def begin(self) -> None:
        self.profit = 0.0

    def observe(self) -> list[float]:
        return [self.steps_taken / 8]

    def outcome(self, action: int) -> tuple[float, bool, bool]:
        move = self._move(self.episode, self.steps_taken)
        self.profit += move
        return move, self.steps_taken >= self.true_length(self.episode), False

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, {"profit": self.profit} if terminated else info

    @staticmethod
    def _move(episode: int, step: int) -> float:
        return (episode * 5 + step * step * 3) % 11 - 4.25

    def true_length(self, episode: int) -> int:
        return 3 + episode * 3 % 5

    def true_profit(self, episode: int) -> float:
        return sum(self._move(episode, step + 1) for step in range(self.true_length(episode)))
