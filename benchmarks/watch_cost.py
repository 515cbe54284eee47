"""What watching and checking cost, as ratios to plain training in the same run: python benchmarks/watch_cost.py"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch
from pairs import compare, compare_at_once
from screens import FLAT, Screen
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

import rldiag

OPTIONS: dict[str, Any] = {"seed": 0, "device": "cpu"}


def ppo(env: Any, envs: int, **options: Any) -> Callable[[], PPO]:
    """Four minibatches and four epochs at any number of envs, so that a slow update hides nothing."""
    settings = {"n_steps": 128, "batch_size": 32 * envs, "n_epochs": 4, **options, **OPTIONS}
    return lambda: PPO("MlpPolicy", make_vec_env(env, envs), **settings)


RUNS: dict[str, tuple[Callable[[], Any], int]] = {
    "PPO, CartPole, 8 envs": (lambda: PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=128, **OPTIONS), 32_768),
    "DQN, CartPole": (lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=50_000, **OPTIONS), 20_000),
    "SAC, Pendulum": (lambda: SAC("MlpPolicy", "Pendulum-v1", buffer_size=50_000, **OPTIONS), 400),
    "PPO, CartPole, 2 subprocesses": (
        lambda: PPO("MlpPolicy", make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv), n_steps=512, **OPTIONS),
        16_384,
    ),
    "light PPO, CartPole, 8 envs": (ppo("CartPole-v1", 8), 40_960),
    "light PPO, CartPole, 160 envs": (ppo("CartPole-v1", 160), 163_840),
    "light PPO, images, 8 envs": (ppo(Screen, 8, policy_kwargs=FLAT), 8_192),
    "light PPO, images, 80 envs": (ppo(Screen, 80, policy_kwargs=FLAT), 20_480),
    "DQN, CartPole, 160 envs": (lambda: DQN("MlpPolicy", make_vec_env("CartPole-v1", 160), **OPTIONS), 160_000),
}


def timed(build: Callable[[], Any], work: Callable[[Any], Any], clock: Callable[[], float]) -> tuple[float, bytes]:
    model = build()
    start = clock()
    work(model)
    seconds = clock() - start
    model.env.close()
    return seconds, model.policy.parameters_to_vector().tobytes()


def in_turns(
    name: str, build: Callable[[], Any], plain: Callable[[Any], Any], ours: Callable[[Any], Any], pairs: int
) -> None:
    compare(name, *(lambda work=work: timed(build, work, time.perf_counter)[0] for work in (plain, ours)), pairs)


def watched(model: Any, steps: int) -> None:
    with rldiag.watch(model) as recording:
        model.learn(steps)
    rldiag.check(recording).raise_if_failed()


@click.command()
@click.option("--pairs", default=3, help="The median is of this many pairs of runs.")
@click.option("--only", default="", help="Run only the rows whose name holds this text.")
def main(pairs: int, only: str) -> None:
    torch.set_num_threads(1)
    watched(PPO("MlpPolicy", "CartPole-v1", n_steps=64), 64)  # Imports aren't timed.
    for name, (build, steps) in RUNS.items():
        works = (lambda model, steps=steps: model.learn(steps)), partial(watched, steps=steps)
        if only in name and "subprocesses" in name:  # Their time is mostly waiting.
            in_turns(f"watch, {name}", build, *works, pairs)
        elif only in name:
            compare_at_once(
                f"watch, {name}", *(partial(timed, build, work, time.process_time) for work in works), pairs
            )
    for envs in (1, 8) if only in "check(model)" else ():
        build = lambda n=envs: PPO("MlpPolicy", make_vec_env("CartPole-v1", n), **OPTIONS)  # noqa: E731
        in_turns(f"check(model), {envs} envs", build, lambda model: model.learn(1), rldiag.check, 3)


if __name__ == "__main__":
    main()
