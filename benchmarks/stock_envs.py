"""`check_env` on every registered env that installs: python benchmarks/stock_envs.py

For them all: pip install "gymnasium[box2d,mujoco]" minigrid ale-py opencv-python-headless
"""

import importlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import click
import gymnasium as gym

import rldiag

GAMES = ("Breakout", "Pong", "SpaceInvaders", "MontezumaRevenge", "Seaquest")
Make = Callable[[], Any]


def gymnasiums() -> Iterator[tuple[str, str, Make]]:
    for name, spec in gym.registry.items():
        if str(spec.entry_point).startswith("gymnasium.envs."):
            yield str(spec.entry_point).split(".")[2], name, partial(gym.make, name)


def minigrids(every: int) -> Iterator[tuple[str, str, Make]]:
    wrappers = importlib.import_module("minigrid.wrappers")
    stacks = {
        "": lambda env: env,
        " as an image": wrappers.ImgObsWrapper,
        " flat": wrappers.FlatObsWrapper,
        " in pixels": lambda env: wrappers.ImgObsWrapper(wrappers.RGBImgPartialObsWrapper(env)),
    }
    names = [name for name in gym.registry if name.startswith("MiniGrid-") and "WFC" not in name]
    for place, name in enumerate(names[::every]):
        label, wrap = list(stacks.items())[place % len(stacks)]
        yield "minigrid", name + label, lambda name=name, wrap=wrap: wrap(gym.make(name))


def ataris() -> Iterator[tuple[str, str, Make]]:
    importlib.import_module("ale_py")
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    def preprocessed(game: str) -> Any:
        env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
        return gym.wrappers.FrameStackObservation(env, 4)

    for game in GAMES:
        yield "atari", f"{game}, Gymnasium's wrappers", partial(preprocessed, game)
        yield "atari", f"{game}, SB3's", lambda game=game: VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", 2), 4)


@click.command()
@click.option("--only", default="", help="Check only the families, or the envs, whose name holds this text.")
@click.option("--every", default=1, help="Of MiniGrid's envs, check every so many.")
def main(only: str, every: int) -> None:
    envs = list(gymnasiums())
    for more in (partial(minigrids, every), ataris):
        with suppress(ModuleNotFoundError):
            envs += more()
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    for family, name, make in (env for env in envs if only in env[0] or only in env[1]):
        try:
            make().close()
        except Exception as error:
            print(f"{name}: doesn't install ({type(error).__name__})")
            continue
        began, report = time.perf_counter(), rldiag.check_env(make)
        verdict = "silent" if report.ok else ", ".join(sorted(report.codes)) or "not examined"
        verdicts[family][verdict] += 1
        skips = ", ".join(skip.code for skip in report.skipped if skip.applies)
        print(f"{name}: {verdict}, {time.perf_counter() - began:.1f} s; skipped: {skips or 'nothing'}", flush=True)
        if not report.ok:
            print(*report.findings, *(crash.traceback for crash in report.crashed[:1]), sep="\n", flush=True)
    for family, counts in verdicts.items():
        print(family, dict(counts))


if __name__ == "__main__":
    main()
