"""Reach the envs inside a vector env, in this process or in its workers."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from rldiag.capture import generators
from rldiag.capture.hooks import Hooks, is_
from rldiag.capture.sb3 import stacks
from rldiag.capture.sb3.env_state import attributes_kept, monitors_hushed
from rldiag.capture.sb3.env_tap import vector_layers
from rldiag.capture.sb3.member import Ending, Member
from rldiag.evidence.arrays import Parts


class Members:
    """Those of a vector env that can't be reached: there are none."""

    calls = 0  # steps and resets of the innermost envs, by anyone

    def news(self) -> tuple[dict[int, Ending], dict[int, tuple[Parts, Parts]]]:
        """By env, the endings and the lossy casts of the last step."""
        return {}, {}

    def cut_short(self) -> None:
        """Make the next step of every env reach a time limit."""

    def limit(self) -> int | None:
        """That of a TimeLimit wrapper."""
        return None

    def set_limit(self, steps: float | None) -> None:
        """For the episodes to come, in place of any wrapper's. None puts that back."""

    def describe(self) -> list[stacks.Layer]:
        return []

    def hush(self) -> None:
        """Keep the monitors from counting or writing anything, and the generators from being drawn from."""

    def unhush(self, mid_episode: bool) -> None:
        pass

    def detach(self) -> None:
        pass


def members_of(env: VecEnv) -> Members | None:
    base = vector_layers(env)[-1]
    if base.num_envs != env.num_envs:
        return None
    if isinstance(base, DummyVecEnv):
        return LocalMembers(base.envs, own_process=False)
    return RemoteMembers(base) if isinstance(base, SubprocVecEnv) else None


class LocalMembers(Members):
    def __init__(self, envs: Sequence[gym.Env], own_process: bool) -> None:
        self.members = [Member(env, own_process) for env in envs]
        self._hooks, self._hushed, self._limited = Hooks(), ExitStack(), ExitStack()
        self._error: Exception | None = None
        # A layer is taken out while it is in a call, so that its call of super() isn't seen as another.
        self._stepping = {id(layer): one for one in self.members for layer in (one.outer, one.limit, one.core)}
        self._resetting = {id(one.outer): one for one in self.members}
        for one in self.members:
            self._hooks.on_class_of(one.outer, "reset", self._reset, self._is_outer)
            for layer in (one.outer, one.limit, one.core):
                self._hooks.on_class_of(layer, "step", self._step, self._is_tapped)

    def _is_tapped(self, layer: Any) -> bool:
        return id(layer) in self._stepping

    def _is_outer(self, layer: Any) -> bool:
        return id(layer) in self._resetting

    def _step(self, layer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        member = self._stepping.pop(id(layer))
        try:
            result = step(*args, **kwargs)
        finally:
            self._stepping[id(layer)] = member
        self.calls += 1
        if layer is member.limit:
            member.cut_in -= 1
            if member.cut_in == 0:
                result = (*result[:3], True, result[4])
        try:
            member.stepped(layer, result)
        except Exception as error:
            self._error = error
        return result

    def _reset(self, layer: Any, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        member = self._resetting.pop(id(layer))
        around = member.around_reset()
        self._safely(next, around)
        try:
            result = reset(*args, **kwargs)
        finally:
            self._resetting[id(layer)] = member
        self._safely(next, around, None)
        self._safely(lambda: member.began(result[0]))
        return result

    def _safely(self, function: Callable[..., Any], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            self._error = error

    def news(self) -> tuple[dict[int, Ending], dict[int, tuple[Parts, Parts]]]:
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        endings, casts = {}, {}
        for place, member in enumerate(self.members):
            if member.ending is not None:
                endings[place], member.ending = member.ending, None
            if member.lossy is not None:
                casts[place], member.lossy = member.lossy, None
        return endings, casts

    def cut_short(self) -> None:
        for member in self.members:
            member.cut_in = 1

    def _time_limits(self) -> list[Any]:
        return [one for member in self.members for one in member.layers if isinstance(one, gym.wrappers.TimeLimit)]

    def limit(self) -> int | None:
        return min((one._max_episode_steps for one in self._time_limits()), default=None)

    def set_limit(self, steps: float | None) -> None:
        self._limited.close()
        for member in self.members:
            member.cut_every = math.inf if steps is None else steps
        for wrapper in self._time_limits() if steps is not None else ():
            self._limited.enter_context(attributes_kept(wrapper, (), _max_episode_steps=math.inf))

    def describe(self) -> list[stacks.Layer]:
        return [stacks.described(layer) for layer in self.members[0].layers]

    def hush(self) -> None:
        self._hushed.enter_context(monitors_hushed([one for member in self.members for one in member.monitors]))
        for layer in (layer for member in self.members for layer in member.layers):
            held = {name: one for name, one in vars(layer).items() if isinstance(one, generators.KINDS)}
            self._hushed.enter_context(attributes_kept(layer, (), **deepcopy(held)))

    def unhush(self, mid_episode: bool) -> None:
        self._hushed.close()
        for member in self.members:
            for monitor in member.monitors:
                monitor.needs_reset = not mid_episode

    def detach(self) -> None:
        self._hooks.remove()


class InWorker:
    """Set on a worker's env, and called through `env_method`. An exception there would kill the worker."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, command: str, *args: Any) -> Any:
        try:
            if command == "attach":
                # SB3 hands a method nothing but its arguments; the worker's loop holds the env.
                held = sys._getframe(1).f_locals.values()
                self._env = next(one for one in held if isinstance(one, gym.Env) and self._name in vars(one))
                self._members = LocalMembers([self._env], own_process=True)
                return None
            if command == "detach":
                delattr(self._env, self._name)
            return getattr(self._members, command)(*args)
        except Exception as error:
            return RuntimeError(f"in an env's worker, {type(error).__name__}: {error}")

    def __reduce__(self) -> tuple[Any, ...]:
        return InWorker, (self._name,)


class RemoteMembers(Members):
    def __init__(self, base: SubprocVecEnv) -> None:
        self._base, self._ended = base, np.zeros(base.num_envs, dtype=bool)
        self._name = f"rldiag_tap_{id(self)}"  # Watches may overlap.
        base.set_attr(self._name, InWorker(self._name))
        self._ask("attach")
        self._hooks = Hooks()
        self._hooks.on_class_of(base, "step_wait", self._step_wait, is_(base))

    def _ask(self, *command: Any, indices: list[int] | None = None) -> list[Any]:
        answers = self._base.env_method(self._name, *command, indices=indices)
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def _step_wait(self, base: SubprocVecEnv, step_wait: Callable[[], Any]) -> Any:
        result = step_wait()
        self._ended = np.array(result[2])
        return result

    def news(self) -> tuple[dict[int, Ending], dict[int, tuple[Parts, Parts]]]:
        if not self._ended.any():
            return {}, {}
        places = np.flatnonzero(self._ended).tolist()
        answers = self._ask("news", indices=places)
        return {place: endings[0] for place, (endings, _) in zip(places, answers, strict=True) if endings}, {}

    def cut_short(self) -> None:
        self._ask("cut_short")

    def limit(self) -> int | None:
        return self._ask("limit", indices=[0])[0]

    def set_limit(self, steps: float | None) -> None:
        self._ask("set_limit", steps)

    def describe(self) -> list[stacks.Layer]:
        return self._ask("describe", indices=[0])[0]

    def hush(self) -> None:
        self._ask("hush")

    def unhush(self, mid_episode: bool) -> None:
        self._ask("unhush", mid_episode)

    def detach(self) -> None:
        self._hooks.remove()
        # After Ctrl-C or close() the workers are gone, or owe an answer that isn't ours.
        if not (self._base.closed or self._base.waiting):
            with suppress(EOFError, OSError):
                self._ask("detach")
