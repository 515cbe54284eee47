"""On-policy learners with one line wrong."""

from functools import partial
from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env

from rldiag.cases.case import case
from rldiag.cases.editing import edited
from rldiag.cases.training import small_ppo, watched
from rldiag.envs import Scripted
from rldiag.recording import Recording

# Each is (the code that it must be named by, the text in SB3's source, what replaces it).
COLLECTOR_EDITS = {
    "flag of the same step": ("dones-shifted", "self._last_episode_starts,", "dones,"),
    "no flags": ("boundary-ignored", "self._last_episode_starts,", "dones & False,"),
    "no bootstrap": ("truncation-as-termination", "rewards[idx] += self.gamma * terminal_value", "pass"),
    "bootstrap at every ending": (
        "termination-bootstrapped",
        '.get("TimeLimit.truncated", False)',
        " is not None",
    ),
    "bootstrap from the reset": (
        "reset-obs-as-next-obs",
        '(infos[idx]["terminal_observation"])',
        "(new_obs[idx])",
    ),
}
BUFFER_EDITS = {
    "flag of the step before": (
        "dones-shifted",
        "self.episode_starts[step + 1]",
        "self.episode_starts[step]",
    ),
    "recursion never cut": ("boundary-ignored", "self.gae_lambda * next_non_terminal", "self.gae_lambda"),
    "reward of the row before": ("rewards-shifted", "self.rewards[step]", "self.rewards[step - 1]"),
    "stale last value": ("last-value-stale", "next_values = last_values", "next_values = self.values[step]"),
    "lambda left out": ("discount-mismatch", "self.gamma * self.gae_lambda", "self.gamma"),
    "value not subtracted": ("unexplained-mismatch", " - self.values[step]", ""),
}


def _record(algorithm: Any, buffer: Any) -> Recording:
    return watched(small_ppo(make_vec_env(Scripted, 3), algorithm, rollout_buffer_class=buffer, batch_size=48), 96)


def _collector(old: str, new: str, broken: bool) -> Recording:
    return _record(edited(PPO, "collect_rollouts", old, new) if broken else PPO, RolloutBuffer)


def _buffer(old: str, new: str, broken: bool) -> Recording:
    return _record(PPO, edited(RolloutBuffer, "compute_returns_and_advantage", old, new) if broken else RolloutBuffer)


CASES = [
    *(case(name, code, partial(_collector, old, new)) for name, (code, old, new) in COLLECTOR_EDITS.items()),
    *(case(name, code, partial(_buffer, old, new)) for name, (code, old, new) in BUFFER_EDITS.items()),
]
