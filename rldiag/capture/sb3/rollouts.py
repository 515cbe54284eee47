"""Put what the env did during an on-policy rollout beside what the rollout buffer holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rldiag.capture.sb3 import critic
from rldiag.capture.sb3.env_tap import Step
from rldiag.evidence.arrays import Array, Parts, as_parts, identical, pick, stack
from rldiag.evidence.rollout import BufferRows, Rollout

# How many final observations are valued twice, alone and in a batch, to measure the critic's rounding.
NOISE_PROBES = 3


class Unreadable(Exception):
    """This learner doesn't keep its rollout in a form that can be compared. The message says how."""


@dataclass(slots=True)
class Forward:
    """One call of an actor-critic policy. Tensors are (N, ...)."""

    actions: torch.Tensor
    values: torch.Tensor
    log_probs: torch.Tensor
    memory: critic.Memory  # the critic's state after the observation
    args: tuple[Any, ...]  # besides the observation: a recurrent state, action masks
    kwargs: dict[str, Any]


@dataclass(slots=True)
class Row:
    acted_on: Parts  # (N, ...)
    first_steps: Array  # (N,)
    step: Step
    forward: Forward | None  # if we saw the policy asked
    reused: bool  # the step returned the array that it had acted on

    @property
    def memory(self) -> critic.Memory:
        return None if self.forward is None else self.forward.memory


@dataclass
class Truth:
    """What the env did, and what the critic makes of the observations that have no row. Arrays are (T, N)."""

    terminated: Array
    truncated: Array
    final_values: Array  # 0 where no episode ended
    values_after: Array  # (N,)
    critic_noise: float
    gamma: float
    gae_lambda: float


def read_forward(output: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Forward | None:
    if not (isinstance(output, tuple) and len(output) >= 3 and all(map(torch.is_tensor, output[:3]))):
        return None
    actions, values, log_probs = (
        (tensor.detach() if tensor.requires_grad else tensor).clone() for tensor in output[:3]
    )
    extras = {name: value for name, value in kwargs.items() if name not in ("obs", "deterministic")}
    return Forward(actions, values, log_probs, getattr(output[-1], "vf", None), args, extras)


def truth_of(model: Any, rows: list[Row]) -> Truth:
    """Call this as the rollout ends, before anything can change the critic."""
    if not hasattr(model.policy, "predict_values"):
        raise Unreadable("the policy has no predict_values, so its critic can't be asked")
    terminated, truncated = endings_of([row.step for row in rows])
    timed_out = truncated & ~terminated
    final_values, noise = np.zeros(terminated.shape), 0.0
    last = rows[-1]
    with critic.untouched(model.policy):
        # One at a time, as SB3 does: another batch size would round differently.
        for place in np.argwhere(timed_out):
            final_values[tuple(place)] = _final_values(model, rows, place[None])[0]
        if terminated.any():
            places = np.argwhere(terminated)
            final_values[terminated] = batch = _final_values(model, rows, places)
            if len(places) > 1:
                alone = [_final_values(model, rows, place[None])[0] for place in places[:NOISE_PROBES]]
                noise = 4 * float(np.nan_to_num(np.abs(batch[:NOISE_PROBES] - alone)).max())
        values_after = critic.values_of(model.policy, last.step.observations, last.memory, last.step.dones)
    return Truth(terminated, truncated, final_values, values_after, noise, model.gamma, model.gae_lambda)


def endings_of(steps: list[Step]) -> tuple[Array, Array]:
    """Terminated and truncated, each (T, N)."""
    dones = np.stack([step.dones for step in steps])
    inner = [(row, env, ending) for row, step in enumerate(steps) for env, ending in step.endings.items()]
    terminated, truncated = np.zeros_like(dones), np.zeros_like(dones)
    # A vector wrapper may add endings of its own. One that hides or moves the envs' endings isn't believed.
    if all(dones[row, env] for row, env, _ in inner):
        for row, env in np.argwhere(dones):
            (truncated if env in steps[row].timeouts else terminated)[row, env] = True
    for row, env, ending in inner:
        terminated[row, env], truncated[row, env] = ending.terminated, ending.truncated
        if ending.terminated and env in steps[row].timeouts:
            terminated[row, env], truncated[row, env] = False, True  # A wrapper knows it for a time limit.
    return terminated, truncated


def _final_values(model: Any, rows: list[Row], places: Array) -> Array:
    """(B,) the critic on the final observations at B (row, env) places."""
    # Where it never reached the learner in a form that the critic reads, the observation before it is the nearest.
    finals = stack([final_observation(rows[row].step, env) or pick(rows[row].acted_on, env) for row, env in places])
    memory = critic.memory_of_envs([rows[row].memory for row, _ in places], places[:, 1].tolist())
    return critic.values_of(model.policy, finals, memory)


def final_observation(step: Step, env: int) -> Parts | None:
    ending = step.endings.get(env)
    if env in step.finals:
        return step.finals[env]
    return ending.observation if ending is not None and ending.reaches_learner_as_is else None


def rollout_of(model: Any, rows: list[Row], truth: Truth, index: int) -> Rollout:
    """Call this last, so that the buffer is read as the update will find it."""
    buffer, shape = model.rollout_buffer, truth.terminated.shape
    stored = {
        name: stored_array(buffer, name, shape).reshape(shape).astype(np.float64)
        for name in ("advantages", "values", "returns", "rewards", "episode_starts")
    }
    values = _values(rows, stored["values"])
    ended = truth.terminated | truth.truncated
    following = np.concatenate([values[1:], truth.values_after[None]])
    return Rollout(
        rewards=np.stack([row.step.rewards for row in rows]).astype(np.float64),
        terminated=truth.terminated,
        truncated=truth.truncated,
        values=values,
        next_values=np.where(ended, truth.final_values, following),
        advantages=stored["advantages"],
        gamma=float(truth.gamma),
        gae_lambda=float(truth.gae_lambda),
        values_after=truth.values_after,
        integer_rewards=np.repeat([[row.step.rewards.dtype.kind in "iu"] for row in rows], shape[1], axis=1),
        critic_noise=truth.critic_noise,
        index=index,
        buffer=_buffer_rows(model, rows, stored, ended),
    )


def _values(rows: list[Row], stored: Array) -> Array:
    """(T, N) what the critic said at each step; what was stored, if the policy was asked in some other way."""
    seen = [row.forward.values for row in rows if row.forward and row.forward.values.numel() == stored.shape[1]]
    if len(seen) < len(rows):
        return stored
    return torch.stack(seen).cpu().double().numpy().reshape(stored.shape)


def _buffer_rows(model: Any, rows: list[Row], stored: dict[str, Array], ended: Array) -> BufferRows | None:
    buffer, shape = model.rollout_buffer, ended.shape
    env_observations = stack([row.acted_on for row in rows])
    env_actions = np.stack([row.step.actions for row in rows])
    try:
        parts = buffer.observations if isinstance(buffer.observations, dict) else {"": buffer.observations}
        observations = {
            key: by_row(np.asarray(parts[key]), shape, buffer).reshape(part.shape)
            for key, part in env_observations.items()
        }
        actions = stored_array(buffer, "actions", shape).reshape(env_actions.shape)
    except (Unreadable, AttributeError, KeyError, TypeError, ValueError):
        return None  # A buffer that compresses or encodes its rows can still have its advantages checked.
    return BufferRows(
        env_observations=env_observations,
        env_actions=env_actions,
        observations=env_observations if identical(observations, env_observations) else as_parts(observations),
        actions=_as_sent(model, actions, env_actions),
        rewards=stored["rewards"],
        flags=stored["episode_starts"].astype(bool),
        values=stored["values"],
        returns=stored["returns"],
        first_steps=np.concatenate([rows[0].first_steps[None], ended[:-1]]),
        returned=stack([row.step.observations for row in rows]) if any(row.reused for row in rows) else None,
    )


def _as_sent(model: Any, stored: Array, received: Array) -> Array:
    """(T, N, ...) stored actions, mapped as the learner maps them for the env."""
    space = model.action_space
    if not isinstance(space, spaces.Box):
        return stored.copy()
    clipped = np.clip(stored, space.low, space.high)
    # RecurrentPPO clips even a squashed action.
    if model.policy.squash_output and not np.array_equal(clipped, received):
        return model.policy.unscale_action(stored)
    return clipped


def stored_array(buffer: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = getattr(buffer, name, None)
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().numpy()
    if not isinstance(array, np.ndarray):
        raise Unreadable(f"the rollout buffer has no array called {name}")
    return by_row(array, shape, buffer)


def by_row(array: Array, shape: tuple[int, ...], buffer: Any) -> Array:
    """(T, N, ...), also once sampling has flattened the array to row env * T + t."""
    steps, envs = shape
    if array.shape[:2] == shape:
        return array
    if getattr(buffer, "generator_ready", False) and len(array) == steps * envs:
        return array.reshape(envs, steps, -1).swapaxes(0, 1)
    raise Unreadable(f"the env took {steps} steps in a rollout for which the buffer has {len(array)} rows")
