import re
from pathlib import Path

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper

import rldiag
from rldiag.cases import training
from rldiag.cases.training import watched
from rldiag.envs import Scripted

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests/programs"
SUPPORT = ROOT / "tests/support"


def small_ppo(env=None, algorithm=PPO, policy="MlpPolicy", **options):
    return training.small_ppo(make_vec_env(Scripted, 2) if env is None else env, algorithm, policy, **options)


def verdict(model, steps=64, **options):
    report = rldiag.check(watched(model, steps, **options))
    assert not report.crashed, report.crashed[0].traceback
    return report


def passed(report):
    return {one.code for one in report.passed}


def skipped(report):
    return {one.code: one.reason for one in report.skipped}


def finding(report, code):
    (found,) = (one for one in report.findings if one.code == code)
    return found


class Calls(BaseCallback):
    """A callback made of functions, each given the callback."""

    def __init__(self, step=None, rollout_end=None, training_end=None):
        super().__init__()
        self.step, self.rollout_end, self.training_end = step, rollout_end, training_end

    def _on_step(self):
        return self.step is None or self.step(self) is not False

    def _on_rollout_end(self):
        if self.rollout_end:
            self.rollout_end(self)

    def _on_training_end(self):
        if self.training_end:
            self.training_end(self)


def ticks():
    """The codes that docs/ways.md ticks, by way."""
    lines = re.findall(r"^\|(.*)\|$", (ROOT / "docs/ways.md").read_text(encoding="utf-8"), re.MULTILINE)
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")] for line in lines)
    return {way: {row[0] for row in rows if row[place]} for place, way in enumerate(header) if place}


def source_at(location):
    """The text of the line that a finding points to, which is in one of the tests' own files."""
    name, line = location.split(":")
    (path,) = (ROOT / "tests").rglob(name)
    return path.read_text().splitlines()[int(line) - 1]


class Through(VecEnvWrapper):
    """Passes everything on; or what `change` makes of it."""

    def __init__(self, venv, change=lambda *result: result):
        super().__init__(venv)
        self.change = change

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.change(*self.venv.step_wait())
