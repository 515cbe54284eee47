"""Drive a gymnax env as a Gymnasium one, and trace it to see whether it uses its key and its parameters."""

import dataclasses
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnax.environments.spaces import gymnax_space_to_gym_space
from jax.interpreters.partial_eval import dce_jaxpr

from rldiag.evidence.experiments import KeyUse, ParameterUse
from rldiag.instrument.locations import line_defining
from rldiag.probes.env import kinds
from rldiag.probes.env.interface import Refusal
from rldiag.probes.env.stand_ins import pointing_at
from rldiag.sources.envs import generators
from rldiag.sources.jax.marks import facts_of_step
from rldiag.sources.jax.programs import program_of

TIME_LIMIT = "max_steps_in_episode"  # The base class reads it.
DRAW = "random_bits"  # the primitive behind each of jax.random's functions


class GymnaxEnv(gym.Env[Any, Any]):
    """Keeps a gymnax env's state, and gives it keys that follow from the seed. Its episodes end as Gymnasium's do."""

    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params = env, params
        try:
            self.observation_space = gymnax_space_to_gym_space(env.observation_space(params))
            self.action_space = gymnax_space_to_gym_space(env.action_space(params))
        except NotImplementedError as error:
            raise Refusal(f"{type(env).__name__} must define observation_space and action_space.") from error
        self._reset = jax.jit(lambda seed: env.reset(jax.random.key(seed), params))
        self._step, self._state = jax.jit(self._one_step), None

    def _one_step(self, seed: Any, state: Any, action: Any) -> tuple[Any, ...]:
        given = {"key": jax.random.key(seed), "state": state, "action": action, "params": self._params}
        result = self._env.step(*given.values())
        if len(result) == 6:
            return result[1], result[5].get("final_observation", result[0]), *result[2:5]
        if "final_observation" in result[4]:  # A wrapper has joined the two flags.
            return result[1], result[4]["final_observation"], result[2], result[4]["terminated"], result[4]["truncated"]
        facts = facts_of_step(self._env, result, given)
        return (
            (result[1], result[0], result[2], result[3], False)
            if facts is None
            else (result[1], facts[1], *facts[0][1:4])
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, self._state = self._reset(self._next_seed())
        return self._as_declared(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state, *outcome = self._step(self._next_seed(), self._state, action)
        observation, reward, terminated, truncated = jax.device_get(outcome)
        return self._as_declared(observation), reward.item(), bool(terminated), bool(truncated), {}

    def _next_seed(self) -> Any:
        return self.np_random.integers(2**31, dtype=np.int32)

    def _as_declared(self, observation: Any) -> Any:
        """A state's number as an int, and anything else in NumPy."""
        is_number = isinstance(self.observation_space, gym.spaces.Discrete) and np.ndim(observation) == 0
        return observation.item() if is_number else jax.tree.map(np.array, observation)

    def arguments_used(self) -> Iterator[KeyUse | ParameterUse]:
        """Trace the env's own `reset_env` and `step_env`, and see which of their inputs reach a result."""
        env, key = kinds.gymnax_core(self._env), jax.random.key(0)
        resets = _trace(env, self._params, lambda env, key, params: env.reset_env(key, params))
        state, action = env.reset_env(key, self._params)[1], self.action_space.sample()
        steps = _trace(
            env, self._params, lambda env, key, params, *rest: env.step_env(key, *rest, params)[:4], state, action
        )
        # A step may draw from a key that its reset put into the state.
        keeps_a_key = resets.uses_key and any(map(_may_be_a_key, jax.tree.leaves(state)))
        for name, trace in (("reset_env", resets), ("step_env", steps)):
            has_key = trace.uses_key or (keeps_a_key and trace is steps)
            yield KeyUse(name, trace.draws, has_key, trace.generator, line_defining(env, name))
        fields = [name for name in _fields_of(self._params) if name != TIME_LIMIT]
        unused = [field for field in fields if field not in steps.given | resets.given]
        for name, trace in (("step_env", steps), ("reset_env", resets)):
            own = [field for field in _fields_of(self._params) if field in trace.own - trace.given]
            reads_none = trace is steps and not trace.given - {TIME_LIMIT}
            yield ParameterUse(name, fields, own, unused if reads_none else [], line_defining(env, name))


def stand_in_for(subject: Any) -> GymnaxEnv:
    """Wrap a gymnax env, or the pair that `gymnax.make` returns, as a Gymnasium env with the same class name."""
    env, params = subject if isinstance(subject, tuple) else (subject, subject.default_params)
    core = type(kinds.gymnax_core(env))
    members = {name: pointing_at(getattr(core, f"{name}_env"), getattr(GymnaxEnv, name)) for name in ("reset", "step")}
    return type(core.__name__, (GymnaxEnv,), members)(env, params)


@dataclasses.dataclass
class MethodTrace:
    """What the results of one of an env's methods depend on."""

    uses_key: bool
    given: set[str]  # fields of the parameters that it was passed
    own: set[str]  # fields of those that the env keeps for itself, such as its defaults
    draws: bool  # from jax.random
    generator: str  # the name of a global one that it drew from as it was traced, if any


def _trace(env: Any, params: Any, method: Callable[..., Any], *rest: Any) -> MethodTrace:
    """Trace a method of a copy of the env, whose own parameters are inputs too."""

    def call(key: Any, given: Any, own: Any, *rest: Any) -> Any:
        twin = copy(env)
        twin.__class__ = type(type(env).__name__, (type(env),), {"default_params": own})
        vars(twin).update({name: own for name, held in vars(env).items() if type(held) is type(params)})
        return method(twin, key, given, *rest)

    before = {name: generators.fingerprint(one) for name, one in generators.global_ones().items()}
    jaxpr = jax.make_jaxpr(call)(jax.random.key(0), params, params, *rest).jaxpr
    drawn = [name for name, one in generators.global_ones().items() if generators.fingerprint(one) != before[name]]
    live, (uses_key, *is_used) = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    fields = _fields_of(params, for_each_leaf=True)
    given, own = (
        {name for name, used in zip(fields, is_used[start:], strict=False) if used} for start in (0, len(fields))
    )
    return MethodTrace(uses_key, given, own, DRAW in program_of(live).names, next(iter(drawn), ""))


def _fields_of(params: Any, for_each_leaf: bool = False) -> list[str]:
    """The names of the parameters that JAX traces; or the name that each of their arrays comes under."""
    names = [jax.tree_util.keystr(path[:1], simple=True) for path, _ in jax.tree.leaves_with_path(params)]
    return names if for_each_leaf else list(dict.fromkeys(names))


def _may_be_a_key(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and (jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32)
