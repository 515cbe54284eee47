"""Run a model's own collection code for a moment, with no update, and leave the model as it was."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from rldiag.capture import generators
from rldiag.capture.sb3 import env_state, sampling
from rldiag.capture.sb3.training_env import TrainingEnv
from rldiag.capture.sb3.watcher import Watcher
from rldiag.checks import updates
from rldiag.recording import Recording

# In steps of each env.
ROLLOUT_STEPS = 32
FEWEST_STEPS, MOST_STEPS = 64, 192
CUT_AFTER = (5, 12, 21)
STEPPED = "The model's env was stepped and reset, so an episode in progress is over; a later learn starts a new one"
CUT = "No time limit was reached, so rldiag cut {} episodes short itself"


def record(model: Any) -> Recording:
    if model.env is None:
        raise ValueError("model has no env to run on; load it with env=, or call model.set_env first.")
    recording = Recording()
    twin, mid_episode = _twin(model), model._last_obs is not None
    with policy_kept(model.policy), generators.global_states_kept(), Watcher(twin, recording) as watcher:
        training = watcher.training_env()
        training.members.hush()
        try:
            with env_state.vector_state_kept(model.env), watcher.learning():
                _play(twin, training, recording)
        finally:
            if mid_episode:
                restart(model)
            training.members.unhush(mid_episode)
    recording.ledger.remark(STEPPED)
    recording.ledger.skip([updates.LEARNING_RATE_NEGATIVE], "no update ran; watch a run to its end for this")
    return recording


def _play(twin: Any, training: TrainingEnv, recording: Recording) -> None:
    seen, envs = recording.ledger.seen, twin.env.num_envs
    cuts: list[int] = []

    def on_step(*_: Any) -> bool:
        if seen["steps"] // envs in cuts:
            training.members.cut_short()
        return True

    _, callback = twin._setup_learn(10**9, on_step)
    callback.on_training_start({}, {})
    collect = _collector(twin, callback)

    def play_until(steps: int, enough: Callable[[], Any] = bool) -> None:
        while (before := seen["steps"]) < steps * envs and not enough():
            collect()
            if seen["steps"] == before:
                return

    play_until(FEWEST_STEPS)
    play_until(MOST_STEPS, lambda: seen["terminations"] and seen["truncations"])
    if not seen["truncations"] and training.reachable:
        cuts += [seen["steps"] // envs + steps for steps in CUT_AFTER]
        play_until(cuts[-1] + 3)
        recording.ledger.remark(CUT.format(seen["truncations"]))


def _collector(twin: Any, callback: Any) -> Callable[[], Any]:
    if getattr(twin, "rollout_buffer", None) is not None:
        return lambda: twin.collect_rollouts(twin.env, callback, twin.rollout_buffer, n_rollout_steps=twin.n_steps)
    if getattr(twin, "replay_buffer", None) is not None:
        return lambda: twin.collect_rollouts(
            twin.env,
            callback=callback,
            train_freq=TrainFreq(ROLLOUT_STEPS, TrainFrequencyUnit.STEP),
            replay_buffer=twin.replay_buffer,
            action_noise=twin.action_noise,
            learning_starts=ROLLOUT_STEPS * twin.env.num_envs,
        )

    def without_a_buffer() -> None:
        callback.on_rollout_start()
        for _ in range(ROLLOUT_STEPS):
            twin._last_obs = twin.env.step(twin.predict(twin._last_obs)[0])[0]
            twin.num_timesteps += twin.env.num_envs
            callback.on_step()
        callback.on_rollout_end()

    return without_a_buffer


def _twin(model: Any) -> Any:
    """It shares the model's policy and env, and has counters, buffers and a silent logger of its own."""
    twin = copy(model)
    for name, value in vars(model).items():
        if type(value) in (list, set) or name in ("action_noise", "action_space"):
            setattr(twin, name, copy(value) if isinstance(value, list | set) else deepcopy(value))
    twin.set_logger(Logger(None, []))
    if (buffer := getattr(model, "rollout_buffer", None)) is not None:
        twin.n_steps = min(model.n_steps, ROLLOUT_STEPS)
        twin.rollout_buffer = _emptied(buffer, twin.n_steps)
        if hasattr(buffer, "hidden_state_shape"):
            twin.rollout_buffer.hidden_state_shape = (twin.n_steps, *buffer.hidden_state_shape[1:])
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        twin.replay_buffer = _emptied(buffer, min(buffer.buffer_size, MOST_STEPS + 2 * ROLLOUT_STEPS))
    return twin


def _emptied(buffer: Any, rows: int) -> Any:
    def blank(array: Any) -> Any:
        if torch.is_tensor(array):
            return array.new_zeros((rows, *array.shape[1:]))
        return np.full((rows, *array.shape[1:]), None if array.dtype == object else 0, array.dtype)

    fresh = sampling.reshaped(buffer, blank, buffer_size=rows, pos=0, full=False)
    for name, value in vars(buffer).items():
        if vars(fresh)[name] is value and name != "env":  # HER's is the training env.
            setattr(fresh, name, deepcopy(value))
    if hasattr(fresh, "_current_ep_start"):
        fresh._current_ep_start[:] = 0
    return fresh


def restart(model: Any) -> None:
    """Begin new episodes, under the statistics that the model had, and tell the model so."""
    with ExitStack() as stack:
        for normaliser in env_state.normalisers_of(model.env):
            stack.enter_context(env_state.attributes_kept(normaliser, (), training=False))
        model._last_obs = model.env.reset()
    model._last_episode_starts = np.ones(model.env.num_envs, dtype=bool)
    if (normaliser := model.get_vec_normalize_env()) is not None:
        model._last_original_obs = normaliser.get_original_obs()


@contextmanager
def policy_kept(policy: Any) -> Iterator[None]:
    """Collecting moves DQN's target network, draws gSDE's noise, and switches modes."""
    tensors = [(tensor, tensor.detach().clone()) for tensor in (*policy.parameters(), *policy.buffers())]
    with ExitStack() as stack:
        for module in policy.modules():
            stack.enter_context(env_state.attributes_kept(module, ["training"]))
            for held in vars(module).values():
                if isinstance(held, Distribution):
                    stack.callback(vars(held).update, dict(vars(held)))
        try:
            yield
        finally:
            for tensor, before in tensors:
                tensor.data.copy_(before)
