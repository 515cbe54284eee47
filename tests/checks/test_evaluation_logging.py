import pytest
from helpers import Calls, finding, passed, skipped, small_ppo, verdict
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import rldiag
from rldiag.cases.editing import edited
from rldiag.envs import Counter

BOTH = {"eval-step-drift", "eval-not-logged"}
NoDump = edited(EvalCallback, "_on_step", "self.logger.dump(self.num_timesteps)", "pass")


def dqn():
    """Dumps at steps 12, 24, 36 and so on."""
    return DQN("MlpPolicy", Counter(), learning_starts=999, buffer_size=99, seed=0)


def evaluator(kind, every, **options):
    return kind(make_vec_env(Counter), eval_freq=every, n_eval_episodes=1, verbose=0, **options)


def by_hand(every, dump, how="record"):
    def step(callback):
        if callback.num_timesteps % every == 0:
            env = Counter()
            env.step(callback.model.predict(env.reset()[0])[0])
            getattr(callback.logger, how)("my score", 1.0)
            if dump:
                callback.logger.dump(callback.num_timesteps)

    return Calls(step)


def test_each_evaluation_gets_its_exact_fate():
    report = verdict(dqn(), 40, callback=evaluator(NoDump, 5))
    moved, lost = (finding(report, code).evidence for code in ("eval-step-drift", "eval-not-logged"))
    assert list(zip(moved.step, moved.written_step, strict=True)) == [(10, 12), (20, 24), (35, 36)]
    assert list(lost.step) == [5, 15, 25, 30, 40]
    assert list(lost.fate) == ["overwritten"] * 4 + ["never written"]


def test_ppo_loses_the_evaluation_that_stopped_it():
    stop = StopTrainingOnRewardThreshold(1.0)
    report = verdict(small_ppo(make_vec_env(Counter, 2)), callback=evaluator(NoDump, 16, callback_on_new_best=stop))
    assert report.codes == {"eval-not-logged"}


def test_no_dump_is_harmless_when_the_algorithm_dumps_at_that_step():
    assert passed(verdict(small_ppo(make_vec_env(Counter, 2)), callback=evaluator(NoDump, 16))) >= BOTH


@pytest.mark.parametrize("how", ["record", "record_mean"])
def test_an_evaluation_is_known_by_what_it_does(how):
    assert verdict(dqn(), 40, callback=by_hand(10, dump=False, how=how)).codes == BOTH
    report = verdict(dqn(), 40, callback=by_hand(10, dump=True, how=how))
    assert report.ok and passed(report) >= BOTH


def test_other_callbacks_values_are_not_evaluations():
    other = Calls(lambda callback: callback.logger.record_mean("eval/lookalike", 1.0))
    report = verdict(dqn(), 40, callback=[evaluator(EvalCallback, 10), other])
    assert report.ok and passed(report) >= BOTH
    assert skipped(verdict(dqn(), 40, callback=other)).keys() >= BOTH


def test_a_value_recorded_after_the_stock_callbacks_dump_drifts():
    after = Calls(lambda callback: callback.logger.record("extra", 2.0))
    report = verdict(dqn(), 36, callback=evaluator(EvalCallback, 10, callback_after_eval=after))
    assert set(finding(report, "eval-step-drift").evidence.key) == {"extra"}


@pytest.mark.parametrize("dump", [True, False])
def test_evaluating_between_calls_of_learn(dump):
    model = small_ppo(make_vec_env(Counter, 2))
    with rldiag.watch(model) as recording:
        for _ in range(2):
            model.learn(32, reset_num_timesteps=False)
            model.logger.record("score", evaluate_policy(model, make_vec_env(Counter), 2)[0])
            if dump:
                model.logger.dump(model.num_timesteps)
    assert rldiag.check(recording).codes == (set() if dump else {"eval-not-logged"})
    assert [one.step for one in recording.evaluations] == [32, 64]
