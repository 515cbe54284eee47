"""Off-policy learners with one line wrong."""

from functools import partial
from typing import Any

from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from rldiag.cases.case import learner_case
from rldiag.cases.editing import edited
from rldiag.cases.training import small_dqn, watched
from rldiag.envs import Scripted
from rldiag.recording import Recording

# Each is (the code that it must be named by, the method, the text in SB3's source, what replaces it).
STORE_EDITS = {
    "replay keeps the reset observation": (
        "reset-obs-as-next-obs",
        "_store_transition",
        'done and infos[i].get("terminal_observation") is not None',
        "False",
    ),
}
BUFFER_EDITS = {
    "timeouts not stored": ("truncation-as-termination", "add", "if self.handle_timeout_termination:", "if False:"),
    "timeouts not sampled": (
        "truncation-as-termination",
        "_get_samples",
        " * (1 - self.timeouts[batch_inds, env_indices])",
        "",
    ),
    "no done flags in replay": ("termination-bootstrapped", "add", "np.array(done)", "0"),
    "replay flags a row late": (
        "dones-shifted",
        "_get_samples",
        "self.dones[batch_inds,",
        "self.dones[batch_inds - 1,",
    ),
    "replay rewards a row late": (
        "rewards-shifted",
        "_get_samples",
        "self.rewards[batch_inds,",
        "self.rewards[batch_inds - 1,",
    ),
    "another action stored": ("action-mismatch", "add", "np.array(action)", "1 - np.array(action)"),
}


def _record(learner: Any) -> Recording:
    return watched(small_dqn(make_vec_env(Scripted, 2), learner), 96)


def _store(edit: list[str], broken: bool) -> partial[Any]:
    return partial(edited(DQN, *edit) if broken else DQN)


def _buffer(edit: list[str], broken: bool) -> partial[Any]:
    return partial(DQN, replay_buffer_class=edited(ReplayBuffer, *edit) if broken else ReplayBuffer)


CASES = [
    learner_case(name, code, partial(learner, edit), _record)
    for learner, edits in ((_store, STORE_EDITS), (_buffer, BUFFER_EDITS))
    for name, (code, *edit) in edits.items()
]
