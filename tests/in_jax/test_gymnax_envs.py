"""check_env on gymnax's envs."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import LogWrapper
from helpers import finding, passed, source_at

import rldiag


@struct.dataclass
class WalkState(environment.EnvState):
    place: jax.Array


@struct.dataclass
class WalkParams(environment.EnvParams):
    stride: float = 0.1
    wind: float = 0.01
    max_steps_in_episode: int = 12


class Walk(environment.Environment):
    """A walk on a line, in a random wind."""

    default_params = WalkParams()

    def __init__(self, fault=""):
        self.fault = fault

    def reset_env(self, key, params):
        place = jax.random.uniform(jax.random.key(0) if self.fault == "own key at reset" else key, (1,))
        return place, WalkState(time=0, place=place)

    def step_env(self, key, state, action, params):
        params = {"defaults": self.default_params, "new ones": WalkParams()}.get(self.fault, params)
        gust = jax.random.normal(jax.random.key(state.time) if self.fault == "own key" else key)
        gust = np.random.normal() if self.fault == "numpy" else gust
        place = jnp.clip(state.place + params.stride * (2 * action - 1) + params.wind * gust, -1, 1)
        return place, WalkState(time=state.time + 1, place=place), place[0], place[0] < -0.5, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0 if self.fault == "narrow" else -1, 1, (1,), jnp.float32)


def check(env):
    report = rldiag.check_env(env, steps=600)
    assert not report.crashed, report.crashed[0].traceback
    return report


@pytest.mark.parametrize("form", [Walk, Walk(), LogWrapper(Walk()), LegacyStepAPIWrapper(Walk())])
def test_a_sound_env_is_ok_in_each_form(form):
    report = check(form)
    assert report.ok and {"key-ignored", "params-ignored", "seed-ignored", "action-ignored"} <= passed(report)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Catch-bsuite", "DeepSea-bsuite"])
def test_gymnaxs_own_are_ok_as_make_returns_them(name):
    assert check(gymnax.make(name)).ok


def test_the_parameters_of_a_pair_are_the_ones_that_are_played():
    assert check((Walk(), WalkParams(stride=0.0))).codes == {"action-ignored"}


@pytest.mark.parametrize(
    ("fault", "code", "method", "cause"),
    [
        ("own key", "key-ignored", "step_env", "a key of its own"),
        ("own key at reset", "key-ignored", "reset_env", "a key of its own"),
        ("numpy", "key-ignored", "step_env", "global generator"),
        ("defaults", "params-ignored", "step_env", "takes stride, wind from the env's own"),
        ("new ones", "params-ignored", "step_env", "nothing reads stride, wind"),
    ],
)
def test_an_ignored_argument_is_named(fault, code, method, cause):
    found = finding(check(Walk(fault)), code)
    assert f"def {method}" in source_at(found.location) and cause in found.details["cause"]


def test_the_other_experiments_run_too():
    assert check(Walk("narrow")).codes == {"obs-out-of-space"}


def test_actions_are_refused():
    with pytest.raises(ValueError, match="a gymnax env declares its own"):
        rldiag.check_env(Walk(), actions=2)


class WalkOfOld(Walk):
    """As before gymnax 1: one flag, which the time limit sets too."""

    default_params = WalkParams(stride=0.4)

    def step_env(self, key, state, action, params):
        place, state, reward, terminated, info = super().step_env(key, state, action, params)
        return place, state, reward, terminated | (state.time >= params.max_steps_in_episode), info

    def step(self, key, state, action, params=None):
        for_step, for_reset = jax.random.split(key)
        place, state, reward, done, info = self.step_env(for_step, state, action, self.default_params)
        fresh = self.reset_env(for_reset, self.default_params)
        return *jax.tree.map(lambda new, old: jnp.where(done, new, old), fresh, (place, state)), reward, done, info


def test_the_two_endings_of_an_env_with_one_flag_are_told_apart():
    """The critic's one weight begins at 1, which is an observation too, and mustn't be taken for the batch."""
    env = WalkOfOld()

    def update(carry, key):
        def act(carry, key):
            actions = jax.random.randint(key, (8,), 0, 2)
            following, state, rewards, dones, _ = jax.vmap(env.step)(jax.random.split(key, 8), carry[1], actions)
            return (following, state), (carry[0], rewards, dones, following)

        weights = carry[0]
        last, (seen, rewards, dones, following) = jax.lax.scan(act, carry[1], jax.random.split(key, 32))
        targets = rewards + 0.9 * (1 - dones) * (following @ weights)
        gradient = jax.grad(lambda weights: jnp.mean((seen @ weights - targets) ** 2))(weights)
        return (weights - 0.1 * gradient, last), None

    with rldiag.watch() as recording:
        keys = jax.random.split(jax.random.key(0), 8)
        jax.lax.scan(update, (jnp.ones(1), jax.vmap(env.reset)(keys)), keys)
    report = rldiag.check(recording)
    assert report.codes == {"truncation-as-termination"} and "termination-bootstrapped" in passed(report)
