"""See the steps of every env in use: the training env's, and those of any env that the model is tried on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from rldiag.capture.hooks import Gate, Hooks
from rldiag.capture.sb3.member import Ending
from rldiag.checks.ledger import Ledger
from rldiag.evidence.arrays import Array, Parts, as_parts, pick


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

    def read_info(self, env: int, info: dict[str, Any]) -> None:
        if info.get("TimeLimit.truncated", False):
            self.timeouts.add(env)
        if (final := info.get("terminal_observation")) is not None:
            self.finals[env] = as_parts(final)


class Listener(Protocol):
    def about_to_use(self, env: Any, steps: bool) -> None: ...
    def stepped(self, env: Any, step: Step, result: tuple[Any, ...]) -> None: ...
    def was_reset(self, env: Any, observations: Parts, result: Any) -> None: ...


def vector_layers(env: Any) -> list[Any]:
    """The outermost first."""
    inner = vars(env).get("venv")
    return [env, *(vector_layers(inner) if isinstance(inner, VecEnv) else [])]


class EnvTap:
    """Reports each outermost call of `step` or `reset`. The calls that wrappers make inside it are not news."""

    def __init__(self, hooks: Hooks, ledger: Ledger, listener: Listener) -> None:
        self._hooks, self._ledger, self._listener = hooks, ledger, listener
        self._gate = Gate()
        self.hook_new_classes()

    def hook_new_classes(self) -> None:
        self._hooks.on_family(gym.Env, "step", self._plain_step, self._gate.is_open)
        self._hooks.on_family(gym.Env, "reset", self._plain_reset, self._gate.is_open)
        self._hooks.on_family(VecEnv, "step", self._vector_step, self._gate.is_open)
        self._hooks.on_family(VecEnv, "reset", self._vector_reset, self._gate.is_open)

    def _vector_step(self, env: VecEnv, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._ledger.guarded("recording an env step"):
            self._listener.about_to_use(env, steps=True)
        actions = _copy_of_action(args, kwargs)
        result = self._gate.call(step, args, kwargs)
        with self._ledger.guarded("recording an env step"):
            observations, rewards, dones, infos = result
            record = Step(actions, as_parts(observations), np.array(rewards), np.array(dones, dtype=bool))
            for place in record.dones.nonzero()[0].tolist():
                record.read_info(place, infos[place])
            self._listener.stepped(env, record, result)
        return result

    def _vector_reset(self, env: VecEnv, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._ledger.guarded("recording an env reset"):
            self._listener.about_to_use(env, steps=False)
        result = self._gate.call(reset, args, kwargs)
        with self._ledger.guarded("recording an env reset"):
            self._listener.was_reset(env, as_parts(result), result)
        return result

    def _plain_step(self, env: gym.Env, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action = _copy_of_action(args, kwargs)
        result = self._gate.call(step, args, kwargs)
        with self._ledger.guarded("recording an env step"):
            observation, reward, *flags, _ = result
            done = np.array([np.any(flags)])
            self._listener.stepped(env, Step(action[None], _batch_of_one(observation), np.ravel(reward), done), result)
        return result

    def _plain_reset(self, env: gym.Env, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._gate.call(reset, args, kwargs)
        if isinstance(result, tuple):
            with self._ledger.guarded("recording an env reset"):
                self._listener.was_reset(env, _batch_of_one(result[0]), result[0])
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
