"""Follow a model through `learn`, and route what the taps see to the evidence that it belongs to."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rldiag.capture.hooks import Hooks, is_
from rldiag.capture.sb3.conditions import ConditionTap
from rldiag.capture.sb3.decisions import DecisionTap
from rldiag.capture.sb3.env_tap import EnvTap, Step
from rldiag.capture.sb3.logger_tap import LoggerTap
from rldiag.capture.sb3.metric_reads import MetricReads
from rldiag.capture.sb3.on_policy import RolloutTap
from rldiag.capture.sb3.replay import ReplayTap
from rldiag.capture.sb3.training_env import TrainingEnv
from rldiag.checks import updates
from rldiag.evidence.arrays import Parts
from rldiag.recording import Recording

CALLBACK_EVENTS = ("on_training_start", "on_rollout_start", "on_step", "on_rollout_end", "on_training_end")


def require_env(env: Any, name: str) -> None:
    if not isinstance(env, gym.Env | VecEnv):
        raise TypeError(f"{name} must be a Gymnasium env or an SB3 VecEnv, but it is of type {type(env).__name__}.")


class Watcher:
    def __init__(
        self, model: Any, recording: Recording, evaluation_only: bool = False, train_env: VecEnv | None = None
    ) -> None:
        self._evaluation_only, self._train_env = evaluation_only, train_env
        self._model, self._recording, self._ledger = model, recording, recording.ledger
        self._decisions = DecisionTap(recording)
        self._learning = self._collecting = self._predicting = self._predicted = False
        self._callbacks: list[BaseCallback] = []  # those now running, the outermost first
        self._reads = MetricReads(recording, self._callbacks)
        self._evaluations = 0
        self._evaluator_depth: int | None = None  # how many callbacks were running at the open evaluation
        self._reported = False
        self._training: TrainingEnv | None = None
        self._rollouts: RolloutTap | None = None
        self._replay: ReplayTap | None = None

    def __enter__(self) -> "Watcher":
        self._hooks, self._undo, model = Hooks(), ExitStack(), self._model
        self._undo.callback(self._hooks.remove)
        if getattr(model, "rollout_buffer", None) is not None:
            self._rollouts = RolloutTap(self._recording, model)
        elif getattr(model, "replay_buffer", None) is not None:
            self._replay = ReplayTap(self._hooks, self._recording, model)
        if not self._evaluation_only:
            self._recording.expect_a_model(on_policy=bool(self._rollouts), replays=bool(self._replay))
        with self._ledger.guarded("attaching to the model"):
            self._conditions = ConditionTap(self._recording, model, self._train_env)
            self._env_tap = EnvTap(self._hooks, self._ledger, self)
            LoggerTap(self._hooks, self._recording, model, self, self._reads)
            self._hooks.on_class_of(model, "learn", self._learn, is_(model))
            self._undo.enter_context(register_optimizer_step_pre_hook(self._optimiser_step))
            self._events = {event: partial(self._callback, event) for event in CALLBACK_EVENTS}
            self._hook_new_classes()
        return self

    def __exit__(self, *raised: object) -> None:
        with self._ledger.guarded("detaching from the model"), self._undo:
            self._pause()
            self._conditions.flush()
            if self._rollouts:
                self._rollouts.updated(training=True)
        self._recording.catch_up()

    def _hook_new_classes(self) -> None:
        """The block may define or import classes as it goes."""
        self._env_tap.hook_new_classes()
        for event, around in self._events.items():
            self._hooks.on_family(BaseCallback, event, around, self._is_our_callback)
        if (policy := getattr(self._model, "policy", None)) is not None:
            self._hooks.on_class_of(policy, "predict", self._predict, self._is_asked_outside_training)
            if self._rollouts:
                self._hooks.on_class_of(policy, "forward", self._rollouts.policy_forward, self._is_asked_for_a_row)

    def training_env(self) -> TrainingEnv:
        if self._training is None or self._training.env is not self._model.env:
            self._training = TrainingEnv(self._model, self._recording, bool(self._rollouts or self._replay))
            self._undo.callback(self._training.members.detach)
            if self._replay:
                self._replay.attach()
        return self._training

    @property
    def _taking_training_step(self) -> bool:
        return self._collecting and not self._callbacks

    @property
    def is_learning(self) -> bool:
        return self._learning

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

    @contextmanager
    def learning(self) -> Iterator[None]:
        with self._ledger.guarded("attaching to the model"):
            self._hook_new_classes()
            if self._model.env is not None:
                self.training_env().interrupted = True
        self._learning, self._evaluator_depth = True, None
        try:
            yield
        finally:
            self._learning = self._collecting = False
            self._evaluator_depth = None
            with self._ledger.guarded("reading the buffer"):
                self._pause()

    def _learn(self, model: Any, learn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.learning():
            return learn(*args, **kwargs)

    def _pause(self) -> None:
        if self._rollouts:
            self._rollouts.close()
        if self._replay:
            self._replay.interrupt()

    def _optimiser_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if self.algorithm_is_running and self._hooks.thread == threading.get_ident():
            with self._ledger.guarded("recording an update"):
                rate = min(float(group.get("lr") or 0) for group in optimiser.param_groups)
                updates.examine_rate(rate, self._model.num_timesteps, self._ledger)
                if self._rollouts and self._rollouts.awaits_update:
                    self._rollouts.updated(any(module.training for module in self._model.policy.children()))

    def _is_our_callback(self, callback: BaseCallback) -> bool:
        nested = bool(self._callbacks) and self._callbacks[-1] is callback
        return vars(callback).get("model") is self._model and not nested

    def _callback(
        self, event: str, callback: BaseCallback, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._callbacks:
            return self._run_callback(callback, method, args, kwargs)
        self._evaluator_depth = None
        if event == "on_step":
            if self._training and self._reads.wants_to_look:
                with self._reads.looking(self._training):
                    goes_on = self._run_callback(callback, method, args, kwargs)
            else:
                goes_on = self._run_callback(callback, method, args, kwargs)
            if goes_on and self._replay:
                with self._ledger.guarded("reading the buffer"):
                    self._replay.about_to_store()
            return goes_on
        with self._ledger.guarded("reading the buffer"):
            if self._replay:
                self._replay.settle()
            if self._rollouts and event == "on_rollout_end":
                self._rollouts.rollout_ended()
        result = self._run_callback(callback, method, args, kwargs)
        if self._rollouts:
            self._rollouts.close()
        self._collecting = event == "on_rollout_start"
        return result

    def _run_callback(self, callback: BaseCallback, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._callbacks.append(callback)
        try:
            return method(*args, **kwargs)
        finally:
            if self._evaluator_depth == len(self._callbacks):
                self._evaluator_depth = None
            self._callbacks.pop()

    def _is_asked_for_a_row(self, policy: Any) -> bool:
        return policy is self._model.policy and self._taking_training_step

    def _is_asked_outside_training(self, policy: Any) -> bool:
        return policy is self._model.policy and not (self._taking_training_step or self._predicting)

    def _predict(self, policy: Any, predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        names = ("observation", "state", "episode_start", "deterministic", "action_masks")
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
            self._conditions.predicted(asked)
            self._decisions.predicted(policy, asked, result, None)
        return result

    def was_reset(self, env: Any, observations: Parts, result: Any) -> None:
        if env is self._model.env and not self._evaluation_only:
            self.training_env().was_reset(observations, result, self.algorithm_is_running)
            if self._replay:
                self._replay.was_reset()
        self._decisions.was_reset(env, observations)
        if not self.algorithm_is_running:
            self._conditions.was_reset(env, observations)

    def about_to_use(self, env: Any, steps: bool) -> None:
        if not self.algorithm_is_running:
            self._conditions.about_to_use(env)
        if steps and env is self._model.env and self._taking_training_step:
            jumped = self.training_env().resume()
            if self._replay:
                if jumped:
                    self._replay.interrupt()
                self._replay.about_to_step()

    def stepped(self, env: Any, step: Step, result: tuple[Any, ...]) -> None:
        if env is self._model.env and self._taking_training_step:
            return self._training_step(step, result)
        if not self.algorithm_is_running:
            self._evaluation_step(env, step)
            self._conditions.stepped(env, step, result[-1], self._learning and env is self._model.env)
        if env is self._model.env and not self._evaluation_only:
            self.training_env().stepped_by_another(step, result[0])
            if self._replay:
                self._replay.interrupt()
        return None

    def _training_step(self, step: Step, result: tuple[Any, ...]) -> None:
        training, self._predicted = self.training_env(), False
        acted_on, first_steps = training.shown or {}, training.first_steps
        training.trained(step, result)
        self._reads.stepped(step, result[3])
        self._conditions.forget_predictions()
        if self._rollouts:
            if self._rollouts.was_masked is not None and not self._conditions.trains_masked:
                self._conditions.trains_masked = self._rollouts.was_masked
            self._rollouts.stepped(acted_on, first_steps, step, training.reused)
        if self._replay:
            self._replay.stepped(acted_on, step, training.reused)

    def _evaluation_step(self, env: Any, step: Step) -> None:
        # In a callback, one call is one evaluation. In a script, recording a result ends one.
        begins = self._evaluator_depth is None or (self._reported and not self._callbacks)
        if begins and (self._callbacks or self._predicted):
            self._evaluations += 1
            self._evaluator_depth, self._reported = len(self._callbacks), False
        if self._training and self._predicted:
            self._training.evaluated = True
        self._decisions.stepped(env, step)
