"""What watching and checking cost, as ratios to plain training in the same run: python benchmarks/watch_cost.py"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch
from pairs import compare
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

import rldiag

OPTIONS: dict[str, Any] = {"seed": 0, "device": "cpu"}
RUNS: dict[str, tuple[Callable[[], Any], int]] = {
    "PPO, CartPole, 8 envs": (lambda: PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=128, **OPTIONS), 32_768),
    "PPO, CartPole, 2 subprocesses": (
        lambda: PPO("MlpPolicy", make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv), n_steps=512, **OPTIONS),
        16_384,
    ),
    "DQN, CartPole": (lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=50_000, **OPTIONS), 20_000),
    "SAC, Pendulum": (lambda: SAC("MlpPolicy", "Pendulum-v1", buffer_size=50_000, **OPTIONS), 400),
}


def timed(build: Callable[[], Any], work: Callable[[Any], Any], weights: set[bytes]) -> float:
    model = build()
    start = time.perf_counter()
    work(model)
    seconds = time.perf_counter() - start
    model.env.close()
    weights.add(model.policy.parameters_to_vector().tobytes())
    return seconds


def watched(model: Any, steps: int) -> None:
    with rldiag.watch(model) as recording:
        model.learn(steps)
    assert not rldiag.check(recording).crashed


@click.command()
@click.option("--pairs", default=7, help="The median is of this many pairs of runs.")
@click.option("--only", default="", help="Run only the rows whose name holds this text.")
def main(pairs: int, only: str) -> None:
    torch.set_num_threads(1)
    watched(PPO("MlpPolicy", "CartPole-v1", n_steps=64), 64)
    for name, (build, steps) in RUNS.items():
        if only in name:
            weights: set[bytes] = set()
            plain = partial(timed, build, lambda model, steps=steps: model.learn(steps), weights)
            compare(f"watch, {name}", plain, partial(timed, build, partial(watched, steps=steps), weights), pairs)
            assert len(weights) == 1, "watching changed the weights"
    for envs in (1, 8) if only in "check(model)" else ():
        build = lambda n=envs: PPO("MlpPolicy", make_vec_env("CartPole-v1", n), **OPTIONS)  # noqa: E731
        plain = partial(timed, build, lambda model: model.learn(1), set())
        compare(f"check(model), {envs} envs", plain, partial(timed, build, rldiag.check, set()), 3)


if __name__ == "__main__":
    main()
