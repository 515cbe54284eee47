"""A stock sbx model, named by the first argument. Its switches are mistakes in its settings."""

import sys

import gymnasium as gym
import sbx
from switches import number, on


def make(name):
    env = gym.make("CartPole-v1" if name in ("PPO", "DQN") else "Pendulum-v1", max_episode_steps=20)
    if name == "PPO":
        return sbx.PPO("MlpPolicy", env, n_steps=128, n_epochs=2, ent_coef=0.01, seed=0)
    memory = {"handle_timeout_termination": not on("truncation-as-termination")}
    shared = {"learning_starts": 100, "batch_size": 32, "policy_kwargs": {"net_arch": [16]}, "seed": 0}
    return getattr(sbx, name)("MlpPolicy", env, replay_buffer_kwargs=memory, **shared)


if __name__ == "__main__":
    model = make(sys.argv[1])
    if on("discount-mismatch"):
        model.gamma = 0.9  # too late
    model.learn(number("steps", 256))
    weights = [
        getattr(model.policy, name).params for name in ("actor_state", "qf_state") if hasattr(model.policy, name)
    ]
