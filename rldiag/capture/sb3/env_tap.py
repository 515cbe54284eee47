"""See the steps of every env in use: the training env's, and those of any env that the model is tried on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from rldiag.capture.hooks import Hooks
from rldiag.checks.ledger import Ledger
from rldiag.evidence.arrays import Array, Parts, as_parts, pick, same


@dataclass(slots=True)
class Ending:
    """An episode's last step as the env itself returned it, below the vector env."""

    terminated: bool
    truncated: bool
    observation: Parts
    reaches_learner_as_is: bool = False  # no vector wrapper changes this env's observations


@dataclass(slots=True)
class Step:
    """One step of N envs, copied as the caller received it. A plain env has N = 1."""

    actions: Array  # (N, ...) given to the env
    observations: Parts  # (N, ...) returned; where a vector env is done, already the next episode's first
    rewards: Array  # (N,) in the dtype that the caller got
    dones: Array  # (N,)
    timeouts: set[int] = field(default_factory=set)  # the envs whose info said "time limit"
    finals: dict[int, Parts] = field(default_factory=dict)  # by env, the final observation in its info
    endings: dict[int, Ending] = field(default_factory=dict)  # by env; empty if the envs can't be reached


class Listener(Protocol):
    def stepped(self, env: Any, step: Step) -> None: ...
    def was_reset(self, env: Any, observations: Parts) -> None: ...


def innermost(env: VecEnv) -> VecEnv:
    while isinstance(inner := vars(env).get("venv"), VecEnv):
        env = inner
    return env


class EnvTap:
    """Reports each outermost call of `step` or `reset`. The calls that wrappers make inside it are not news."""

    def __init__(self, hooks: Hooks, ledger: Ledger, listener: Listener) -> None:
        self._hooks, self._ledger, self._listener = hooks, ledger, listener
        self._busy = False
        self._members: dict[int, int] = {}  # the id of each env inside the vector env being stepped: its place
        self._endings: dict[int, Ending] = {}
        self.hook_new_classes()

    def hook_new_classes(self) -> None:
        self._hooks.on_family(gym.Env, "step", self._plain_step, self._is_outermost_or_member)
        self._hooks.on_family(gym.Env, "reset", self._plain_reset, self._is_outermost)
        self._hooks.on_family(VecEnv, "step", self._vector_step, self._is_outermost)
        self._hooks.on_family(VecEnv, "reset", self._vector_reset, self._is_outermost)

    def _is_outermost(self, env: Any) -> bool:
        return not self._busy

    def _is_outermost_or_member(self, env: Any) -> bool:
        return not self._busy or id(env) in self._members

    def _call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._busy = True
        try:
            return method(*args, **kwargs)
        finally:
            self._busy, self._members = False, {}

    def _vector_step(self, env: VecEnv, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        base = innermost(env)
        if isinstance(base, DummyVecEnv) and base.num_envs == env.num_envs:
            self._members = {id(member): place for place, member in enumerate(base.envs)}
        self._endings = {}
        actions = _copy_of_action(args, kwargs)
        result = self._call(step, args, kwargs)
        with self._ledger.guarded("recording an env step"):
            observations, rewards, dones, infos = result
            record = Step(actions, as_parts(observations), np.array(rewards), np.array(dones, dtype=bool))
            record.endings = self._endings
            if record.endings or record.dones.any():
                _read_infos(record, infos)
                _compare_layers(record, env, base)
            self._listener.stepped(env, record)
        return result

    def _vector_reset(self, env: VecEnv, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._call(reset, args, kwargs)
        with self._ledger.guarded("recording an env reset"):
            self._listener.was_reset(env, as_parts(result))
        return result

    def _plain_step(self, env: gym.Env, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._busy:
            return self._member_step(env, step, args, kwargs)
        action = _copy_of_action(args, kwargs)
        result = self._call(step, args, kwargs)
        with self._ledger.guarded("recording an env step"):
            observation, reward, *flags, _ = result
            done = np.array([np.any(flags)])
            self._listener.stepped(env, Step(action[None], _batch_of_one(observation), np.ravel(reward), done))
        return result

    def _member_step(self, env: gym.Env, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        place = self._members.pop(id(env))
        try:
            result = step(*args, **kwargs)
        finally:
            self._members[id(env)] = place
        if result[2] or result[3]:
            with self._ledger.guarded("recording an episode's end"):
                self._endings[place] = Ending(bool(result[2]), bool(result[3]), as_parts(result[0]))
        return result

    def _plain_reset(self, env: gym.Env, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._call(reset, args, kwargs)
        if isinstance(result, tuple):
            with self._ledger.guarded("recording an env reset"):
                self._listener.was_reset(env, _batch_of_one(result[0]))
        return result


def _copy_of_action(args: Sequence[Any], kwargs: dict[str, Any]) -> Array:
    action = next(iter([*args, *kwargs.values()]), None)
    return action.copy() if isinstance(action, np.ndarray) else _as_array(action)


def _as_array(action: Any) -> Array:
    try:
        return np.array(action)
    except (TypeError, ValueError, RuntimeError):
        return np.array(None)  # An action that SB3 can't have produced; it will match no prediction.


def _batch_of_one(observation: Any) -> Parts:
    # SB3 has no Tuple spaces, so such an env isn't this model's, and its observations may well be ragged.
    return {} if isinstance(observation, tuple) else pick(as_parts(observation), None)


def _read_infos(step: Step, infos: Sequence[dict[str, Any]]) -> None:
    for env in {*np.flatnonzero(step.dones).tolist(), *step.endings}:
        if infos[env].get("TimeLimit.truncated", False):
            step.timeouts.add(env)
        if (final := infos[env].get("terminal_observation")) is not None:
            step.finals[env] = as_parts(final)


def _compare_layers(step: Step, env: VecEnv, base: VecEnv) -> None:
    if env is base:
        inner = step.observations
    elif step.endings and isinstance(base, DummyVecEnv):
        inner = {key or "": part for key, part in base.buf_obs.items()}
    else:
        return
    for place, ending in step.endings.items():
        ending.reaches_learner_as_is = env is base or same(pick(inner, place), pick(step.observations, place))
