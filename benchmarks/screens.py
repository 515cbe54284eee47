"""An env of images that costs nothing to step, and a policy for it that costs next to nothing."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.torch_layers import FlattenExtractor

FLAT = {"net_arch": [], "features_extractor_class": FlattenExtractor}


class Screen(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.steps = 0
        return np.zeros((4, 84, 84), np.uint8), {}

    def step(self, action: Any) -> Any:
        self.steps += 1
        return np.full((4, 84, 84), self.steps, np.uint8), 1.0, False, self.steps == 50, {}
