"""Wrappers that keep state of their own come through a probe unharmed, and are judged."""

import pickle
from contextlib import closing
from copy import deepcopy

import gymnasium as gym
import pytest
import torch
from helpers import finding, passed, skipped, small_ppo, verdict
from loop_maker import audited, pole
from sb3_contrib import MaskablePPO
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from worlds import build, env_maker

import rldiag
from rldiag.envs import Gauge
from rldiag.envs.toy import Toy

can_freeze = pytest.mark.skipif(gym.__version__.startswith("0."), reason="this NormalizeObservation has no switch")


def normalised():
    return gym.wrappers.NormalizeObservation(gym.wrappers.NormalizeReward(gym.wrappers.TimeLimit(Gauge(), 10)))


def statistics_of(vector):
    return pickle.dumps([[vars(held) for held in vector.get_attr(name)] for name in ("obs_rms", "return_rms")])


@pytest.mark.filterwarnings("ignore:.*to get variables from other wrappers")
@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
@pytest.mark.parametrize("trained", [0, 64])
def test_gymnasium_s_statistics_do_not_move(kind, trained):
    with closing(kind([normalised] * 2)) as train, closing(kind([normalised])) as test:
        model = small_ppo(train).learn(trained) if trained else small_ppo(train)
        before = statistics_of(train), statistics_of(test)
        assert rldiag.check(model).ok
        assert not rldiag.check_eval(model, test, episodes=2).crashed
        assert (statistics_of(train), statistics_of(test)) == before
        assert verdict(model, reset_num_timesteps=False).ok and statistics_of(train) != before[0]


def reader(kind=DummyVecEnv):
    """Right on every step of Gauge with its statistics, and on every other step without."""
    env = kind([lambda: Monitor(gym.wrappers.NormalizeObservation(gym.wrappers.TimeLimit(Gauge(), 10)))] * 2)
    model = small_ppo(env, policy_kwargs={"net_arch": []}, learning_rate=0).learn(320)
    with torch.no_grad():
        model.policy.action_net.weight[:] = torch.tensor([[0.0], [50.0]])
        model.policy.action_net.bias.zero_()
    return model


@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
def test_an_evaluation_without_the_wrapper(kind):
    model = reader(kind)
    with closing(model.env):
        report = rldiag.check_eval(model, gym.wrappers.TimeLimit(Gauge(), 10), episodes=2)
    assert report.codes == {"norm-stats-missing"} and "obs_rms" in report.findings[0].details["fix"]
    assert report.gap.set_index("change").effect["normalisation"] == -5


@can_freeze
@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
@pytest.mark.parametrize(
    ("copied", "frozen", "codes"),
    [(True, True, set()), (False, True, {"norm-stats-missing"}), (True, False, {"norm-stats-update-in-eval"})],
)
def test_an_evaluation_with_the_wrapper(copied, frozen, codes):
    model, env = reader(), gym.wrappers.NormalizeObservation(gym.wrappers.TimeLimit(Gauge(), 10))
    env.update_running_mean = not frozen
    if copied:
        env.obs_rms = deepcopy(model.env.envs[1].env.obs_rms)
    for report in (rldiag.check_eval(model, env, episodes=2), audited(evaluate_policy, model, env, 2)):
        assert report.codes == codes and {"norm-stats-missing", "norm-stats-update-in-eval"} - codes <= passed(report)


class Arcade(Toy):
    """Three lives of five steps each, told as Atari tells them."""

    def __init__(self):
        super().__init__(0, 20, 2)
        self.ale = self

    def lives(self):
        return 3 - self.steps_taken // 5

    def begin(self):
        self.luck = self.np_random.random()

    def observe(self):
        return [self.steps_taken, self.luck]

    def outcome(self, action):
        return float(action), self.lives() == 0, False


def arcade():
    return make_vec_env(Arcade, 2, seed=0, wrapper_class=EpisodicLifeEnv)


@pytest.mark.parametrize("probe", [rldiag.check, lambda model: rldiag.check_eval(model, arcade(), episodes=2)])
def test_a_model_on_an_env_of_several_lives_trains_on(probe):
    plain = small_ppo(arcade()).learn(64)
    model = small_ppo(arcade())
    assert probe(model).ok
    assert all(map(torch.equal, plain.policy.parameters(), model.learn(64).policy.parameters()))
    assert [report["r"] for report in model.ep_info_buffer] == [report["r"] for report in plain.ep_info_buffer]
    for resets in (False, True):
        assert probe(model).ok and verdict(model, reset_num_timesteps=resets).ok


def test_a_maskable_learner_on_an_env_with_no_masks():
    model = small_ppo(make_vec_env(pole), MaskablePPO)
    assert rldiag.check(model).ok
    assert verdict(model, use_masking=False).ok and rldiag.check(model).ok
    assert rldiag.check_eval(model, pole(), episodes=2).ok


def test_masks_that_a_loaded_model_may_never_have_had(tmp_path):
    build("MaskablePPO").learn(32, use_masking=False).save(tmp_path / "model")
    report = audited(evaluate_policy, MaskablePPO.load(tmp_path / "model"), make_vec_env(env_maker("MaskablePPO")), 2)
    found = finding(report, "mask-lost-in-eval")
    assert found.severity == "warning" and "use_masking=False" in found.details["unless"]


def test_a_model_stopped_early_without_masks_is_not_accused():
    model = build("MaskablePPO")
    model.learn(32, use_masking=False, callback=lambda held, _: held["self"].num_timesteps < 9)
    report = audited(evaluate_policy, model, make_vec_env(env_maker("MaskablePPO")), 2)
    assert report.ok and "mask-lost-in-eval" in skipped(report)
