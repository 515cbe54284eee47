"""Step a user's env, and leave its statistics, seeds and log files as they were."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from rldiag.capture.sb3.env_tap import vector_layers

COUNTS = ("episode_returns", "episode_lengths", "episode_times", "total_steps", "episode_count")


@contextmanager
def attributes_kept(owner: Any, names: Iterable[str], **meanwhile: Any) -> Iterator[None]:
    """Within the block, the owner works on copies of the named attributes that it has, and on `meanwhile`."""
    held = vars(owner)
    originals = {name: held[name] for name in (*names, *meanwhile) if name in held}
    held.update({name: meanwhile[name] if name in meanwhile else copy(held[name]) for name in originals})
    try:
        yield
    finally:
        held.update(originals)


@contextmanager
def monitors_hushed(monitors: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for monitor in monitors:
            stack.enter_context(attributes_kept(monitor, COUNTS, results_writer=None, allow_early_resets=True))
        yield


def normalisers_of(env: Any) -> list[VecNormalize]:
    return [layer for layer in vector_layers(env) if isinstance(layer, VecNormalize)]


def running_statistics(normaliser: VecNormalize) -> dict[str, Any]:
    """Those of the observations, by part."""
    statistics = vars(normaliser).get("obs_rms", {})
    return statistics if isinstance(statistics, dict) else {"": statistics}


@contextmanager
def vector_state_kept(env: VecEnv) -> Iterator[None]:
    layers = vector_layers(env)
    with ExitStack() as stack:
        stack.enter_context(monitors_hushed(layer for layer in layers if isinstance(layer, VecMonitor)))
        # The seeds that a model gave its env wait there for the first reset.
        stack.enter_context(attributes_kept(layers[-1], ("_seeds", "_options")))
        for normaliser in normalisers_of(env):
            stack.enter_context(attributes_kept(normaliser, ("training", "returns")))
            for statistics in (*running_statistics(normaliser).values(), normaliser.ret_rms):
                stack.enter_context(attributes_kept(statistics, ("mean", "var", "count")))
        yield
