"""The memory that a recording holds as a run goes on: python benchmarks/watch_memory.py"""

import pickle
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor

import rldiag


class Screen(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.steps = 0
        return np.zeros((4, 84, 84), np.uint8), {}

    def step(self, action: Any) -> Any:
        self.steps += 1
        return np.full((4, 84, 84), self.steps, np.uint8), 1.0, False, self.steps == 50, {}


def follow(name: str, model: Any, steps: int) -> None:
    sizes = []
    with rldiag.watch(model) as recording:
        for _ in range(4):
            model.learn(steps // 4, reset_num_timesteps=False)
            recording.catch_up()
            resident = psutil.Process().memory_info().rss / 2**20
            sizes.append(f"{len(pickle.dumps(recording)) / 2**20:.1f} ({resident:.0f})")
    rldiag.check(recording).raise_if_failed()
    print(
        f"{name}, {steps:,} steps. MB held (and by the whole process) at each quarter: {', '.join(sizes)}", flush=True
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    quick: dict[str, Any] = {"n_steps": 64, "n_epochs": 1, "device": "cpu"}
    flat = {"net_arch": [], "features_extractor_class": FlattenExtractor}
    follow("PPO, CartPole", PPO("MlpPolicy", make_vec_env("CartPole-v1", 64), batch_size=4096, **quick), 1_000_000)
    follow("PPO, 84×84×4", PPO("MlpPolicy", make_vec_env(Screen, 4), policy_kwargs=flat, **quick), 20_000)
    replay: dict[str, Any] = {"buffer_size": 2000, "train_freq": 256, "policy_kwargs": flat, "device": "cpu"}
    follow("DQN, 84×84×4", DQN("MlpPolicy", Screen(), **replay), 20_000)
