"""Present an env of another API as a Gymnasium env, so that the same experiments run on it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from rldiag.evidence.env import Layer
from rldiag.instrument.locations import is_users_class
from rldiag.probes.env import kinds
from rldiag.probes.env.policies import plain
from rldiag.probes.env.spaces import Drawn, Listed, space_like
from rldiag.sources.envs import generators
from rldiag.sources.envs.layers import described, own
from rldiag.sources.envs.old_gym import old_gym
from rldiag.sources.envs.shadows import Shadows

BY_RESET, BY_METHOD = "reset(seed=...)", "seed(...)"
Kind = TypeVar("Kind", bound="StandIn")


class StandIn(gym.Env[Any, Any]):
    """It stands for `holders`, the user's layers, the outermost first. All state of an episode is theirs.

    Its `observation_space` and `action_space` are blank unless the env declares them, so that no check passes on a
    space that rldiag made up. The experiments draw their actions from `actions`.
    """

    has_one_flag = False  # so that an ending may be a time limit
    why_unkept = ""  # why its observations may be overwritten, if they may

    def __init__(self, holders: list[Any], actions: gym.Space) -> None:
        self.holders, self.actions = holders, actions
        self.observation_space, self.action_space = gym.Space(), gym.Space()
        self.remarks: list[str] = []
        self.last_observation: Any = None
        self._takes_seed = _takes_seed(holders)
        # Beside a reset that takes the seed, a library's `seed` is a leftover, and may no longer work.
        has_own = any(_defines_seed(layer) and is_users_class(type(layer)) for layer in holders)
        self._seed_method = kinds.first_attribute(holders, "seed") if has_own or not self._takes_seed else None
        self.seeding = BY_RESET if self._takes_seed else BY_METHOD if any(map(_defines_seed, holders)) else ""

    @classmethod
    def named_after(cls: type[Kind], layer: Any) -> type[Kind]:
        """A subclass with the layer's name, whose methods point at the layer's own lines, for the findings."""
        theirs = {name: getattr(type(layer), name, None) for name in ("observation", "action", "reward")}
        members = {name: member for name, member in theirs.items() if callable(member)}
        for name in ("__init__", "reset", "step"):
            members[name] = pointing_at(getattr(type(layer), name, len), getattr(cls, name))
        return type(type(layer).__name__, (cls,), members)

    def attached(self) -> AbstractContextManager[Any]:
        """The experiments run within this."""
        return nullcontext()

    def layer(self, place: int | None, *methods: str) -> Layer:
        """One of the holders, in words. None is the env itself."""
        place = len(self.holders) - 1 if place is None else place
        found = described(self.holders[place], *methods, "reward", "action")
        return Layer(found.name, place < len(self.holders) - 1, found.location)

    @property
    def observed_space(self) -> gym.Space:
        """The declared space; or else, one with the shapes of the last observation."""
        is_blank = type(self.observation_space) is gym.Space
        return space_like(self.last_observation) if is_blank else self.observation_space

    def narrowed(self, action: Any) -> Any:
        """The part of an action from `actions` that the env will get."""
        return action

    def translated(self, action: Any) -> Any:
        """An action from `actions`, as the env takes it."""
        if isinstance(self.actions, Listed):
            return deepcopy(self.actions.choices[int(action)])
        # A learner's is an int, and NumPy's doesn't behave as one: its comparisons can't be subtracted.
        return int(action) if isinstance(action, np.integer) else action

    def as_typed(self, action: Any) -> Any:
        """As a user would type it, to repeat an episode."""
        return plain(self.translated(action))

    def reset_in_words(self, seed: int | None) -> str:
        """The calls that begin an episode from this seed."""
        if seed is None or not self.seeding:
            return "reset()"
        return f"reset(seed={seed})" if self.seeding == BY_RESET else f"seed({seed}) and reset()"

    def evidence(self) -> Iterator[Any]:
        """What it saw of the env that doesn't show in what it returned."""
        if all(hasattr(layer, "__dict__") for layer in self.holders):
            yield from Shadows(self.holders).look()

    def _seeded(self, seed: int | None) -> dict[str, Any]:
        """Give the seed to the env's `seed` method, if it has one. Return the arguments for its `reset`."""
        if isinstance(self.actions, Drawn):
            self.actions.begin(seed)
        if seed is not None and callable(self._seed_method) and kinds.can_take(self._seed_method, seed):
            self._seed_method(seed)
        return {"seed": seed} if self._takes_seed else {}

    def _show_generators(self) -> None:
        """The recorder of episodes looks for an env's generators among its attributes."""
        vars(self).update(self._generators())

    def _generators(self) -> dict[str, Any]:
        held = (getattr(layer, "__dict__", {}).items() for layer in self.holders)
        return {
            f"{place}.{name}": one
            for place, items in enumerate(held)
            for name, one in items
            if generators.is_generator(one)
        }


def pointing_at(theirs: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap our method, so that a finding on it points at the line of the user's method."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return ours(self, *args, **kwargs)

    method.__wrapped__ = theirs  # type: ignore[attr-defined]
    return method


def _takes_seed(layers: list[Any]) -> bool:
    """Whether a seed that is given to the outermost `reset` reaches one that names it."""
    for layer in layers:
        parameters = kinds.parameters(own(layer, "reset"))
        if "seed" in parameters or not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            return "seed" in parameters
    return False


def _defines_seed(layer: Any) -> bool:
    """gym's base classes have a `seed` whether or not the env was written to use it."""
    definer = next((cls for cls in type(layer).__mro__ if "seed" in vars(cls)), None)
    is_own = definer is not None and definer not in old_gym("Env", "Wrapper")
    return is_own and callable(layer.seed) and kinds.can_take(layer.seed, 0)
