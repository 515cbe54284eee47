import numpy as np
import pytest
from helpers import finding, passed, skipped, small_ppo, verdict
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

import rldiag
from rldiag.cases.evaluation import play
from rldiag.cases.training import recall_model
from rldiag.envs import Recall

DROPPED, NOT_RESET, BATCH = "recurrent-state-dropped", "recurrent-state-not-reset", "recurrent-batch-mismatch"


@pytest.fixture(scope="module")
def model():
    return recall_model(env=make_vec_env(Recall, 32)).learn(320)


def unequal():
    return VecMonitor(DummyVecEnv([lambda n=n: Recall(n) for n in (2, 3, 7)]))


def report_on(model, loop):
    with rldiag.watch(model) as recording:
        loop()
    report = rldiag.check(recording)
    assert not report.crashed, report.crashed[0].traceback
    return report


@pytest.mark.parametrize("episodes", [2, 6, 7])
def test_evaluate_policy_is_silent_though_it_stops_tracking_finished_envs(model, episodes):
    report = report_on(model, lambda: evaluate_policy(model, unequal(), episodes))
    assert report.ok and DROPPED in passed(report)


def test_the_stock_callback_is_silent():
    callback = EvalCallback(unequal(), eval_freq=4, n_eval_episodes=6, verbose=0)
    with pytest.warns(UserWarning, match="not of the same type"):
        report = verdict(recall_model(), 320, callback=callback)
    assert report.ok and passed(report) >= {DROPPED, NOT_RESET, BATCH}


@pytest.mark.parametrize(
    ("start", "middle", "codes"),
    [
        (lambda state: (None, None), lambda state: (state, None), set()),
        (lambda state: (state, [True]), lambda state: (state, [False]), set()),
        (lambda state: (None, None), lambda state: ([part.astype(np.float16) for part in state], None), set()),
        (lambda state: (state, None), lambda state: (state, None), {NOT_RESET}),
        (lambda state: (None, None), lambda state: (None, None), {DROPPED}),
        (lambda state: (state, [True]), lambda state: (state, [True]), {DROPPED}),
        (lambda state: (None, None), lambda state: (state[::-1], None), {DROPPED}),
    ],
    ids=["None", "flag", "float16", "never reset", "never passed", "flag stuck", "h and c swapped"],
)
def test_a_loop_over_a_plain_env_that_watch_was_not_told_of(model, start, middle, codes):
    def loop():
        env, state = Recall(), None
        for episode in range(3):
            observation, _ = env.reset(seed=episode)
            for step in range(5):
                action, state = model.predict(observation, *(middle if step else start)(state))
                observation, *_ = env.step(int(action))

    report = report_on(model, loop)
    assert report.codes == codes
    assert {DROPPED, NOT_RESET} - codes <= passed(report)


def test_clearing_every_env_when_one_ends(model):
    def loop():
        env = unequal()
        observations, state, dones = env.reset(), None, np.ones(3, dtype=bool)
        for _ in range(20):
            actions, state = model.predict(observations, state, np.full(3, dones.any()))
            observations, _, dones, _ = env.step(actions)

    assert report_on(model, loop).codes == {DROPPED}


def test_two_envs_in_turn_with_a_second_look_and_repeated_actions(model):
    def loop():
        envs, states = [Recall(9), Recall(9)], [None, None]
        seen = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
        for _ in range(4):
            chosen = [model.predict(seen[i], states[i], deterministic=True) for i in (0, 1)]
            model.predict(seen[0], deterministic=True)
            for i, (action, states[i]) in enumerate(chosen):
                envs[i].step(action)
                seen[i] = envs[i].step(action)[0]

    report = report_on(model, loop)
    assert report.ok and DROPPED in passed(report)


def test_zero_padding_is_silent(model):
    def loop():
        env, state = make_vec_env(Recall), None
        observations, dones = env.reset(), [True]
        for _ in range(12):
            padded = np.concatenate([observations, np.zeros((3, 2), np.float32)])
            actions, state = model.predict(padded, state, np.array([dones[0], False, False, False]))
            observations, _, dones, _ = env.step(actions[:1])

    report = report_on(model, loop)
    assert report.ok and passed(report) >= {DROPPED, NOT_RESET, BATCH}


def test_a_shape_error_is_raised_unchanged_and_named(model):
    def loop():
        _, state = model.predict(np.ones((4, 2), np.float32))
        with pytest.raises(RuntimeError, match="invalid for input"):
            model.predict(np.ones((1, 2), np.float32), state)

    found = finding(report_on(model, loop), BATCH)
    assert "a state for 4 envs comes with 1 observation" in found.message
    assert "RuntimeError" in found.details["effect"]


def test_a_policy_without_memory_is_skipped():
    model = small_ppo(make_vec_env(Recall))
    report = report_on(model, lambda: play(model, make_vec_env(Recall), 12, pass_state=False))
    assert not report.codes and "no recurrent policy" in skipped(report)[DROPPED]
