from itertools import product

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rldiag import envs


def play(env, actions, **reset):
    env.reset(**reset)
    steps = []
    for action in actions:
        steps.append(env.step(action))
        if steps[-1][2] or steps[-1][3]:
            break
    return steps


def total(steps):
    return sum(step[1] for step in steps)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", envs.__all__)
def test_gymnasium_accepts_it(name):
    env = getattr(envs, name)()
    check_env(env, skip_render_check=True)
    assert all(step[0] in env.observation_space for _ in range(8) for step in play(env, [0] * 20))


def test_counter():
    steps = play(envs.Counter(), [0] * 9)
    assert [(step[0].item(), step[1], step[2]) for step in steps] == [(2, 0, False), (3, 0, False), (4, 1, True)]
    np.testing.assert_allclose(envs.Counter().true_values(0.9), [0.81, 0.9, 1])


@pytest.mark.parametrize("pays", ["at the end", "at once"])
def test_lock(pays):
    env = envs.Lock(pays=pays)
    returns = {actions: total(play(env, actions)) for actions in product([0, 1], repeat=3)}
    assert returns[env.key] == max(returns.values()) == pytest.approx(env.best_return)
    assert np.mean(list(returns.values())) == pytest.approx(env.chance_return)


def test_scripted():
    env = envs.Scripted(scale=3)
    for episode, (length, ending) in enumerate(env.script * 2):
        steps = play(env, [0] * 20)
        assert (len(steps), *steps[-1][2:4]) == (length, ending != "truncated", ending != "terminated")
        assert total(steps) == pytest.approx(env.true_return(episode))


def test_recall_needs_the_first_observation():
    env = envs.Recall()
    for seed in range(8):
        cue = env.reset(seed=seed)[0][0]
        steps = play(env, [int(cue > 0)] * 5, seed=seed)
        assert total(steps) == env.best_return
        assert not any(step[0][0] for step in steps)
        assert total(play(env, [int(cue < 0)] * 5, seed=seed)) == 0
