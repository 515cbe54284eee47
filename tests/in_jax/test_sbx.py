"""sbx's models get what SB3's do."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from running import run
from with_sbx import make

import rldiag


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC", "TD3", "TQC", "CrossQ"])
def test_a_stock_model_is_ok(name):
    report = run(f"with_sbx {name}").report
    assert report.ok and {"storage", "targets", "update"} <= report.examined, report


def test_a_gamma_that_never_reaches_the_buffer_is_named():
    assert run("with_sbx PPO", "discount-mismatch").report.codes == {"discount-mismatch"}


def test_a_buffer_that_ignores_time_outs_is_named():
    assert run("with_sbx DQN", "truncation-as-termination").report.codes == {"truncation-as-termination"}


def state_of(model):
    held = [value for name, value in sorted(vars(model.policy).items()) if name.endswith(("key", "_state"))]
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves([model.key, *held])]


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_checking_a_model_leaves_its_weights_and_its_keys(name):
    model = make(name)
    before = state_of(model)
    assert rldiag.check(model).ok
    assert rldiag.check_eval(model, gym.make("CartPole-v1", max_episode_steps=20), episodes=4).ok
    assert state_of(model) == before


def test_a_model_that_was_compiled_before_the_watch_is_read_all_the_same():
    twin = make("PPO").learn(128).learn(128)  # Each is seeded as it is made, and shuffles with NumPy's generator.
    model = make("PPO").learn(128)
    with rldiag.watch(model) as recording:
        model.learn(128)
    assert "update" in rldiag.check(recording).examined and state_of(model) == state_of(twin)


def test_a_rehearsal_trains_a_copy():
    model = make("PPO")
    before, report = state_of(model), rldiag.check(rldiag.rehearse(model, 128))
    assert report.ok and "update" in report.examined and state_of(model) == before
