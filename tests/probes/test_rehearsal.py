from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Calls, passed, small_ppo
from loop_maker import pole
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.utils.tensorboard import SummaryWriter
from worlds import ALGORITHMS, build

import rldiag
from rldiag.probes.rehearsal import rehearse


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_updates_as_a_copy(name):
    model = build(name).learn(48)
    before, steps, draw = (
        [weight.clone() for weight in model.policy.parameters()],
        model.num_timesteps,
        torch.get_rng_state(),
    )
    report = rldiag.check(rehearse(model, 160))
    assert report.ok and "learning-rate-negative" in passed(report), report
    assert all(map(torch.equal, before, model.policy.parameters())) and model.num_timesteps == steps
    assert torch.equal(draw, torch.get_rng_state())


def test_statistics_and_a_distribution_in_use():
    model = small_ppo(VecNormalize(make_vec_env("Pendulum-v1")), use_sde=True).learn(32)
    count = model.env.obs_rms.count
    assert rldiag.check(rehearse(model, 64)).ok and model.env.obs_rms.count == count


class Saves(BaseCallback):
    def __init__(self, save_dir):
        super().__init__()
        self.save_dir, self.direction = save_dir, "up"

    def _on_step(self):
        Path(self.save_dir, "kept").write_text("new")
        assert self.direction == "up"
        return True


WAYS_TO_WRITE = {
    "text": lambda path: path.write_text("new"),
    "torch": lambda path: torch.save([1], str(path)),
    "numpy": lambda path: np.savetxt(path, [1]),
    "removing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("way", WAYS_TO_WRITE)
def test_a_callback_cannot_change_a_file(tmp_path, way):
    (kept := tmp_path / "kept").write_text("old")
    report = rldiag.check(rehearse(small_ppo(pole()), 64, Calls(training_end=lambda _: WAYS_TO_WRITE[way](kept))))
    assert kept.read_text() == "old" and "about to change kept" in " ".join(str(report).split())
    kept.write_text("free again")


def test_a_callbacks_folder_and_writers_are_stood_in_for(tmp_path):
    (tmp_path / "kept").write_text("old")
    writer, holder = SummaryWriter(tmp_path / "board"), Calls()
    holder.writer = writer
    callbacks = [Saves(str(tmp_path)), Calls(step=lambda _: writer.add_scalar("x", 1, 1)), holder]
    report = rldiag.check(rehearse(small_ppo(pole()), 64, callbacks))
    writer.close()
    assert report.ok and "Calls was left out" in str(report) and "stopped" not in str(report)
    assert (tmp_path / "kept").read_text() == "old" and rldiag.load(tmp_path / "board").scalars.empty
