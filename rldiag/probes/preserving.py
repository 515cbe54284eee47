"""Run a user's model and env, and leave their weights, statistics, seeds and log files as they were."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import gymnasium as gym
import numpy as np

from rldiag.sources.envs.layers import layers_of, running_statistics, sb3

QUEUES = ("return_queue", "length_queue", "time_queue", "episode_count")
COUNTS = ("episode_returns", "episode_lengths", "episode_times", "total_steps", "episode_count")


@contextmanager
def attributes_kept(owner: Any, names: Iterable[str], **meanwhile: Any) -> Iterator[None]:
    """Put attributes back after the block. Within it, those in `names` are copies, and `meanwhile` sets the others."""
    held = vars(owner)
    originals = {name: held[name] for name in (*names, *meanwhile) if name in held}
    held.update({name: meanwhile[name] if name in meanwhile else copy(held[name]) for name in originals})
    try:
        yield
    finally:
        held.update(originals)


@contextmanager
def statistics_kept(layers: Iterable[Any], frozen: bool = False) -> Iterator[None]:
    """Put back the wrappers' running statistics of observations and rewards. `frozen` also stops them learning."""
    with ExitStack() as stack:
        for layer in filter(running_statistics, layers):
            sums = [name for name, value in vars(layer).items() if isinstance(value, float | np.ndarray)]
            stack.enter_context(attributes_kept(layer, [name for name in sums if not name.startswith("old_")]))
            for statistics in running_statistics(layer):
                stack.enter_context(attributes_kept(statistics, ("mean", "var", "count")))
                if frozen and "update" not in vars(statistics):  # Not every wrapper has a switch for this.
                    statistics.update = _ignore
                    stack.callback(delattr, statistics, "update")
        yield


def _ignore(*observations: Any) -> None:
    pass


@contextmanager
def monitors_hushed(layers: Iterable[Any]) -> Iterator[None]:
    """Keep the monitors of plain envs from writing within the block, and put their counts back after it."""
    with ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, sb3("monitor.Monitor")):
                stack.enter_context(attributes_kept(layer, COUNTS, results_writer=None, allow_early_resets=True))
            elif isinstance(layer, gym.wrappers.RecordEpisodeStatistics):
                stack.enter_context(attributes_kept(layer, QUEUES))
        yield


@contextmanager
def vector_state_kept(env: Any) -> Iterator[None]:
    """Put back what a vector env's own layers hold: statistics, a VecMonitor's counts, and seeds not yet used."""
    layers = layers_of(env)
    with statistics_kept(layers), ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, sb3("vec_env.VecMonitor")):
                stack.enter_context(attributes_kept(layer, COUNTS, results_writer=None))
            # The seeds that a model gave its env wait there for the first reset.
            stack.enter_context(attributes_kept(layer, ("_seeds", "_options", "training")))
        yield


@contextmanager
def policy_kept(policy: Any) -> Iterator[None]:
    """Put back a policy's weights, modes and distributions after the block.

    Collecting alone changes them: it updates DQN's target network, draws gSDE's noise, and switches to eval mode.
    """
    tensors = [(tensor, tensor.detach().clone()) for tensor in (*policy.parameters(), *policy.buffers())]
    with ExitStack() as stack:
        stack.callback(vars(policy).update, dict(vars(policy)))  # sbx replaces its weights and its PRNG keys.
        for module in policy.modules():
            stack.enter_context(attributes_kept(module, ["training"]))
            for held in vars(module).values():
                if isinstance(held, sb3("distributions.Distribution")):
                    stack.callback(vars(held).update, dict(vars(held)))
        try:
            yield
        finally:
            for tensor, before in tensors:
                tensor.data.copy_(before)
