"""Episodes and values that never reach the log, or reach it wrong."""

from collections.abc import Callable

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from rldiag.cases.case import case
from rldiag.cases.training import small_ppo, watched
from rldiag.envs import Trading
from rldiag.recording import Recording


class AtEachEnding(BaseCallback):
    """Records what `read` gives for the first env, and dumps it at once if told to."""

    def __init__(self, read: Callable[[BaseCallback], float], dump: bool) -> None:
        super().__init__()
        self.read, self.dump = read, dump

    def _on_step(self) -> bool:
        if self.locals["dones"][0]:
            self.logger.record("profit", self.read(self))
            if self.dump:
                self.logger.dump(self.num_timesteps)
        return True


def from_info(callback: BaseCallback) -> float:
    return callback.locals["infos"][0]["profit"]


def from_env(callback: BaseCallback) -> float:
    return callback.training_env.get_attr("profit")[0]


def _overwritten(broken: bool) -> Recording:
    return watched(small_ppo(Trading()), 64, callback=AtEachEnding(from_info, dump=not broken))


def _read_late(broken: bool) -> Recording:
    return watched(small_ppo(Trading()), 64, callback=AtEachEnding(from_env if broken else from_info, dump=True))


def _monitor_inside(broken: bool) -> Recording:
    limit = gym.wrappers.TimeLimit
    env = limit(Monitor(Trading()), 5) if broken else Monitor(limit(Trading(), 5))
    return watched(small_ppo(DummyVecEnv([lambda: env])), 64)


CASES = [
    case("one record for each episode", "metric-overwritten", _overwritten),
    case("profit read from the env", "metric-read-after-reset", _read_late),
    case("monitor inside the time limit", "episodes-not-logged", _monitor_inside, steps=False),
]
