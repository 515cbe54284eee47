"""What the toy envs share."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rldiag.evidence.arrays import Array


class Toy(gym.Env[Array, Any]):
    """An env with two actions that counts its episodes and steps. A seeded reset starts the count again."""

    def __init__(self, low: float, high: float, size: int) -> None:
        self.observation_space = spaces.Box(low, high, (size,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.episode = -1
        self.steps_taken = 0

    def observe(self) -> list[float]:
        raise NotImplementedError

    def outcome(self, action: int) -> tuple[float, bool, bool]:
        """The reward, terminated and truncated of the step that `steps_taken` has just counted."""
        raise NotImplementedError

    def begin(self) -> None:
        """Set up an episode."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.episode = self.episode + 1 if seed is None else 0
        self.steps_taken = 0
        self.begin()
        return np.array(self.observe(), dtype=np.float32), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self.steps_taken += 1
        reward, terminated, truncated = self.outcome(int(np.asarray(action).item()))
        return np.array(self.observe(), dtype=np.float32), reward, terminated, truncated, {}
