"""What a model's training env did, and whether the learner kept up with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from rldiag.capture.sb3.env_tap import Step, vector_layers
from rldiag.capture.sb3.members import Members, members_of
from rldiag.checks import episodes, metrics
from rldiag.evidence.arrays import Array, Parts, as_parts, pick, same
from rldiag.evidence.episodes import Cast, Episode, Resumption
from rldiag.recording import Recording

UNREACHABLE = "the envs inside this vector env can't be reached; only DummyVecEnv's and SubprocVecEnv's can"
LIMIT_HIDDEN = "A wrapper of the training env turns the time limit below it into a termination"


class TrainingEnv:
    def __init__(self, model: Any, recording: Recording, has_buffer: bool) -> None:
        self.env: VecEnv = model.env
        self._model, self._recording, self._has_buffer = model, recording, has_buffer
        self.base = vector_layers(self.env)[-1]
        members = None
        with recording.ledger.guarded("attaching to the envs"):
            members = members_of(self.env)
        self.members, self.reachable = members or Members(), members is not None
        if not self.reachable:
            recording.ledger.skip([*episodes.FAULTS, metrics.METRIC_READ_AFTER_RESET], UNREACHABLE)
        self.shown: Parts | None = self._buffered() if self.env is self.base else None  # (N, ...) last returned
        self.first_steps: Array = np.ones(self.env.num_envs, dtype=bool)  # (N,)
        self.returned: Any = None  # the very object that `shown` is a copy of
        self.reused = False  # the last step returned the same array as the one before
        self.interrupted, self.evaluated, self._used_by_others = True, False, False
        self._calls = 0

    def _buffered(self) -> Parts | None:
        if not isinstance(self.base, DummyVecEnv):
            return None
        return {key or "": part.copy() for key, part in self.base.buf_obs.items()}

    def was_reset(self, observations: Parts, returned: Any, by_algorithm: bool) -> None:
        self.shown, self.returned, self.first_steps = observations, returned, np.ones_like(self.first_steps)
        if self.interrupted or not by_algorithm:
            self._recording.episodes.forget_draws()
        self.interrupted = self._used_by_others = not by_algorithm
        self.evaluated &= not by_algorithm
        self._calls = self.members.calls

    def stepped_by_another(self, step: Step, returned: Any) -> None:
        self.shown, self.returned, self.first_steps = step.observations, returned, step.dones
        self.interrupted = self._used_by_others = True

    def resume(self) -> bool:
        """Call this before a training step. Returns whether the learner goes on from elsewhere than it left off."""
        if not (self.interrupted or self.evaluated) or not self._has_buffer:
            return False
        model, shown = self._model, self.shown
        believed = as_parts(model._last_obs)
        used = self._used_by_others or self.members.calls != self._calls
        if shown is not None:
            told = self._used_by_others and model._last_obs is self.returned
            shared = self.evaluated and used and not told
            self._recording.add_resumption(Resumption(model.num_timesteps, self.evaluated, shared, believed, shown))
        self.interrupted = self.evaluated = self._used_by_others = False
        if not used and shown is not None and self.returned is not None and same(shown, believed):
            return False
        # Judge what follows by what the learner believes, so that one cause gives one finding.
        self.shown, self.first_steps = believed, np.array(model._last_episode_starts, dtype=bool)
        return True

    def trained(self, step: Step, result: tuple[Any, ...]) -> None:
        returned, infos = result[0], result[3]
        self.reused = returned is self.returned
        self.shown, self.returned, self.first_steps = step.observations, returned, step.dones
        self._calls, now = self.members.calls, self._model.num_timesteps + len(step.dones)
        step.endings, casts = self.members.news()
        for env, (given, kept) in casts.items():
            self._recording.add_cast(Cast(env, now, given, kept))
        if step.endings:
            self._enter_episodes(step, infos, now)
        seen, ends = self._recording.ledger.seen, int(np.count_nonzero(step.dones))
        seen["steps"] += len(step.dones)
        seen["terminations"] += max(0, ends - len(step.timeouts))
        seen["truncations"] += len(step.timeouts)

    def _enter_episodes(self, step: Step, infos: Sequence[dict[str, Any]], now: int) -> None:
        inner = None if self.env is self.base else self._buffered()
        memory = getattr(self._model, "replay_buffer", None)
        keeps_every_final = memory is not None and not getattr(memory, "optimize_memory_usage", False)
        for env, ending in step.endings.items():
            if not step.dones[env]:
                step.read_info(env, infos[env])
            ending.reaches_learner_as_is = self.env is self.base or (
                inner is not None and same(pick(inner, env), pick(step.observations, env))
            )
            if ending.limit_hidden:
                self._recording.ledger.remark(LIMIT_HIDDEN)
            timed_out = ending.truncated and not ending.terminated
            used = ending.telling and (keeps_every_final or (timed_out and self._has_buffer))
            report = infos[env].get("episode")
            self._recording.add_episode(
                Episode(
                    env=env,
                    step=now,
                    timed_out=timed_out,
                    logged=float(np.sum(report["r"])) if isinstance(report, dict) and "r" in report else None,
                    discarded=ending.discarded,
                    paid=ending.paid,
                    magnitude=ending.magnitude,
                    draws=ending.draws,
                    final=ending.observation if used else None,
                    overwritten=ending.overwritten,
                )
            )
