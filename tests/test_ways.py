"""docs/ways.md ticks a code exactly where that way in judges it: passes it, or finds it, in one of these runs."""

from functools import partial
from importlib import import_module

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import Calls, passed, small_ppo, ticks, verdict
from loop_maker import audited, fit_values, floats, pole, same_step
from running import run
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch.utils.tensorboard import SummaryWriter

import rldiag
from rldiag.cases.catalog import CASES
from rldiag.cases.training import recall_model, small_dqn
from rldiag.envs import Nim, Recall, Scripted

HAS_N_STEPS = hasattr(buffers, "NStepReplayBuffer")
HAS_NEXT_STEP_RESETS = not gym.__version__.startswith("0.")
HAS_PETTINGZOO = not gym.__version__.startswith("0.")
WITHOUT_DTYPES = ("A loop under watch", "check_rollout")


def poles(envs=2, **options):
    return make_vec_env(pole, envs, seed=0, **options)


def swing():
    return gym.make("Pendulum-v1", max_episode_steps=10)


def case_named(name):
    return rldiag.check(next(case for case in CASES if case.name == name).record(True))


def train_and_save(folder="run"):
    """PPO with a schedule, a normaliser, monitors, evaluations and a metric of its own."""

    def log_at_endings(callback):
        if callback.locals["dones"][0]:
            callback.logger.record("mine", callback.training_env.get_attr("state")[0][0])

    env = VecNormalize(poles(monitor_dir=folder))
    model = small_ppo(env, learning_rate=lambda left: 1e-3 * max(left, 0))
    model.set_logger(configure(folder, ["tensorboard"]))
    test_env = VecNormalize(poles(), training=False)
    evaluate = EvalCallback(test_env, eval_freq=24, n_eval_episodes=2, log_path=folder, verbose=0)
    model.learn(160, callback=[evaluate, Calls(step=log_at_endings)]).save("model")
    model.logger.close()
    env.save("statistics")


def resumed():
    return PPO.load("model", VecNormalize.load("statistics", poles(monitor_dir="again")))


def with_n_steps():
    return small_dqn(VecNormalize(make_vec_env(Scripted, 2)), **({"n_steps": 3} if HAS_N_STEPS else {}))


class Greedy(DQN):
    """Only a learner that chooses its actions in its own way is traced as it acts."""

    def _sample_action(self, *arguments, **options):
        actions = self.predict(self._last_obs, deterministic=True)[0]
        return actions, actions


def sb3_under_watch():
    yield verdict(small_dqn(pole(), Greedy), 64)
    yield audited(train_and_save)
    yield audited(lambda: resumed().learn(32, reset_num_timesteps=False))
    yield audited(lambda: (model := small_ppo(poles())).load("model") and model.learn(32))
    yield audited(lambda: with_n_steps().learn(96).learn(32, reset_num_timesteps=False))
    yield verdict(small_dqn(swing(), SAC), 96)
    yield audited(lambda: evaluate_policy(recall_model(), make_vec_env(Recall, 2), 4))
    for name in ("integer rewards in subprocesses", "stopped by a callback, then resumed"):
        yield case_named(name)
    yield case_named("the plain callback for a masked policy")
    with rldiag.watch(model := small_ppo(Nim(), n_steps=256), players=2) as recording:
        model.learn(256)
    yield rldiag.check(recording)


def log_and_evaluate():
    """A loop that has loaded its optimiser, logs its returns, and evaluates on a vector env."""

    def make():
        return gym.wrappers.NormalizeObservation(gym.wrappers.RecordEpisodeStatistics(pole()))

    env, tests, policy, steps = make(), same_step(make), torch.nn.Linear(4, 2), 0
    optimiser, writer = torch.optim.Adam(policy.parameters()), SummaryWriter("loop")
    optimiser.param_groups[0]["lr"] /= 2
    optimiser.load_state_dict(optimiser.state_dict())
    for episode in range(12):
        (now, _), log_probs, over = env.reset(seed=0 if episode == 0 else None), [], False
        while not over:
            choice = torch.distributions.Categorical(logits=policy(floats(now)))
            log_probs.append(choice.log_prob(action := choice.sample()))
            now, _, terminated, truncated, _ = env.step(action.item())
            steps, over = steps + 1, terminated or truncated
        writer.add_scalar("return", len(log_probs), steps)
        optimiser.zero_grad()
        (-torch.stack(log_probs) * torch.arange(len(log_probs), 0, -1)).mean().backward()
        optimiser.step()
        optimiser.param_groups[0]["lr"] *= 0.9
        if episode % 3 == 2:
            (now, _), lengths, playing = tests.reset(seed=episode), np.zeros(2), np.ones(2, bool)
            while playing.any():
                now, _, terminated, truncated, _ = tests.step(policy(floats(now)).argmax(1).numpy())
                lengths, playing = lengths + playing, playing & ~terminated & ~truncated
            writer.add_scalar("score", lengths.mean(), steps)
    writer.close()


def step_a_normalised_vec_env():
    env, policy = VecNormalize(poles()), torch.nn.Linear(4, 2)
    optimiser, now = torch.optim.SGD(policy.parameters(), 1e-3), env.reset()
    for _ in range(2):
        losses = []
        for _ in range(32):
            choice = torch.distributions.Categorical(logits=policy(floats(now)))
            now, rewards, *_ = env.step((actions := choice.sample()).numpy())
            losses.append(-choice.log_prob(actions) * floats(rewards))
        optimiser.zero_grad()
        torch.stack(losses).mean().backward()
        optimiser.step()


def save_untrained():
    """A program that trains a network and saves it, and then saves and scores a new one in its place."""
    env = pole()
    for trains in (True, False):
        policy = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
        if trains:
            optimiser = torch.optim.Adam(policy.parameters())
            env.step(policy(floats(env.reset(seed=0)[0])).argmax().item())
            policy(torch.ones(4)).sum().backward()
            optimiser.step()
        torch.save(policy.state_dict(), "policy.pt")
    (now, _), over = env.reset(seed=0), False
    while not over:
        now, _, terminated, truncated, _ = env.step(policy(floats(now)).argmax().item())
        over = terminated or truncated


def loops_under_watch():
    yield audited(step_a_normalised_vec_env)
    yield run("q_agent", "horizon=3").report
    yield run("table_script").report
    yield run("simulator_ppo", "LeggedGym", "updates=1").report
    yield run("self_play_q", players=2).report
    yield audited(log_and_evaluate)
    yield audited(save_untrained)
    yield audited(fit_values, same_step())
    for command in ("tensors_ppo pole", "soft_actor", "remembering"):
        yield run(command).report
    if HAS_PETTINGZOO:
        yield from (run(command).report for command in ("agents_replay", "turns_reinforce"))
    if HAS_NEXT_STEP_RESETS:
        yield case_named("own loop: no mask")


def language_models():
    yield run("grpo", "k3", "entropy", "own-padding").report


def dry_runs():
    train_and_save()
    one_file = DummyVecEnv([lambda: Monitor(pole(), "shared")] * 2)
    for model in (resumed(), small_ppo(one_file), with_n_steps(), small_ppo(), small_ppo(swing())):
        yield rldiag.check(model)


def evaluations():
    train_and_save()
    env = VecNormalize.load("statistics", poles())
    yield rldiag.check_eval(PPO.load("model"), env, train_env=VecNormalize.load("statistics", poles()), episodes=2)
    masked = partial(make_vec_env, lambda: InvalidActionEnvDiscrete(6, ep_length=5, n_invalid_actions=3))
    for model, env in [
        (recall_model(), make_vec_env(Recall, 2)),
        (small_ppo(masked(), MaskablePPO).learn(16), masked()),
    ]:
        yield rldiag.check_eval(model, env, evaluate=partial(evaluate_policy, n_eval_episodes=4), episodes=2)


def envs():
    for make in (pole, swing, lambda: VecNormalize(poles())):
        yield rldiag.check_env(make, steps=1000)
    if HAS_PETTINGZOO:
        yield rldiag.check_env(import_module("pettingzoo.classic.tictactoe_v3").env, steps=1000)


def arrays():
    draws = np.random.default_rng(0)
    (rewards, values, next_values), advantages = draws.normal(size=(3, 12)), np.zeros(13)
    terminated, truncated = np.arange(12) == 3, np.arange(12) == 7
    next_values[:-1] = np.where((terminated | truncated)[:-1], next_values[:-1], values[1:])
    for t in reversed(range(12)):
        error = rewards[t] + 0.9 * next_values[t] * (1 - terminated[t]) - values[t]
        advantages[t] = error + 0.9 * 0.8 * advantages[t + 1] * (1 - (terminated[t] | truncated[t]))
    flags = {"terminated": terminated, "truncated": truncated, "gamma": 0.9, "gae_lambda": 0.8}
    yield rldiag.check_rollout(
        rewards=rewards, values=values, next_values=next_values, advantages=advantages[:-1], **flags
    )


def log_files():
    train_and_save()
    yield rldiag.check("run")


RUNS = {
    "SB3 under watch": sb3_under_watch,
    "A loop under watch": loops_under_watch,
    "A language model": language_models,
    "check(model)": dry_runs,
    "check_eval": evaluations,
    "check_env": envs,
    "check_rollout": arrays,
    "Log files": log_files,
}


@pytest.mark.parametrize("way", sorted(ticks().keys() - {"JAX"}))  # tests/in_jax has that one.
def test_a_way_judges_the_codes_that_are_ticked_and_no_others(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    judged = set()
    for report in RUNS[way]():
        assert not report.crashed, report.crashed[0].traceback
        # Where the rewards' dtype isn't seen, right bootstraps still rule rounding out, but it could never be named.
        judged |= passed(report) - ({"bootstrap-rounded"} if way in WITHOUT_DTYPES else set())
        judged |= {finding.code for finding in report.findings}
    needs_newer = {"nstep-crosses-boundary": not HAS_N_STEPS, "autoreset-step-stored": not HAS_NEXT_STEP_RESETS}
    needs_newer |= dict.fromkeys(("last-mover-loses", "agent-mismatch", "turn-reward-lost"), not HAS_PETTINGZOO)
    ticked = ticks()[way]
    unshown = {code for code in ticked - judged if not needs_newer.get(code)}
    assert not (judged - ticked or unshown), f"not ticked: {sorted(judged - ticked)}; never judged: {sorted(unshown)}"
