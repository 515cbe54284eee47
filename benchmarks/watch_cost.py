"""What watching and checking cost, as ratios to plain training in the same run: python benchmarks/watch_cost.py"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import click
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

import rldiag

OPTIONS: dict[str, Any] = {"seed": 0, "device": "cpu"}
RUNS: dict[str, tuple[Callable[[], Any], int]] = {
    "PPO, CartPole, 8 envs": (lambda: PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=128, **OPTIONS), 8192),
    "PPO, CartPole, 2 subprocesses": (
        lambda: PPO("MlpPolicy", make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv), n_steps=512, **OPTIONS),
        4096,
    ),
    "DQN, CartPole": (lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=50_000, **OPTIONS), 6000),
    "SAC, Pendulum": (lambda: SAC("MlpPolicy", "Pendulum-v1", buffer_size=50_000, **OPTIONS), 400),
}


def timed(build: Callable[[], Any], work: Callable[[Any], Any]) -> tuple[float, list[torch.Tensor]]:
    model = build()
    start = time.perf_counter()
    work(model)
    seconds = time.perf_counter() - start
    model.env.close()
    return seconds, list(model.policy.parameters())


def watched(model: Any, steps: int) -> None:
    with rldiag.watch(model) as recording:
        model.learn(steps)
    assert not rldiag.check(recording).crashed


def compare(name: str, build: Callable[[], Any], plain: Any, ours: Any, pairs: int, same_weights: bool) -> None:
    ratios = []
    for pair in range(pairs):
        # Taking turns at going first keeps a warming or busy machine out of the ratio.
        results = {work: timed(build, work) for work in ((plain, ours) if pair % 2 else (ours, plain))}
        assert not same_weights or all(map(torch.equal, results[plain][1], results[ours][1]))
        ratios.append(results[ours][0] / results[plain][0])
    print(f"{name}: {statistics.median(ratios):.3f} (from {min(ratios):.3f} to {max(ratios):.3f})", flush=True)


@click.command()
@click.option("--pairs", default=7, help="The median is of this many pairs of runs.")
@click.option("--only", default="", help="Run only the rows whose name holds this text.")
def main(pairs: int, only: str) -> None:
    torch.set_num_threads(1)
    watched(PPO("MlpPolicy", "CartPole-v1", n_steps=64), 64)
    for name, (build, steps) in RUNS.items():
        if only in name:
            plain, ours = (lambda model, n=steps: model.learn(n)), (lambda model, n=steps: watched(model, n))
            compare(f"watch, {name}", build, plain, ours, pairs, same_weights=True)
    for envs in (1, 8) if only in "check(model)" else ():
        build = lambda n=envs: PPO("MlpPolicy", make_vec_env("CartPole-v1", n), **OPTIONS)  # noqa: E731
        compare(f"check(model), {envs} envs", build, lambda model: model.learn(1), rldiag.check, 3, same_weights=False)


if __name__ == "__main__":
    main()
