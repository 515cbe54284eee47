"""Work out, for a hand-written loop, what SB3 would declare: which envs it learns from, and with which optimisers."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from rldiag.evidence import resuming
from rldiag.evidence.arrays import Array
from rldiag.evidence.env import FirstActions, OfEnv
from rldiag.evidence.episodes import Cast, Episode
from rldiag.evidence.steps import Step
from rldiag.instrument.locations import running_line
from rldiag.sources.envs.recorder import MAX_FOLLOWED_ENVS, EnvRecorder
from rldiag.sources.envs.watched import WatchedEnv
from rldiag.sources.framework import Depth, Framework, Role
from rldiag.sources.loop.episodes import WaitingEpisodes
from rldiag.sources.loop.evaluating import EvaluationStatistics
from rldiag.sources.loop.expectations import ONLY_SB3, expect_evaluation, expect_of_a_loop
from rldiag.sources.loop.interruptions import Interruptions
from rldiag.sources.loop.rates import LoadedRates
from rldiag.sources.loop.training_envs import TrainingEnvs
from rldiag.sources.scores import declared
from rldiag.sources.scores.keeper import EnvUse
from rldiag.sources.tables.reader import TableReader
from rldiag.sources.updates.expectations import expect_updates

if TYPE_CHECKING:
    from rldiag.runtime.learner import Learner

MAX_WAITING = 4096  # pieces of evidence on its envs, until the loop is known to learn


class Loop(Framework):
    """A learner that declares nothing. Its targets are read at the loss, and every env step may be training's."""

    depth = Depth.EVERYTHING

    def __init__(self, learner: "Learner", recorder: EnvRecorder, is_beside_models: Callable[[], bool]) -> None:
        """Beside SB3 models, a loop is most likely their evaluation, so it is traced only once it has updated."""
        self._learner, self._recorder, self._is_beside_models = learner, recorder, is_beside_models
        feed = self._feed = learner.feed
        self._optimisers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.stepped_optimisers: dict[int, Any] = {}  # by identity
        self._envs, self._episodes = TrainingEnvs(learner.scores, learner.log), WaitingEpisodes(feed, learner.log)
        self._statistics, self._interruptions = EvaluationStatistics(), Interruptions(feed)
        self.rates = LoadedRates(feed)
        self._loads_before = 0  # of weights from a file, as it made its first optimiser: they may be another learner's
        self._trains_loaded_weights = False
        self._followed: dict[WatchedEnv, bool] = {}  # its first envs, each with whether it had updated by then
        self._of_envs: deque[OfEnv] = deque(maxlen=MAX_WAITING)
        self._trains_on: WatchedEnv | None = None  # the env of the last step, if that was known to be training's
        self._use: EnvUse | None = None  # of the env of the last step
        self._updates = 0
        self.tables: TableReader = TableReader(feed, learner.log, self._table_was_read)
        expect_of_a_loop(feed)

    def optimisers(self) -> Iterable[Any]:
        return self._optimisers.keys()

    def optimiser_made(self, optimiser: Any) -> None:
        if (updates := self._learner.updates) is not None:
            self._loads_before = self._loads_before if self._optimisers else updates.checkpoints.loads
            self._trains_loaded_weights |= updates.checkpoints.holds_loaded_weights(optimiser)
        self._optimisers[optimiser] = None
        self.tables.stop()
        self._learner.weights_changed()

    @property
    def _has_loaded_weights(self) -> bool:
        updates = self._learner.updates
        return self._trains_loaded_weights or (updates is not None and updates.checkpoints.loads > self._loads_before)

    def records_steps(self) -> bool:
        return True

    def lets_steps_wait(self) -> bool:
        return self._interruptions.open is None and not self._statistics.is_busy and self._learner.schedule.windows > 0

    def traces_acting(self) -> bool:
        return self._learner.has_updated or not self._is_beside_models()

    def role_of(self, watched: WatchedEnv, env: Any) -> Role:
        if self.tables.is_on:
            self._look_for_tables(watched, env)
        if watched is self._trains_on:
            self._envs.has_trained = True
            return Role.TRAINING
        if not watched.used_at:
            self._follow(watched, env)
        if not self._learner.trace.wrappers and not watched.is_for_evaluation:
            self._learner.trace.wrappers = declared.wrappers_of(env)
        use = self._use = self._envs.before_step(watched)
        self._trains_on = watched if use.is_learned_from else None
        if use.is_learned_from:
            return Role.TRAINING
        is_trained = self._envs.updates > 0 or self._has_loaded_weights
        is_restored = self._learner.updates is not None and self._learner.updates.checkpoints.has_restored_weights
        self._statistics.before_step(watched, env, is_trained, is_restored, begins=use.evaluation is None)
        return Role.EVALUATION if watched.is_for_evaluation else Role.UNKNOWN

    def _look_for_tables(self, watched: WatchedEnv, env: Any) -> None:
        if self._is_beside_models():
            self.tables.stop()
        else:
            self.tables.before_step(watched, env)

    def _table_was_read(self, clocks: list[int], learns_from_last_env: bool) -> None:
        """A table changed after the steps with these clocks. From then on there is no loss to wait for."""
        if learns_from_last_env:
            self._envs.after_update()
        if not (schedule := self._learner.schedule).windows:
            schedule.stop()
            schedule.windows = 1
            self._episodes.note_updates(clocks)
            self._hand_on_episodes()

    def _follow(self, watched: WatchedEnv, env: Any) -> None:
        """Look inside the loop's first envs, until its first window has ended and their diaries are full."""
        is_wanted = not self._learner.schedule.windows and len(self._followed) < MAX_FOLLOWED_ENVS
        is_one_batch = watched.batched and not watched.is_vector  # It has no single envs inside.
        if is_wanted and not is_one_batch and watched.interior.sub_envs is None:
            self._followed[watched] = self._learner.has_updated
            with self._feed.guarded("looking inside the env", Episode, Cast):
                self._recorder.follow(watched, env)

    def after_step(self, watched: WatchedEnv, step: Step, role: Role) -> None:
        learner, use = self._learner, self._use
        assert use is not None
        # Rollouts and their rows are numbered as the program numbers them: from each update.
        if watched.last_update[0] != self._updates:
            watched.last_update = self._updates, step.call - 1
        step.since_update = step.call - watched.last_update[1]
        if self._interruptions.open is not None:
            self._interruptions.after_step(use, watched, step, learner.scores.at)
        if self._statistics.is_busy:
            self._statistics.after_step(watched, use, step, learner.scores.at + len(step.rewards))
        if not learner.schedule.windows and role is not Role.EVALUATION:
            if not learner.log.steps:
                self._feed.subject = f"the program's own loop on {watched.interior.name}"
            self._episodes.after_step(watched, step)
        if self.tables.is_on:
            self.tables.after_step(watched, step)
        if step.is_eventful:
            self._take_evidence_of_env(watched)

    def _take_evidence_of_env(self, watched: WatchedEnv) -> None:
        interior, learner = watched.interior, self._learner
        is_done = interior.sub_envs is not None and interior.has_full_diaries and learner.schedule.windows
        if is_done and watched in self._followed:
            self._recorder.unfollow(watched)
        while interior.of_env:
            self._of_envs.append(found := interior.of_env.popleft())
            found.step = learner.log.steps + watched.envs
            if isinstance(found, FirstActions):
                found.trained = self._has_loaded_weights or self._followed.get(watched, True)
        while self._of_envs and learner.has_updated:
            self._feed.add(self._of_envs.popleft())

    def before_reset(self, watched: WatchedEnv, env: Any) -> None:
        if not self._learner.schedule.windows:
            self._follow(watched, env)

    def after_reset(self, watched: WatchedEnv, mask: Array | None) -> Role:
        if self.tables.is_on:
            self.tables.after_reset(watched)
        use = self._learner.scores.known_use(watched)
        if use is not None and mask is None:
            if use.is_learned_from:
                self._interruptions.after_reset(use, watched)
            else:
                self._envs.after_reset(use)
        if watched.is_for_evaluation:
            return Role.EVALUATION
        if not self._learner.schedule.windows:
            self._episodes.after_reset(watched)
        return Role.UNKNOWN

    def before_update(self, optimiser: Any) -> bool:
        if self.tables.is_on:
            self.tables.stop(for_a_network=True)
        if self._feed.idle:
            self._feed.idle, self._feed.location = False, running_line()
            expect_updates(self._feed)
        if not self._learner.schedule.windows:
            self._episodes.before_update()
        if optimiser is not None:
            if id(optimiser) not in self.stepped_optimisers:
                self._take_on(optimiser)
            if self.rates.is_following:
                self.rates.before_step(optimiser)
            if self._interruptions.open is not None:
                self._interruptions.forget_inputs()
        return True

    def _take_on(self, optimiser: Any) -> None:
        """Note an optimiser's settings as it first steps, since they are known only once it has been built."""
        self._optimisers[optimiser], self.stepped_optimisers[id(optimiser)] = None, optimiser
        if self._learner.updates is not None:
            self._trains_loaded_weights |= self._learner.updates.checkpoints.holds_loaded_weights(optimiser)
        trace, number = self._learner.trace, list(self._optimisers).index(optimiser) + 1
        trace.settings = (trace.settings or declared.of_program()) | declared.of_optimiser(optimiser, number)

    def after_update(self, has_stepped_optimiser: bool, ends_window: bool) -> None:
        self._updates += 1
        if self._learner.reader is not None:
            self._learner.reader.targets.rollouts.updates = self._updates
        if has_stepped_optimiser:
            self._envs.after_update()
            if self._interruptions.open is not None or self._interruptions.found is not None:
                self._interruptions.after_update()
        if ends_window and self._learner.schedule.windows == 1:
            self._hand_on_episodes()
            self._recorder.expect_only_known_envs()

    def _hand_on_episodes(self) -> None:
        reader = self._learner.reader
        self._episodes.hand_on(None if reader is None else reader.targets)

    def leave_envs(self) -> None:
        """Hand on what was seen inside its envs, and stop looking, as another learner may take them over."""
        for watched in self._followed:
            watched.interior.flush(watched.env())
            self._take_evidence_of_env(watched)
            if self._learner.has_updated:
                self._feed.add(watched.setup())
                if (one_flag := watched.lengths.evidence(watched.env())) is not None:
                    self._feed.add(one_flag)
            self._recorder.unfollow(watched)
        self._followed, self._trains_on = {}, None
        self._hand_on_episodes()

    def close(self) -> None:
        learner = self._learner
        self.tables.close()
        self.leave_envs()
        self._statistics.close()
        self._interruptions.drop()
        targets = None if learner.reader is None else learner.reader.targets
        self._envs.decide({*targets.samples.columns, *targets.rollouts.columns} if targets else set())
        if not (learner.has_updated or (self._has_loaded_weights and not self._is_beside_models())):
            return
        if learner.has_updated and self._has_loaded_weights:  # It may be a resume.
            self._feed.expect(ONLY_SB3, resuming.ReplayResumption, resuming.AgeAtResume, *resuming.OF_FILES)
        for use in self._envs.uses:
            if use.tally.calls and not use.is_learned_from:
                expect_evaluation(self._feed)
            for evidence in self._statistics.evidence_of(use, self._trains_loaded_weights):
                self._feed.add(evidence)
        self._interruptions.close(learner.scores.evaluations_in_training)
        self.rates.close()
        learner.scores.hand_on(logs_its_own=learner.scores.has_logged, of_a_loop=True)
        learner.trace.hand_on()
