"""Hook one thread's envs, torch, JAX and SB3, and pass each event to the learner that it belongs to."""

import linecache
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from rldiag.evidence.arrays import Array
from rldiag.evidence.coverage import CALL_TO_ADD
from rldiag.evidence.env import OF_STEPS
from rldiag.evidence.episodes import Cast, Episode, FinalObservation
from rldiag.evidence.feed import Feed
from rldiag.evidence.rollout import Rollout
from rldiag.evidence.steps import Step
from rldiag.evidence.targets import Targets
from rldiag.evidence.transitions import Transitions
from rldiag.instrument.imports import when_imported
from rldiag.instrument.locations import WATCHING, running_line
from rldiag.runtime.alerts import Alerts
from rldiag.runtime.learner import Learner
from rldiag.runtime.limit import Enough, LossLimit
from rldiag.runtime.own_loop import OwnLoop, loop_of
from rldiag.runtime.without_env import learner_without_env
from rldiag.sources.agents.recorder import AgentRecorder
from rldiag.sources.envs.own_classes import OwnClasses
from rldiag.sources.envs.recorder import EnvRecorder
from rldiag.sources.envs.sub_envs import MAX_FOLLOWED
from rldiag.sources.envs.watched import WatchedEnv
from rldiag.sources.framework import Framework, Role
from rldiag.sources.jax.versions import has_hookable_jax, other_jax_in_words
from rldiag.sources.scores.writers import Writers

if TYPE_CHECKING:
    from rldiag.runtime.jitted import JittedCalls
    from rldiag.sources.language.reader import LanguageReader
    from rldiag.sources.sb3.adapter import Adapter
    from rldiag.sources.updates.reader import SharedTorch, UpdateReader

CUT_SHORT = "the program crashed or was stopped before any update"


class Session:
    """Watches one thread within a `with`: one SB3 model; or, given none, the program's own loop and all its models.

    A guest is attached to a thread that is already running, so all frames of that thread are the program's.
    """

    def __init__(
        self,
        new_feed: Callable[[], Feed],
        model: Any = None,
        max_updates: int | None = None,
        is_guest: bool = False,
        *,
        eval_env: Any = None,
        is_the_users_run: bool = True,
        alerts: Alerts | None = None,
    ) -> None:
        self._alerts = alerts
        self._with_news: dict[Feed, None] = {}
        self._new_feed, self._model, self._max_updates, self._is_guest = new_feed, model, max_updates, is_guest
        self._eval_env, self._is_the_users_run = eval_env, is_the_users_run
        self.models: Adapter | None = None  # once the program has imported SB3
        self._torch: SharedTorch | None = None  # and torch
        self._jax: JittedCalls | None = None  # and JAX
        self._loop: OwnLoop | None = None
        self._own_classes: OwnClasses | None = None
        self._without_env: Learner | None = None  # takes the updates that come before any env step
        self._language: LanguageReader | None = None  # takes them all, if it finds a language model
        self.has_env = False
        self._running: Learner | None = None  # the model that is learning, or else the loop
        self._stepping: Sequence[Learner] = ()  # those that are told of the env step in progress
        self._reader: UpdateReader | None = None  # of the backward pass or optimiser step in progress
        self.updates, self._has_new_update = 0, False
        self.loss_limit = LossLimit(max_updates)

    def __enter__(self) -> "Session":
        self._thread, self._undo = threading.get_ident(), ExitStack()
        linecache.checkcache()  # A script may have been edited since it last ran in this process.
        self._outside = None if self._is_guest else _outside_the_block()
        self.recorder = EnvRecorder(self)
        self._undo.callback(self._safely, self.recorder.close)
        if self._model is None:
            self._loop = OwnLoop(self.new_learner, self.recorder, self._has_models)
            self._running = self._loop.learner
            agents = AgentRecorder(self.recorder, self._has_models)
            self._undo.callback(self._safely, agents.close)
            self._own_classes = OwnClasses(self.recorder, agents)
            self._undo.callback(self._safely, self._own_classes.close)
        self._undo.callback(when_imported("gym", partial(self._safely, self.recorder.add_old_gym)))
        self._undo.callback(Writers(partial(self._safely, self._logged), self._thread).close)
        self._undo.callback(when_imported("torch", partial(self._safely, self._attach_to_torch)))
        self._undo.callback(when_imported("stable_baselines3", partial(self._safely, self._attach_to_sb3)))
        self._undo.callback(when_imported("jax", partial(self._safely, self._attach_to_jax, "jax" in sys.modules)))
        if self._eval_env is not None:
            self._safely(self.recorder.set_aside_for_evaluation, self._eval_env)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        finished = error is None or (isinstance(error, SystemExit) and not error.code)
        with self._undo:
            if self.models is not None:
                self._safely(self.models.close, finished)
            if self._jax is not None:
                self._safely(self._jax.close, finished, self._loop and self._loop.learner.feed)
            if self._loop is not None:
                if self._torch is not None and finished:
                    self._safely(self._torch.checkpoints.hand_on, self._loop.learner.feed)
                self._safely(self._loop.close, finished)
                self._safely(self._explain_no_update, self._loop.learner.feed, finished, isinstance(error, Enough))
            if self._language is not None:
                self._safely(self._language.close, finished)
        if isinstance(error, KeyboardInterrupt) and self._torch is not None:
            self._torch.tracer.restore_gradient_mode()
        self._outside = self._torch = self._jax = self._reader = self._language = None

    def _explain_no_update(self, loop_feed: Feed, finished: bool, was_stopped: bool) -> None:
        """If no learner both stepped an env and updated, say why; and let updates with no env stand for the program."""
        if self._language is not None and self._language.learner is not None:
            loop_feed.withdraw()  # Any env of its own only dealt in text.
            if self._without_env is not None:
                self._without_env.feed.withdraw()  # It was supervised training.
            return
        if self._without_env is None:
            if loop_feed.idle and not (finished or was_stopped):
                loop_feed.expect(CUT_SHORT, Rollout, Targets)
            return
        self._without_env.close(finished)
        if self.updates:
            self._without_env.feed.withdraw()  # It was pretraining, or fitted a model of something else.
        elif loop_feed.idle:
            loop_feed.withdraw()
            self._without_env.feed.idle = not self._is_guest

    def new_learner(self, framework: Callable[[Learner], Framework]) -> Learner:
        learner = Learner(self._new_feed(), framework, self._is_the_users_run)
        if self._alerts is not None:
            learner.feed.with_news = self._with_news
        if self._torch is not None:
            learner.attach(self._torch)
        if self._jax is not None:
            learner.attach_to_jax(self._outside)
        return learner

    def _attach_to_jax(self, was_imported: bool) -> None:
        if not has_hookable_jax():  # A torch program may import it too, so this is no crash.
            if self._loop is not None:
                self._loop.learner.feed.expect(other_jax_in_words() + CALL_TO_ADD, Rollout, Targets)
            return
        from rldiag.runtime.jitted import JittedCalls

        self._jax = JittedCalls(self, self._thread, was_imported)
        for learner in self._learners():
            learner.attach_to_jax(self._outside)

    def _attach_to_torch(self) -> None:
        from rldiag.sources.scores.checkpoints import Checkpoints
        from rldiag.sources.torch.events import TorchEvents
        from rldiag.sources.torch.tracer import Tracer
        from rldiag.sources.updates.reader import SharedTorch

        tracer = Tracer(self.recorder.in_env, self._thread, self._update_crashed, self)
        events = TorchEvents(self, self._thread)
        checkpoints = Checkpoints(self._thread, lambda: self.updates > 0, self.crashed)
        self._torch = SharedTorch(tracer, self._outside, events.notice_double_listings, checkpoints)
        self._undo.callback(self._safely, checkpoints.close)
        self._undo.callback(self._safely, tracer.close)
        self._undo.callback(self._safely, events.close)
        if self._loop is not None:
            self._loop.learner.attach(self._torch)
            self._look_for_a_language_model(self._torch)

    def _look_for_a_language_model(self, torch: "SharedTorch") -> None:
        from rldiag.sources.language.reader import LanguageReader
        from rldiag.sources.torch.tracer import Tracer

        def new_tracer(crashed: Callable[[Exception], None]) -> Tracer:
            return Tracer(self.recorder.in_env, self._thread, crashed, self)

        self._language = LanguageReader(self._new_language_feed, new_tracer, self._thread, torch, self.crashed)
        if self.has_env:
            self._language.env_is_used()

    def _new_language_feed(self) -> Feed:
        """Make the feed of a language model, which takes every update from now on."""
        for learner in filter(None, (self._running, self._without_env)):
            learner.step_aside()
        self._running, feed = None, self._new_feed()
        if self._alerts is not None:
            feed.with_news = self._with_news
        return feed

    def note_rewards(self, rewards: Array) -> None:
        if self._language is not None:
            self._language.note_rewards(rewards)

    def _note_env(self) -> None:
        self.has_env = True
        if self._language is not None:
            self._safely(self._language.env_is_used)

    def _attach_to_sb3(self) -> None:
        from rldiag.sources.sb3.adapter import Adapter

        assert self._torch is not None
        self.models = Adapter(self.new_learner, self._switch_to, self.recorder, self._torch.tracer, self._model)

    def _has_models(self) -> bool:
        return self.models is not None and self.models.latest is not None

    def _switch_to(self, model: Learner | None) -> None:
        """Give the events to an SB3 model that begins to learn; or, with None, back to the loop."""
        for learner in filter(None, (self._running, self._without_env)):
            self._safely(learner.step_aside)
        self._running = model or (None if self._loop is None else self._loop.learner)

    @property
    def _loop_is_running(self) -> bool:
        return self._loop is not None and self._running is self._loop.learner

    def _alert(self, alerts: Alerts, learner: Learner | None = None) -> None:
        """Tell of new findings, and stop the program if one calls for that."""
        feeds = list(self._with_news)
        self._with_news.clear()
        running = None if self._language is None or self._language.learner is None else self._language.learner.feed
        if (learner := learner or self._running) is not None:
            running, learner.feed.env_steps = learner.feed, learner.log.steps
        alerts.look_at(feeds, running)
        if alerts.is_stopping:
            raise Enough

    # A fault in rldiag goes to the report, never to the program.

    def _safely(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self.crashed(error)

    def crashed(self, error: Exception) -> None:
        learner = self._running or (self.models.latest if self.models is not None else None)
        kinds = Rollout, Transitions, Targets, Episode, Cast, FinalObservation, *OF_STEPS
        (self._new_feed() if learner is None else learner.feed).crashed("recording the run", error, *kinds)

    def _update_crashed(self, error: Exception) -> None:
        if self._running is None:
            self.crashed(error)
        else:
            self._running.update_crashed(error)

    # Events of envs

    def before_step(self, watched: WatchedEnv, env: Any) -> bool:
        if not self.has_env:
            self._note_env()
        if self._running is not None and (tables := self._running.framework.tables) and tables.new_updates:
            self.updates, self._has_new_update, tables.new_updates = self.updates + tables.new_updates, True, 0
        if self._has_new_update:
            self._has_new_update = False
            if self._max_updates is not None and self.updates >= self._max_updates:
                raise Enough
        running, models = self._running, self.models
        if self._torch is not None and self._torch.checkpoints.awaits_env:
            self._torch.checkpoints.env_steps()
        if self._without_env is not None and self._without_env.is_updating:
            self._without_env.step_aside()
        role = None if running is None else running.before_step(watched, env)
        if self._alerts is not None and (self._with_news or self._alerts.wants_every_step):
            self._alert(self._alerts)
        if running is not None and (
            models is None or not models.learners or (role is Role.TRAINING and models.running)
        ):
            self._stepping = (running,)
            return watched.envs <= MAX_FOLLOWED or running.wants_endings(watched)
        # Any model may be evaluated on this step, or have its training env disturbed by it.
        self._stepping = self._learners()
        for learner in self._stepping:
            if learner is not running:
                learner.before_step(watched, env)
        return True

    def after_step(self, watched: WatchedEnv, step: Step) -> None:
        for learner in self._stepping:
            learner.after_step(watched, step)
        watched.interior.of_episodes.clear()

    def before_reset(self, watched: WatchedEnv, env: Any) -> None:
        if not self.has_env:
            self._note_env()
        if self._running is not None:
            self._running.before_reset(watched, env)

    def after_reset(self, watched: WatchedEnv, mask: Array | None) -> None:
        for learner in self._learners():
            learner.after_reset(watched, mask)
        watched.interior.of_episodes.clear()

    def _learners(self) -> list[Learner]:
        """Every SB3 model that is still alive, and the loop if it is running."""
        models = [] if self.models is None else list(self.models.learners.values())
        return [*models, self._loop.learner] if self._loop and self._running is self._loop.learner else models

    def _logged(self, tag: str, value: float, step: int) -> None:
        if self.models is not None:
            self.models.logged(tag, value, step)
        if self._running is not None and self._loop_is_running:
            self._running.logged(tag, value, step)

    # What `JittedCalls` asks, and tells

    @property
    def running(self) -> Learner | None:
        return self._running

    @property
    def counts_updates(self) -> bool:
        return self._max_updates is not None

    @property
    def has_updated_on_an_env(self) -> bool:
        return self.updates > 0

    def jax_has_updated(self, is_on_gymnasium: bool) -> None:
        """Count an update. With no Gymnasium env to step next, this is also the time to stop the program."""
        if not is_on_gymnasium:
            self.loss_limit.after_update_without_env()
        elif not self._has_new_update:
            self.updates, self._has_new_update = self.updates + 1, True

    def training_is_next(self, updates: int | None) -> None:
        """Stop the program before a compiled call of so many updates, if those are more than it may make."""
        if self._max_updates is not None:
            self.loss_limit.before_updates(updates)

    def tell_news(self, learner: Learner | None) -> None:
        if self._alerts is not None:
            self._alert(self._alerts, learner)

    # Events of torch

    def _reader_of(self, optimiser: Any) -> "UpdateReader | None":
        """Find who is to read a backward pass, or this optimiser's step."""
        learner, loop = self._running, self._loop
        if learner is None or self.recorder.in_env.busy:  # An env may train an opponent.
            return None
        if loop is not None and learner is loop.learner:
            if loop.earlier is not None and optimiser is not None:
                loop.settle(optimiser)
                learner = self._running = loop.learner
            if not learner.log.steps:
                return None if loop.earlier is not None else self._reader_without_env(optimiser)
        reader = learner.updating(optimiser)
        if reader is not None and optimiser is not None and not self._has_new_update:
            self.updates, self._has_new_update = self.updates + 1, True
        return reader

    def _reader_without_env(self, optimiser: Any) -> "UpdateReader | None":
        """With no env step to end an update, the first backward pass after an optimiser's step does."""
        if self._without_env is None:
            if optimiser is None:
                return None
            refused = {} if self._own_classes is None else self._own_classes.refused
            self._without_env = learner_without_env(self.new_learner, self._is_guest, refused)
        learner = self._without_env
        if optimiser is None and learner.updates is not None and learner.updates.update.optimisers:
            learner.tick()
            self.end_update_without_env()
        return learner.updating(optimiser)

    def end_update_without_env(self) -> None:
        self.loss_limit.after_update_without_env()
        if self._alerts is not None:
            self._alert(self._alerts)

    def before_backward(self, loss: Any, inputs: Any, by_function: bool = False) -> bool:
        is_of_language = False
        if (language := self._language) is not None and language.is_awake:
            if language.learner is not None and language.has_stepped:
                self.updates += 1
                self.end_update_without_env()
            is_of_language = language.before_backward(loss)
        try:
            self._reader = self._reader_of(None)
            if self._max_updates is not None and self.recorder.calls:
                self.loss_limit.before_loss(self.recorder.calls)
            is_wanted = self._reader is not None and self._reader.before_backward(loss, inputs, by_function)
            self._reader = self._reader if is_wanted else None
            return is_wanted or is_of_language
        except Exception as error:
            self._update_crashed(error)
            return False

    def after_backward(self, returned: Mapping[int, Any]) -> None:
        try:
            if self._reader is not None:
                self._reader.after_backward(returned)
            if self._language is not None and self._language.is_awake:
                self._language.after_backward()
        except Exception as error:
            self._update_crashed(error)

    def before_optimiser_step(self, optimiser: Any, has_closure: bool) -> None:
        try:
            if self._torch is not None and self._torch.checkpoints.awaits_optimiser:
                self._torch.checkpoints.optimiser_steps()
            if self._language is not None and self._language.is_awake:
                self._language.before_optimiser_step(optimiser, has_closure)
            self._reader = self._reader_of(optimiser)
            if self._reader is not None:
                self._reader.before_optimiser_step(optimiser, has_closure)
        except Exception as error:
            self._update_crashed(error)

    def after_optimiser_step(self, optimiser: Any) -> None:
        try:
            if self._reader is not None:
                self._reader.after_optimiser_step(optimiser)
            if self._language is not None and self._language.is_awake:
                self._language.after_optimiser_step(optimiser)
        except Exception as error:
            self._update_crashed(error)

    def optimiser_made(self, optimiser: Any) -> None:
        if self._torch is not None:
            self._torch.made_at[optimiser] = running_line()
        if self._loop is not None:
            was_running = self._loop_is_running
            self._safely(self._loop.optimiser_made, optimiser)
            self._running = self._loop.learner if was_running else self._running

    def optimiser_loaded(self, optimiser: Any) -> None:
        if self.models is not None:
            self._safely(self.models.optimiser_loaded)
        if self._running is not None and self._loop_is_running:
            self._safely(loop_of(self._running).rates.loaded, optimiser, self._running.scores.at)

    def before_loading(self, module: Any, state: Any) -> None:
        if self._torch is not None:
            self._safely(self._torch.before_loading, module, state)
        if self._running is not None and self._running.updates is not None:
            self._safely(self._running.updates.blends.before_loading, module, state)

    def before_copying(self, weight: Any) -> None:
        if self._running is not None and self._running.updates is not None:
            self._safely(self._running.updates.blends.before_copying, weight)

    def weights_listed_twice(self) -> None:
        if self._running is not None and self._running.updates is not None and self._running.has_updated:
            self._safely(self._running.updates.trace_a_copy)


def _outside_the_block() -> FrameType | None:
    """The caller of the code that began to watch. From there out, frames are a test runner's or a kernel's."""
    frame, ours = sys._getframe(1), (*WATCHING, "rldiag.watching", "contextlib")
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(ours):
        frame = frame.f_back
    return frame.f_back
