"""What recognises a loop's arrays, on plain NumPy arrays with no program behind them."""

import numpy as np
import pytest
from hypothesis import given
from learners import SEEDS, episodes, gae

from rldiag.checks.advantages.search import MistakeCounter
from rldiag.discover import advantages, memory, reset_rows
from rldiag.discover.critics import critics
from rldiag.discover.history import History, steps_since
from rldiag.discover.holdings import Batch, Held, Holdings, NetworkOutput
from rldiag.discover.layouts import layout_like, layouts_for
from rldiag.discover.relations import Grid, relations
from rldiag.discover.rows import MAX_NUMBERS, flat, keys_of, reduced
from rldiag.evidence.steps import Ending, Step

LENGTH = 7


def played(steps=30, envs=2, next_step=False):
    """Episodes of LENGTH steps that terminate. Env e is e steps ahead."""
    rng, history = np.random.default_rng(0), History(0, envs)
    shown, idle = {"": rng.normal(size=(envs, 3))}, np.zeros(envs, bool)
    for clock in range(1, steps + 1):
        returned, ends = {"": rng.normal(size=(envs, 3))}, (clock + np.arange(envs)) % LENGTH == 0
        finals = returned[""] if next_step else rng.normal(size=(envs, 3))
        endings = {env: Ending(True, False, {"": finals[env]}) for env in np.flatnonzero(ends).tolist()}
        rewards = rng.normal(size=envs) * ~idle
        history.add(Step(clock, shown, rng.integers(9, size=envs), returned, rewards, endings, idle, idle, False))
        shown, idle = returned, ends & next_step
    return history, steps_since([history], 0)


def said_of(observations, values, trained=None, head="critic"):
    return NetworkOutput((head, 0), -9, 0, Batch(keys_of(observations), head, None), len(values), values, trained)


def test_a_key_follows_a_row_s_content_whatever_its_dtype_or_batch():
    rows = np.array([[0.0, 1.5], [-0.0, 1.5], [1.5, 0.0]])
    keys = keys_of(rows)
    assert keys[0] == keys[1] != keys[2] and keys_of(rows[2:].astype(np.float32))[0] == keys[2]


def test_parts_are_joined_and_wide_rows_are_sampled():
    parts = {"a": np.ones((2, 2, 2)), "text": np.array(["x", "y"]), "b": np.array([3, 4])}
    assert flat(parts, 2).tolist() == [[1, 1, 1, 1, 3], [1, 1, 1, 1, 4]]
    assert reduced(np.zeros((2, 84 * 84))).shape[1] <= MAX_NUMBERS


def test_a_final_observation_is_kept_apart_from_the_next_episode_s_first():
    _, steps = played()
    assert ((steps.next_observations != steps.following).any(axis=1) == steps.ended).all()
    assert (steps.acted_on[2:] == steps.following[:-2]).all()


def test_a_reset_in_mid_episode_abandons_it():
    history, _ = played(steps=LENGTH - 1)
    history.was_reset({"": np.zeros((2, 3))}, None)
    assert history.steps[-1].abandoned.tolist() == [True, False] and not history.steps[-1].following.any()


def test_an_array_may_lie_by_time_or_by_env():
    _, steps = played(steps=5)
    by_time, by_env = layouts_for(10, steps, [np.arange(10)])
    grid = steps.rewards.reshape(5, 2)
    assert (by_time.of_array(grid.ravel()) == grid).all() and (by_env.of_array(grid.T.ravel()) == grid).all()


def test_an_order_of_its_own_is_read_from_the_observations_unless_it_has_gaps():
    _, steps = played(steps=8)
    keys, order = keys_of(steps.acted_on), np.random.default_rng(0).permutation(16)
    assert (layout_like(keys[order], steps, keys).rows == order).all()
    assert layout_like(np.delete(keys, 6), steps, keys) is None


@given(SEEDS)
@pytest.mark.parametrize("mistakes", [(), ("boundary-ignored",), ("dones-shifted",), ("rewards-shifted",)])
def test_gamma_and_lambda_are_read_whether_or_not_the_array_is_right(mistakes, seed):
    data, last = episodes(seed, 60, 3, ending_rate=0.1)
    ended = data["terminated"] | data["truncated"]
    grid = Grid(data["rewards"].astype(float), data["values"].astype(float), ended, np.zeros_like(ended), True, 0.0)
    (relation,) = relations(gae(data, last, 0.97, 0.6, *mistakes).astype(float), grid, [], False)
    assert (relation.gamma, relation.gae_lambda, relation.proven) == (0.97, 0.6, True)
    assert not relations(np.random.default_rng(seed).normal(size=ended.shape), grid, [0.97, 0.6], True)


@pytest.mark.parametrize(("cuts", "mistakes"), [(True, 0), (False, 1)])
def test_advantages_are_told_from_the_arrays_around_them(cuts, mistakes):
    _, steps = played()
    values, ahead = (rows[:, 0].astype(float) for rows in (steps.acted_on, steps.following))
    alive = ~steps.ended.reshape(-1, 2)
    gains = (steps.rewards + 0.9 * ahead * alive.ravel() - values).reshape(-1, 2)
    for row in reversed(range(len(gains) - 1)):
        gains[row] += 0.9 * 0.5 * gains[row + 1] * (alive[row] | (not cuts))
    others = {"rewards": steps.rewards, "values": values, "noise": np.random.default_rng(1).normal(size=60)}
    holdings = Holdings([Held(name, array) for name, array in {**others, "x": gains}.items()])
    outputs, groups = [said_of(steps.acted_on, values), said_of(steps.following, ahead)], [np.arange(60)]
    found = advantages.candidates(holdings, steps, groups, list(critics(steps, outputs, groups)), 3, [])
    identified = advantages.identify(found, holdings, MistakeCounter().count, True)
    assert (identified.candidate.held.name, identified.mistakes) == ("x", mistakes)
    assert (identified.rollout.gamma, identified.rollout.gae_lambda) == (0.9, 0.5)


def ring_of(steps, rows=40, **changes):
    columns = {"s": steps.acted_on, "a": steps.actions, "r": steps.rewards, "n": steps.next_observations}
    columns = {**columns, "d": steps.terminated.astype(float), **changes}
    return Holdings([Held(name, np.roll(column[-rows:], 11, axis=0)) for name, column in columns.items()])


def test_a_ring_is_found_wherever_it_begins():
    history, steps = played()
    found = memory.find(ring_of(steps), history, before=30)
    flags, _ = memory.terminal_flags(found)
    assert found.taken == {"observations": "s", "next observations": "n", "rewards": "r", "terminal flags": "d"}
    assert (flags == steps.terminated[-40:]).all() and found.indices[0] == 11


@pytest.mark.parametrize(
    ("stored", "scale"),
    [
        (lambda steps: steps.rewards / 100, 0.01),
        (lambda steps: np.where(steps.ended, -10, steps.rewards), 1.0),
        (lambda steps: np.full(60, -7.0), None),
        (lambda steps: np.roll(steps.rewards, 2), None),
    ],
    ids=["scaled", "changed at endings", "constant", "shifted"],
)
def test_rewards_are_read_only_where_they_follow_the_env_s(stored, scale):
    history, steps = played()
    found = memory.find(ring_of(steps, r=stored(steps)), history, before=30)
    assert (found.reward_scale if found.rewards is not None else None) == scale


def test_a_buffer_of_only_the_latest_rollout_is_no_memory():
    history, steps = played()
    assert memory.find(ring_of(steps), history, before=10) is None


@pytest.mark.parametrize("masked", [True, False])
def test_a_reset_row_s_fate_is_read_from_its_gradient(masked):
    _, steps = played(next_step=True)
    output = said_of(steps.acted_on, np.zeros(60), trained=~(steps.only_reset & masked))
    trained, spared = reset_rows.fates(steps, [output], one_rollout=True)
    assert ((spared if masked else trained) == steps.only_reset).all() and not (trained if masked else spared).any()
    assert steps.only_reset.any()
