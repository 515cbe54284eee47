"""rldiag.check(model) gives a verdict with no training, and leaves no trace."""

import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import passed, small_ppo, verdict
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize
from worlds import build, env_maker

import rldiag
from rldiag.cases import advantages, replay
from rldiag.cases.editing import edited
from rldiag.cases.training import small_dqn
from rldiag.envs import Counter


def state_of(model, folder):
    buffer = getattr(model, "replay_buffer", None) or model.rollout_buffer
    normaliser = model.get_vec_normalize_env()
    plain = (int, float, bool, type(None))
    held = {
        "parameters": [str(model.get_parameters()), [tensor.numpy() for tensor in model.policy.state_dict().values()]],
        "modes": [module.training for module in model.policy.modules()],
        "counters": {name: value for name, value in vars(model).items() if isinstance(value, plain)},
        "episodes": model.ep_info_buffer,
        "buffer": {name: value for name, value in vars(buffer).items() if isinstance(value, (np.ndarray, *plain))},
        "statistics": [vars(normaliser.obs_rms), vars(normaliser.ret_rms), normaliser.training],
        "files": {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()},
        "pending": dict(model.logger.name_to_value),
        "random": [random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()],
        "exploration": model.action_space.np_random.bit_generator.state,
    }
    return {name: pickle.dumps(value) for name, value in held.items()}


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize(
    ("name", "options"),
    [("PPO", {"use_sde": True}), ("RecurrentPPO", {}), ("DQN", {"target_update_interval": 50}), ("SAC", {})],
)
def test_a_trained_model_comes_back_unchanged_and_learns_on(name, options, tmp_path):
    env = VecMonitor(make_vec_env(env_maker(name), 2, monitor_dir=str(tmp_path)), str(tmp_path / "all"))
    model = build(name, VecNormalize(env), **options)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    before = state_of(model.learn(64), tmp_path)
    report = rldiag.check(model)
    assert report.ok and "env was stepped" in str(report)
    assert [part for part, value in state_of(model, tmp_path).items() if value != before[part]] == []
    assert verdict(model, 64, reset_num_timesteps=False).ok


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "DQN", "SAC", "HER"])
def test_a_new_model_learns_as_it_would_have(name):
    def weights(check):
        model = build(name)
        check(model)
        return model.learn(64).policy.state_dict().values()

    assert all(map(torch.equal, weights(id), weights(rldiag.check)))


@pytest.mark.parametrize("env", [lambda: gym.make("MountainCar-v0"), lambda: Counter(10_000)])
def test_it_cuts_episodes_to_have_time_limits_to_examine(env):
    healthy = rldiag.check(small_ppo(env()))
    assert healthy.ok and "truncation-as-termination" in passed(healthy) and "cut 3 episodes short" in str(healthy)
    broken = edited(PPO, "collect_rollouts", *advantages.COLLECTOR_EDITS["no bootstrap"][1:])
    assert rldiag.check(small_ppo(env(), broken)).codes == {"truncation-as-termination"}
    careless = small_dqn(env(), replay_buffer_kwargs={"handle_timeout_termination": False})
    assert rldiag.check(careless).codes == {"truncation-as-termination"}


def test_it_runs_the_models_own_code():
    code, *edit = replay.STORE_EDITS["replay keeps the reset observation"]
    assert rldiag.check(small_dqn(Counter(), edited(DQN, *edit))).codes == {code}


def test_a_monitor_that_forbids_early_resets():
    model = small_ppo(Monitor(Counter(7), allow_early_resets=False))
    assert rldiag.check(model).ok
    assert verdict(model).ok


def test_a_model_with_no_env(tmp_path):
    small_ppo().save(tmp_path / "model")
    with pytest.raises(ValueError, match="model has no env"):
        rldiag.check(PPO.load(tmp_path / "model"))
