"""Follow a model through `learn`, and route what the taps see to the evidence that it belongs to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from rldiag.capture.hooks import Hooks, is_
from rldiag.capture.sb3 import rollouts
from rldiag.capture.sb3.decisions import DecisionTap
from rldiag.capture.sb3.env_tap import EnvTap, Step
from rldiag.capture.sb3.logger_tap import LoggerTap
from rldiag.checks.advantages import mistakes
from rldiag.evidence.arrays import Array, Parts, as_parts
from rldiag.recording import Recording

CALLBACK_EVENTS = ("on_training_start", "on_rollout_start", "on_step", "on_rollout_end", "on_training_end")


class Watcher:
    def __init__(self, model: Any, recording: Recording, eval_env: Any) -> None:
        if eval_env is not None and not isinstance(eval_env, gym.Env | VecEnv):
            kind = type(eval_env).__name__
            raise TypeError(f"eval_env must be a Gymnasium env or an SB3 VecEnv, but it is of type {kind}.")
        self._model, self._recording, self._ledger = model, recording, recording.ledger
        self._decisions = DecisionTap(recording)
        self._learning = self._collecting = self._predicting = self._predicted = False
        self._callbacks: list[BaseCallback] = []  # those now running, the outermost first
        self._evaluations = 0
        self._evaluator_depth: int | None = None  # how many callbacks were running at the open evaluation
        self._reported = False
        self._rows: list[rollouts.Row] = []
        self._rollouts = 0
        self._forward: tuple[Any, Any] = (None, None)
        self._shown: Parts | None = None  # (N, ...) what the training env last returned
        self._first_steps: Array | None = None  # (N,)

    def __enter__(self) -> None:
        self._hooks, model = Hooks(), self._model
        self._recording.expect_a_live_run()
        with self._ledger.guarded("attaching to the model"):
            self._env_tap = EnvTap(self._hooks, self._ledger, self)
            LoggerTap(self._hooks, self._recording, model, self)
            self._hooks.on_class_of(model, "learn", self._learn, is_(model))
            self._events = {event: partial(self._callback, event) for event in CALLBACK_EVENTS}
            self._hook_new_classes()
            if not self._on_policy:
                self._ledger.skip(mistakes.FAULTS, "this algorithm has no rollout buffer, and so no advantages")

    def __exit__(self, *raised: object) -> None:
        self._hooks.remove()
        self._recording.catch_up()

    def _hook_new_classes(self) -> None:
        """The block may define or import classes as it goes."""
        self._env_tap.hook_new_classes()
        for event, around in self._events.items():
            self._hooks.on_family(BaseCallback, event, around, self._is_our_callback)
        if (policy := getattr(self._model, "policy", None)) is not None:
            self._hooks.on_class_of(policy, "predict", self._predict, self._is_asked_outside_training)
            if self._on_policy:
                self._hooks.on_class_of(policy, "forward", self._policy_forward, self._is_asked_for_a_row)

    @property
    def _on_policy(self) -> bool:
        return getattr(self._model, "rollout_buffer", None) is not None

    @property
    def _taking_training_step(self) -> bool:
        return self._collecting and not self._callbacks

    @property
    def algorithm_is_running(self) -> bool:
        return self._learning and not self._callbacks

    @property
    def evaluation_to_report(self) -> int | None:
        """An evaluation is env steps outside training. What its callback or script records next is its result."""
        if self._evaluator_depth is None:
            return None
        self._reported = True
        return self._evaluations

    def _learn(self, model: Any, learn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._ledger.guarded("attaching to the model"):
            self._hook_new_classes()
        self._learning, self._evaluator_depth = True, None
        try:
            return learn(*args, **kwargs)
        finally:
            self._learning = self._collecting = False
            self._rows, self._evaluator_depth = [], None

    def _is_our_callback(self, callback: BaseCallback) -> bool:
        nested = bool(self._callbacks) and self._callbacks[-1] is callback
        return vars(callback).get("model") is self._model and not nested

    def _callback(
        self, event: str, callback: BaseCallback, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        outermost = not self._callbacks
        truth = None
        if outermost:
            self._evaluator_depth = None
            if event == "on_rollout_end":
                truth = self._read(lambda: rollouts.truth_of(self._model, self._rows)) if self._rows else None
        self._callbacks.append(callback)
        try:
            result = method(*args, **kwargs)
        finally:
            if self._evaluator_depth == len(self._callbacks):
                self._evaluator_depth = None
            self._callbacks.pop()
        if outermost and event != "on_step":
            if truth is not None:
                self._read(lambda: self._finish_rollout(truth))
            self._collecting, self._rows = event == "on_rollout_start", []
        return result

    def _read(self, read: Callable[[], Any]) -> Any:
        with self._ledger.guarded("reading the rollout buffer"):
            try:
                return read()
            except rollouts.Unreadable as reason:
                self._ledger.skip(mistakes.FAULTS, str(reason))
        return None

    def _finish_rollout(self, truth: rollouts.Truth) -> None:
        self._recording.add_rollout(rollouts.rollout_of(self._model, self._rows, truth, self._rollouts))
        self._rollouts += 1

    def _is_asked_for_a_row(self, policy: Any) -> bool:
        return policy is self._model.policy and self._taking_training_step

    def _policy_forward(self, policy: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._forward = rollouts.read_forward(output)
        return output

    def _is_asked_outside_training(self, policy: Any) -> bool:
        return policy is self._model.policy and not (self._taking_training_step or self._predicting)

    def _predict(self, policy: Any, predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        names = ("observation", "state", "episode_start")
        asked = {**dict.fromkeys(names), **dict(zip(names, args, strict=False)), **kwargs}
        if not self._predicted and not self._learning:
            self._env_tap.hook_new_classes()
        self._predicting = self._predicted = True
        try:
            result = predict(*args, **kwargs)
        except Exception as error:
            with self._ledger.guarded("recording predict"):
                self._decisions.predicted(policy, asked, None, error)
            raise
        finally:
            self._predicting = False
        with self._ledger.guarded("recording predict"):
            self._decisions.predicted(policy, asked, result, None)
        return result

    def was_reset(self, env: Any, observations: Parts) -> None:
        if env is self._model.env:
            self._shown, self._first_steps = observations, np.ones(env.num_envs, dtype=bool)
        self._decisions.was_reset(env, observations)

    def stepped(self, env: Any, step: Step) -> None:
        if env is self._model.env and self._taking_training_step:
            self._training_step(step)
        elif not self.algorithm_is_running:
            self._evaluation_step(env, step)
        if env is self._model.env:
            self._shown, self._first_steps = step.observations, step.dones

    def _training_step(self, step: Step) -> None:
        seen, ends = self._ledger.seen, int(np.count_nonzero(step.dones))
        seen["steps"] += len(step.dones)
        seen["terminations"] += max(0, ends - len(step.timeouts))
        seen["truncations"] += len(step.timeouts)
        self._predicted = False
        if not self._on_policy:
            return
        if self._shown is None or self._first_steps is None:
            # The episode began before the recording did.
            self._shown = as_parts(self._model._last_obs)
            self._first_steps = np.array(self._model._last_episode_starts, dtype=bool)
        self._rows.append(rollouts.Row(self._shown, self._first_steps, step, *self._forward))
        self._forward = (None, None)

    def _evaluation_step(self, env: Any, step: Step) -> None:
        # In a callback, one call is one evaluation. In a script, recording a result ends one.
        begins = self._evaluator_depth is None or (self._reported and not self._callbacks)
        if begins and (self._callbacks or self._predicted):
            self._evaluations += 1
            self._evaluator_depth, self._reported = len(self._callbacks), False
        self._decisions.stepped(env, step)
