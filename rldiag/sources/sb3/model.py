"""What an SB3 model declares: which steps are training's, when it collects and trains, and what its buffer holds."""

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from rldiag.evidence.acting import GreedyActions, Overrun
from rldiag.evidence.arrays import Array
from rldiag.evidence.env import OF_STEPS
from rldiag.evidence.episodes import Cast, Episode, Resumption
from rldiag.evidence.health import Discounting
from rldiag.evidence.logged import EvaluationLog, LoggedValue, Readings
from rldiag.evidence.resuming import ShadowedAttribute
from rldiag.evidence.rollout import LogProbs, Rollout
from rldiag.evidence.steps import Step
from rldiag.evidence.transitions import Transitions
from rldiag.infer.stored_rollouts import StoredRollout
from rldiag.instrument.locations import line_defining, running_line
from rldiag.sources.envs.recorder import EnvRecorder
from rldiag.sources.envs.watched import WatchedEnv
from rldiag.sources.framework import Depth, Framework, Role
from rldiag.sources.sb3 import settings
from rldiag.sources.sb3.evaluations import Evaluations
from rldiag.sources.sb3.learn_calls import OF_LEARN_CALLS, LearnCalls
from rldiag.sources.sb3.logger import LoggerReader
from rldiag.sources.sb3.metric_reads import MetricReads
from rldiag.sources.sb3.origins import Origins
from rldiag.sources.sb3.replay_buffer import ReplayBufferReader
from rldiag.sources.sb3.rollout_buffer import RolloutBufferReader
from rldiag.sources.sb3.rollouts import stored_rollout
from rldiag.sources.sb3.training_env import TrainingEnv
from rldiag.sources.scores import declared
from rldiag.sources.scores.keeper import Scorekeeper
from rldiag.sources.torch.modules import unseen
from rldiag.sources.torch.tracer import Tracer
from rldiag.sources.updates.expectations import (
    OF_UPDATES,
    expect_env,
    expect_no_experiments,
    expect_other_worlds,
    expect_updates,
)

if TYPE_CHECKING:
    from rldiag.runtime.learner import Learner

OF_ENV_AND_LOGGER = (Episode, Cast, *OF_STEPS, ShadowedAttribute, LoggedValue, Readings, Resumption)
OF_TRAINING = (*OF_ENV_AND_LOGGER, *OF_UPDATES, *OF_LEARN_CALLS)
OWN_TARGET = (
    "the model has a train method of its own; rldiag checked the buffer's samples, and found no target made from them"
)
STOCK = ("stable_baselines3.", "sb3_contrib.")
TRACED_ACTING = 32  # calls of step, of a model that collects in a way of its own


class Model(Framework):
    """A training step is one on the model's env, by whatever road, while it collects and no callback runs.

    The checks on its buffer cover SB3's own targets. They are also read at the loss where `train` is the user's.
    """

    declares_itself = reads_every_ending = True

    def __init__(self, learner: "Learner", model: Any, recorder: EnvRecorder, tracer: Tracer, origins: Origins) -> None:
        self.learner, self.model, self._recorder = learner, weakref.ref(model), recorder
        feed = self.feed = learner.feed
        proxy = self._proxy = weakref.proxy(model)  # A study's earlier models must be free to go.
        feed.subject, feed.idle = type(model).__name__, True
        feed.out_of_scope = "the model didn't train while rldiag watched"
        self.callbacks: list[Any] = []  # those now running, the outermost first
        self.is_learning = False  # inside learn, collect_rollouts or train
        self._collecting: bool | None = None  # inside collect_rollouts; None until the learner has called that
        self._steps_in_call = 0  # of learn
        self._has_updated = False
        self.is_alone = False  # it is the only learner that is watched
        # SB3 wrote all of the algorithm, so with no callback none of the user's code can predict or log as it learns.
        self._is_stock = all(cls.__module__.startswith(STOCK) for cls in type(model).__mro__[:-2])
        self._normaliser: Any = None  # the VecNormalize that it is learning under
        self.calls, self._reads = LearnCalls(feed, model, origins), MetricReads(feed, self.callbacks)
        self.evaluations = Evaluations(feed, model, self)
        self.logger = LoggerReader(feed, proxy, self.evaluations, self._reads, learner.scores)
        self.training: TrainingEnv | None = None
        has_rollouts = getattr(model, "rollout_buffer", None) is not None
        self.samples = not has_rollouts and getattr(model, "replay_buffer", None) is not None
        self.rollouts = RolloutBufferReader(feed, proxy, tracer, self.collects) if has_rollouts else None
        self._replay = ReplayBufferReader(feed, proxy) if self.samples else None
        self._buffer = self.rollouts or self._replay
        if self.samples:
            self.depth = Depth.SETTINGS if line_defining(model, "train") is None else Depth.TARGETS
        self._acts_its_own_way = line_defining(model, "collect_rollouts", "_sample_action") is not None
        networks = model.policy.modules() if self.samples and hasattr(model, "policy") else ()
        self._picks_its_own_way = self.samples and any(
            line_defining(part, "_sample_action", "predict", "_predict") for part in (model, *networks)
        )
        Scorekeeper.expect(feed, feed.out_of_scope)
        self._expect(feed.out_of_scope)

    def _expect(self, reason: str) -> None:
        """Give this as the reason why any evidence on training may not come."""
        feed = self.feed
        expect_no_experiments(feed)
        expect_other_worlds(feed)
        feed.expect("this algorithm has no rollout buffer, and so no advantages", Rollout, LogProbs, applies=False)
        feed.expect("this algorithm has no replay buffer", Transitions, applies=False)
        feed.expect("SB3's vector envs reset themselves", Overrun, applies=False)
        feed.expect(
            ("rldiag checks how an SB3 model picks actions only if you override that"), GreedyActions, applies=False
        )
        feed.expect(reason, *OF_TRAINING)
        feed.expect("no evaluation's result was given to the model's logger", EvaluationLog)
        if self.rollouts:
            feed.expect(reason, LogProbs)
            feed.expect(reason if self.is_learning else f"no rollout was collected: {reason}", Rollout)
        elif self._replay:
            feed.expect(reason, Transitions)

    def _expect_training(self) -> None:
        feed = self.feed
        self._expect("the learner took no step of model.env, or of a wrapper around it or inside it")
        feed.expect("no episode ended", Episode)
        expect_env(feed)
        feed.expect("the vector env casts nothing, or took no step", Cast)
        feed.expect("no optimiser took a step", *OF_UPDATES)
        feed.expect("the logger wrote nothing", LoggedValue)
        feed.expect("none of your own callbacks logged such a value", Readings)
        feed.expect("training was never interrupted in the middle of an episode", Resumption)
        self.calls.expect_training()
        if self.depth is Depth.TARGETS:
            feed.disclaimed["targets"], feed.required = OWN_TARGET, ("targets",)
        elif self._buffer:
            feed.required = ("targets",) if self.rollouts else ("storage",)

    def evaluates_only(self, train_env: Any) -> None:
        """Say that only an evaluation will be seen, of a model that trained on this env."""
        feed = self.feed
        self.evaluations.conditions.train_env, feed.required = train_env, ("evaluation",)
        feed.out_of_scope = "check_eval looks only at evaluation; rldiag.check(model) looks at training"
        feed.expect(feed.out_of_scope, *OF_TRAINING, Rollout, LogProbs, Transitions, EvaluationLog, applies=False)

    # Calls of learn, collect_rollouts, train and callbacks

    def begin(self) -> None:
        """As the model begins to learn."""
        feed, model = self.feed, self.model()
        assert model is not None
        self.is_learning, self._steps_in_call, feed.idle, feed.location = True, 0, False, running_line()
        self.evaluations.end()
        with feed.guarded("attaching to the model", Rollout, Transitions, Episode):
            if self.training is None:
                self._expect_training()
            if model.env is not None:
                before, now = self.training, self._training_env(model)
                now.interrupted = True
                self.calls.begin(model, now is not before, self.learner.is_the_users_run)
                self._describe(model)
            if self._buffer:
                self._buffer.begin()
        with self.learner.health.guarded():
            self._declare_health(model)

    def _declare_health(self, model: Any) -> None:
        """Say what its values add up, and where to read ε, since its acting isn't traced."""
        health = self.learner.health
        if isinstance(gamma := getattr(model, "gamma", None), int | float):
            health.discounting = Discounting(gamma)
        if self.samples and hasattr(model, "exploration_rate") and not self._picks_its_own_way:
            health.exploration, health.log.warm_up = self._exploration, model.learning_starts

    def _exploration(self) -> dict[str, float]:
        model = self._proxy
        epsilon, is_warming_up = float(model.exploration_rate), model.num_timesteps <= model.learning_starts
        return {"epsilon": epsilon, "greedy_share": 0.0 if is_warming_up else 1 - epsilon}

    def _describe(self, model: Any) -> None:
        """Put its settings and wrappers into the trace."""
        trace = self.learner.trace
        self.learner.weights_changed()
        if not trace.settings:
            kinds = {"algorithm": type(model).__name__, "policy": type(model.policy).__name__}
            trace.settings, trace.wrappers = kinds | declared.arguments_of(model), declared.wrappers_of(model.env)

    def end(self) -> None:
        """As it stops."""
        model = self.model()
        assert model is not None
        self.is_learning, self._normaliser = False, None
        self.evaluations.end()
        with self.feed.guarded("reading the buffer", Rollout, Transitions):
            if self._buffer:
                self._buffer.end()
            if self.training:
                self.training.end()
            interval = getattr(model, "target_update_interval", 0)
            # A copy that comes before learning starts changes nothing.
            since_start = self.learner.log.steps - getattr(model, "learning_starts", 0)
            elapsed = since_start if hasattr(model, "_n_calls") else model._n_updates
            self.interval_to_come = interval if isinstance(interval, int) and interval > elapsed else None
        self.calls.end(model)
        with self.calls.guard, unseen():
            self.learner.trace.pause()

    def _training_env(self, model: Any) -> TrainingEnv:
        watched, updates = self._recorder.watch(model.env), self.learner.updates
        if self.training is None or self.training.watched is not watched:
            has_loaded_weights = updates is not None and updates.has_loaded_weights
            self.training = TrainingEnv(self._proxy, self.feed, watched, bool(self._buffer), has_loaded_weights)
        with self.feed.guarded("looking inside the env", Episode, Cast):
            self._recorder.follow(watched, model.env)
        self.feed.subject = f"{type(model).__name__} on {watched.interior.name}"
        self._normaliser = model.get_vec_normalize_env()
        self.training.explain_skips()
        return self.training

    def collect(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the model's `collect_rollouts`."""
        is_nested, self._collecting = bool(self._collecting), True
        try:
            result = method(*args, **kwargs)
        finally:
            self._collecting = is_nested
        if not is_nested:
            self.calls.resumes.collections += 1
        return result

    def train(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the model's `train`, traced if a window is open."""
        model, learner = self.model(), self.learner
        if self.rollouts:
            self.rollouts.collected()
        try:
            self.calls.resumes.before_train(model)
            self.calls.settings.before_train(model)
            if learner.schedule.is_open:
                learner.set_tracing(True)
        except Exception as error:
            self.calls.guard.report(error)
        result = method(*args, **kwargs)
        try:
            self.calls.settings.after_train(model)
        except Exception as error:
            self.calls.guard.report(error)
        return result

    def run_callback(self, event: str, callback: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run one event of one callback, which may be inside another."""
        spying = None
        if not self.callbacks:
            self.evaluations.depth = None
            if event == "on_rollout_end" and self.rollouts:
                self.rollouts.collected()
            elif event == "on_step" and self._reads.wants_to_look and self.training:
                spying = self._reads.spy_on(self.training.watched)
        if event == "on_training_start":
            self.calls.callback_starts(self._proxy, callback)
        self.callbacks.append(callback)
        try:
            result = method(*args, **kwargs)
            if event == "on_step" and not result and len(self.callbacks) == 1:
                with self.calls.guard:
                    self.calls.resumes.stopped(self._proxy)
            return result
        finally:
            if self.evaluations.depth == len(self.callbacks):
                self.evaluations.end()
            self.callbacks.pop()
            if spying:
                spying.remove()

    def collects(self) -> bool:
        """Whether the algorithm itself is collecting steps."""
        return self._collecting is not False and not self.callbacks

    @property
    def is_undisturbed(self) -> bool:
        """Whether only callbacks could still predict or log anything of interest."""
        return self._is_stock and not self.logger.follows_algorithm

    @property
    def algorithm_is_running(self) -> bool:
        """And not a callback, or the script around it."""
        return self.is_learning and not self.callbacks

    # What the learner asks

    def optimisers(self) -> Iterable[Any]:
        return settings.optimisers_of(self._proxy)

    def stored_rollout(self) -> StoredRollout | None:
        return stored_rollout(self._proxy.rollout_buffer) if self.rollouts else None

    def traces_acting(self) -> bool:
        if self._picks_its_own_way and self.learner.has_updated:  # Its first steps may all have been random.
            return True
        return self._acts_its_own_way and self.learner.schedule.calls < TRACED_ACTING

    def records_steps(self) -> bool:
        is_a_game = self.learner.feed.players == 2  # Only the steps show whom it pays.
        return self.samples or is_a_game or (self._acts_its_own_way and self.learner.schedule.calls <= TRACED_ACTING)

    def role_of(self, watched: WatchedEnv, env: Any) -> Role:
        training = self.training
        if self.is_learning and training is not None and self._collecting is not False and not self.callbacks:
            if training.watched is not watched:
                training = self._changed_training_env(watched)
            if training is not None:
                has_jumped = (training.interrupted or training.evaluated) and training.resume()
                if has_jumped and self._replay:
                    self._replay.interrupt()
                return Role.TRAINING
        return Role.EVALUATION if self.evaluations.before_step(watched, env) else Role.OTHER

    def _changed_training_env(self, watched: WatchedEnv) -> TrainingEnv | None:
        """Take this env up for training, if the model has been given it since."""
        model: Any = self.model()
        if model.env is None or self._recorder.watch(model.env) is not watched:
            return None
        training = self._training_env(model)
        training.interrupted = True
        return training

    def after_step(self, watched: WatchedEnv, step: Step, role: Role) -> None:
        if role is not Role.TRAINING:
            self._after_other_step(watched, step)
            return
        self.feed.seen["steps"] += len(step.rewards)
        self.evaluations.predicted_at = None
        self._steps_in_call += 1
        if self._normaliser is not None and self._normaliser.norm_reward:
            step.env_rewards = self._normaliser.old_reward
        if step.is_eventful or self._steps_in_call <= 2:
            self._after_eventful_step(watched, step)
        if self._buffer:
            self._buffer.after_step(step, watched)

    def _after_eventful_step(self, watched: WatchedEnv, step: Step) -> None:
        assert self.training is not None
        model = self._proxy
        self.learner.log.steps = model.num_timesteps  # Findings go by its own count, which a call of learn may reset.
        if self._steps_in_call <= 2:
            with self.calls.guard:
                if self._steps_in_call == 1:
                    self.calls.files.first_step(model)
                else:
                    self.calls.settings.after_second_step(model)
            if self._steps_in_call == 2:  # The first step has set ε.
                self.learner.health.note_exploration()
        self.calls.resumes.trained(step)
        episodes = self.training.after_eventful_step(step)
        if episodes or self._reads.step is not None:
            self._reads.stepped(step, episodes, watched.infos)
        conditions = self.evaluations.conditions
        if self.rollouts and self.rollouts.was_masked is not None and not conditions.trains_masked:
            conditions.trains_masked = self.rollouts.was_masked

    def _after_other_step(self, watched: WatchedEnv, step: Step) -> None:
        training = self.training
        is_training_env = training is not None and training.watched is watched
        self.evaluations.after_step(watched, step, disturbs_training=self.is_learning and is_training_env)
        if training is not None:
            training.evaluated |= self.evaluations.predicted_at is not None and not self.algorithm_is_running
            if training.used_by_another(watched) and self._replay:
                self._replay.interrupt()

    def after_reset(self, watched: WatchedEnv, mask: Array | None) -> Role:
        if self.training is None or not self.training.was_reset(watched, self.algorithm_is_running):
            return Role.OTHER
        if self._replay:
            self._replay.was_reset()
        return Role.TRAINING if self.algorithm_is_running else Role.OTHER

    def before_update(self, optimiser: Any) -> bool:
        if self.callbacks:
            return False
        if not self._has_updated:
            self._has_updated = True
            expect_updates(self.feed)
        if self.rollouts and optimiser is not None:
            self.rollouts.updating()
        return True

    def close(self) -> None:
        self.evaluations.close()
        self.logger.close()
        files = self.calls.files
        logs_its_own = files.has_output and not files.has_monitor
        self.learner.scores.hand_on(logs_its_own, of_a_loop=False, has_own_callback=files.has_own_callback)
        self.learner.trace.hand_on()
