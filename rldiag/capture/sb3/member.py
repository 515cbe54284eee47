"""Follow one env of a vector env through its episodes, from below the vector env's own reset."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from rldiag.capture import generators
from rldiag.evidence.arrays import Parts, as_parts, cast_like, identical, same

# Reading an env's attributes and generators costs as much as many steps, so only these episodes are studied.
FIRST_EPISODES, THEN_EVERY = 16, 16
MOST_NUMBERS = 64  # of one attribute
# A wrapper may have its own reason to terminate on a step that is also the last. It won't every time.
LIMITS_TO_BE_SURE = 3


@dataclass(slots=True)
class Ending:
    """An episode's last step as the env itself returned it, and what the reset after it did."""

    terminated: bool
    truncated: bool
    observation: Parts
    paid: tuple[float, ...] = ()
    magnitude: float = 0.0
    draws: str = ""
    limit_hidden: bool = False  # a wrapper passed a time limit on as a termination
    discarded: bool = False
    game_goes_on: bool = False  # a monitor counts on through the reset
    telling: bool = False  # the next episode's first observation is another
    overwritten: Parts | None = None
    wiped: dict[str, tuple[float, float]] | None = None  # if studied; attribute: at the end, after the reset
    reaches_learner_as_is: bool = False  # no vector wrapper changes this env's observations


def layers_of(env: Any) -> list[Any]:
    """The outermost first."""
    inner = vars(env).get("env") if isinstance(env, gym.Wrapper) else None
    return [env, *([] if inner is None else layers_of(inner))]


class Member:
    def __init__(self, env: gym.Env, own_process: bool) -> None:
        self.layers = layers_of(env)
        self.outer, self.core = self.layers[0], self.layers[-1]
        self.limit = next((layer for layer in self.layers if isinstance(layer, gym.wrappers.TimeLimit)), self.core)
        self.monitors = [layer for layer in self.layers if isinstance(layer, Monitor)]
        self.ending: Ending | None = None
        self.lossy: tuple[Parts, Parts] | None = None  # the last observation, and what its space's dtype keeps
        self.cut_in: float = math.inf  # steps
        self.cut_every: float = math.inf
        self._own_process = own_process
        self._narrow = {} if own_process else _narrow_dtypes(env.observation_space)
        self._final: Any = None
        self._followed = self._studied = self._at_limit = False
        self._paid = self._since_report = self._magnitude = 0.0
        self._resets = self._limits = self._hidden_limits = 0
        self._first_states: dict[str, int] = {}
        self._drawn_at_reset: set[str] = set()
        self._first_numbers: dict[str, float] = {}

    def stepped(self, layer: Any, result: tuple[Any, ...]) -> None:
        if layer is self.core:
            reward = float(np.sum(result[1])) if isinstance(result[1], np.ndarray) else float(result[1])
            self._paid += reward
            self._since_report += reward
            self._magnitude += abs(reward)
        if layer is self.limit:
            self._at_limit = bool(result[3] and not result[2])
        if layer is self.outer:
            self.ending = self._end(*result) if result[2] or result[3] else None
            if self._narrow:
                self._look_for_loss(result[0])

    def _end(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Ending:
        ending = Ending(bool(terminated), bool(truncated), as_parts(observation), magnitude=self._magnitude)
        self._final = observation
        if self._at_limit:
            self._limits += 1
            self._hidden_limits += ending.terminated
            if self._hidden_limits == self._limits and (not truncated or self._limits >= LIMITS_TO_BE_SURE):
                ending.terminated, ending.truncated, ending.limit_hidden = False, True, True
        if self._followed:
            # A monitor below a wrapper that ends an episode at each lost life reports the whole game.
            ending.paid = self._paid, self._since_report
        if self._studied:
            now = self._states()
            drawn = self._drawn_at_reset | {
                name
                for name, state in self._first_states.items()
                if now.get(name) != state and (self._own_process or name not in generators.GLOBALS)
            }
            ending.draws = " ".join(str(self._first_states[name]) for name in sorted(drawn))
        if "episode" in info:
            self._since_report = 0.0
        return ending

    def _look_for_loss(self, observation: Any) -> None:
        parts = observation if isinstance(observation, dict) else {"": observation}
        given = {key: np.asarray(parts[key]) for key in self._narrow}
        if any(given[key].dtype != like.dtype for key, like in self._narrow.items()):
            kept = cast_like(given, self._narrow)
            self.lossy = None if same(given, kept) else (as_parts(given), kept)

    def around_reset(self) -> Iterator[None]:
        """Advance this once before the outermost layer resets, and once after."""
        ending, final, self._final = self.ending if self._final is not None else None, self._final, None
        self._resets += 1
        was_studied, self._studied = self._studied, self._resets <= FIRST_EPISODES or self._resets % THEN_EVERY == 0
        held = self._generators() if self._studied else {}
        states = {name: generators.fingerprint(one) for name, one in held.items()}
        counted = [monitor.rewards for monitor in self.monitors]
        last_numbers = _numbers_of(self.layers) if ending is not None and was_studied else {}
        self._paid, self.cut_in = 0.0, self.cut_every
        yield
        numbers = _numbers_of(self.layers) if was_studied or self._studied else {}
        after = self._generators() if self._studied else {}
        self._first_states = {name: generators.fingerprint(one) for name, one in after.items()}
        self._drawn_at_reset = {
            name
            for name, one in after.items()
            if (self._first_states[name] != states[name] if one is held.get(name) else not generators.is_as_seeded(one))
        }
        afresh = [old for old, monitor in zip(counted, self.monitors, strict=True) if monitor.rewards is not old]
        if ending is not None:
            ending.discarded, ending.game_goes_on = any(afresh), bool(self.monitors) and not afresh
            if not identical(now := as_parts(final), ending.observation):
                ending.overwritten = now
            wiped = {
                name: (value, numbers[name])
                for name, value in last_numbers.items()
                if numbers.get(name, value) != value and self._first_numbers.get(name, value) != value
            }
            ending.wiped = wiped if was_studied else None
        if afresh or not self.monitors:
            # A wrapper's reset may take steps of its own, which a monitor below it counts.
            self._since_report = self._paid if afresh and self.monitors[-1].rewards else 0.0
            self._magnitude, self._followed = abs(self._paid), True
        self._first_numbers, self._paid = numbers, 0.0

    def began(self, observation: Any) -> None:
        if self.ending is not None:
            self.ending.telling = not identical(as_parts(observation), self.ending.observation)

    def _generators(self) -> dict[str, Any]:
        return {**generators.held_by(self.layers), **generators.GLOBALS}

    def _states(self) -> dict[str, int]:
        return {name: generators.fingerprint(one) for name, one in self._generators().items()}


def _narrow_dtypes(space: gym.Space) -> Parts:
    """An empty array for each part of the space whose dtype can't hold every float32."""
    parts = space.spaces if isinstance(space, gym.spaces.Dict) else {"": space}
    wide = (None, "float32", "float64")
    return {
        key: np.empty(0, part.dtype) for key, part in parts.items() if getattr(part.dtype, "name", None) not in wide
    }


def _numbers_of(layers: list[Any]) -> dict[str, float]:
    """The numbers that the layers hold, under names such as "account.cash" and "state[2]"."""
    numbers: dict[str, float] = {}
    for layer in reversed(layers):
        if not isinstance(layer, Monitor):
            for name, value in vars(layer).items():
                _collect(name, value, numbers, deeper=not isinstance(value, gym.Env | gym.Space))
    return numbers


def _collect(name: str, value: Any, numbers: dict[str, float], deeper: bool) -> None:
    if isinstance(value, Real | np.bool_):
        numbers[name] = float(value)
    elif isinstance(value, np.ndarray):
        if value.size <= MOST_NUMBERS and value.dtype.kind in "fiub":
            numbers.update((f"{name}[{place}]", float(one)) for place, one in enumerate(value.flat))
    elif isinstance(value, list):
        numbers[f"{name}.length"] = len(value)
    elif deeper and isinstance(inner := getattr(value, "__dict__", value), dict) and len(inner) <= MOST_NUMBERS:
        for key, part in inner.items():
            _collect(f"{name}.{key}", part, numbers, deeper=False)
