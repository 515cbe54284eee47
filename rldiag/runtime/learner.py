"""Follow one learner, of whatever framework: pass each env step and each update to the sources that read it."""

from collections.abc import Callable
from math import isclose
from types import FrameType
from typing import TYPE_CHECKING, Any

from rldiag.evidence.arrays import Array, size_in_bytes
from rldiag.evidence.feed import Feed
from rldiag.evidence.rollout import Rollout
from rldiag.evidence.scores import OF_SCORES
from rldiag.evidence.steps import Step
from rldiag.evidence.targets import Targets
from rldiag.instrument.locations import running_line
from rldiag.sources.envs.layers import widest_output
from rldiag.sources.envs.watched import WatchedEnv
from rldiag.sources.framework import Depth, Framework, Role
from rldiag.sources.health.keeper import HealthKeeper
from rldiag.sources.health.recent import MAX_CALLS
from rldiag.sources.scores.keeper import EnvUse, Scorekeeper
from rldiag.sources.scores.tracing import TraceWriter
from rldiag.sources.updates.expectations import OF_UPDATES, expect_jax
from rldiag.sources.updates.schedule import Schedule
from rldiag.sources.updates.step_log import StepLog

if TYPE_CHECKING:
    from rldiag.runtime.waiting_steps import WaitingSteps
    from rldiag.sources.jax.reader import JaxReader
    from rldiag.sources.updates.reader import SharedTorch, UpdateReader
    from rldiag.sources.updates.windows import WindowedReader

BLOCK_STEPS, BLOCK_SHARE = 256, 1 / 32  # the most calls of step in a block, and its share of the budget


class Learner:
    """One SB3 model or hand-written loop, and the feed that takes its evidence.

    Every step is added to its episode's return. It then waits with others, in a block, to be searched for NaNs and
    digested into `trace`, which `rldiag.compare` reads. Updates are traced only in the windows that `schedule` places.
    In and just before one, steps are also recorded in `log`, and `reader` finds there the steps behind a loss.
    `rldiag.infer` has the map of that part.
    """

    def __init__(self, feed: Feed, framework: Callable[["Learner"], Framework], is_the_users_run: bool = True) -> None:
        """A run that rldiag drives itself has no scores or trace, since its schedules and evaluations aren't real."""
        self.feed, self.is_the_users_run = feed, is_the_users_run
        self.log, self.scores = StepLog(feed.budget_bytes), Scorekeeper(feed)
        self.trace = TraceWriter(feed, lambda: self.framework.optimisers())
        self.health = HealthKeeper(self.scores)
        if is_the_users_run:
            feed.add(self.health.log)
        self.updates: UpdateReader | None = None  # once the program has imported torch
        self.jax: JaxReader | None = None  # and JAX
        self.reader: WindowedReader | None = None  # whichever of the two read the last update
        self.is_updating = False  # a backward pass or an optimiser step has come since the last env step
        self._role = Role.OTHER  # of the step in progress
        self._records = False  # it goes into the log
        self._weights_moved = True  # since the trace last read them
        self._last_env: WatchedEnv | None = None
        self._use: EnvUse | None = None  # of that env
        self._block: list[Step] = []
        self._block_envs: list[Any] = []  # for each step of the block, a weak reference to its env
        self._block_size, self._steps_before_block = BLOCK_STEPS, 0
        self._block_line: str | None = None  # the program's line that took its first step
        self._waiting: WaitingSteps | None = None  # a simulator's, between windows
        self.framework = framework(self)
        self.schedule = Schedule(brief=self.framework.depth < Depth.TARGETS)

    def attach(self, torch: "SharedTorch") -> None:
        """Begin to follow the updates that it may make in torch."""
        from rldiag.sources.updates.reader import UpdateReader

        self.updates = UpdateReader(
            self.feed, self.log, self.schedule, torch, self.framework.depth, self.read_block, self.health
        )
        self.updates.targets.is_replay = self.framework.samples
        self.updates.objectives.stored_rollout = self.framework.stored_rollout
        self.reader = self.reader or self.updates

    def attach_to_jax(self, outside: FrameType | None) -> None:
        """Begin to follow the updates that it may make in JAX."""
        from rldiag.sources.jax.reader import JaxReader

        self.jax = JaxReader(self.feed, self.log, self.schedule, self.framework.depth, outside)
        self.jax.targets.is_replay = self.framework.samples
        self.jax.objectives.stored_rollout = self.framework.stored_rollout

    @property
    def has_updated(self) -> bool:
        if self.is_updating or (self.reader is not None and self.reader.count > 0):
            return True
        return self.framework.tables is not None and self.framework.tables.has_table

    @property
    def _count_of_updates(self) -> int:
        return 0 if self.reader is None else self.reader.count

    @property
    def _may_learn_in_jax(self) -> bool:
        """Whether its last update was made in JAX, or it has made none yet."""
        return self.reader is self.jax or not self._count_of_updates

    # Env steps

    def before_step(self, watched: WatchedEnv, env: Any) -> Role:
        """End the update that came before this step, if one did, and move the schedule on."""
        if self.is_updating:
            self.end_update()
        role = self._role = self.framework.role_of(watched, env)
        if role is Role.TRAINING or role is Role.UNKNOWN:
            self.schedule.calls += 1
            if self.schedule.calls >= self.schedule.wake_at:
                self.schedule.wake()
                self._follow_schedule(watched, env)
        elif role is Role.EVALUATION:
            if self.updates is not None:
                self.updates.step_aside()
            if self.jax is not None:
                self.jax.step_aside()
        if self.jax is not None and role is not Role.TRAINING and self.reader is self.jax:
            self.jax.await_update()  # It ends any evaluation.
        if watched.simulator is not None or self._waiting is not None:
            self._choose_whether_to_wait(watched, role)
        return role

    def _choose_whether_to_wait(self, watched: WatchedEnv, role: Role) -> None:
        """Leave a simulator's step on its device if nothing needs it yet; or else catch up on those that were left."""
        may_wait = role is Role.TRAINING and not (self._records or self.schedule.is_open)
        waiting, simulator = self._waiting, watched.simulator
        if waiting is not None:
            if may_wait and waiting.watched is watched and not waiting.backlog.is_full:
                return
            self.read_block()
        can_wait = simulator is not None and simulator.is_on_a_device and watched is self._last_env
        if may_wait and can_wait and self.updates is not None and self.framework.lets_steps_wait():
            from rldiag.runtime.waiting_steps import WaitingSteps

            self.read_block()
            self._waiting = WaitingSteps(self, watched)

    def _follow_schedule(self, watched: WatchedEnv, env: Any) -> None:
        """Start or stop recording and tracing."""
        self._records = self.schedule.records and self.framework.records_steps()
        self.set_tracing(self.schedule.is_open and self.framework.traces_acting())
        if self.updates is not None and self.schedule.is_open and watched is not self._last_env:
            self.updates.declare_outputs(widest_output(env, watched.is_vector))

    def set_tracing(self, wanted: bool) -> None:
        """Trace the framework that it learns in; or, until that is known, each one that the program has imported."""
        if self.updates is not None:
            self.updates.set_tracing(wanted and self.reader is self.updates)
        if self.jax is not None:
            self.jax.set_tracing(wanted and self._may_learn_in_jax)

    def wants_endings(self, watched: WatchedEnv) -> bool:
        """Whether anything would read the final observations and returns of the step to come."""
        if self._records or self.framework.reads_every_ending or watched.interior.sub_envs is not None:
            return True
        return self.scores.wants_episodes(self.scores.use_of(watched))

    def after_step(self, watched: WatchedEnv, step: Step) -> None:
        role = self._role
        self.framework.after_step(watched, step, role)
        if step.is_held and self._waiting is not None:
            self._waiting.count()
        if role is Role.OTHER or step.is_held:
            return
        if watched is not self._last_env or self._use is None:
            self._last_env, self._use = watched, self.scores.use_of(watched)
        if self.is_the_users_run:
            self.scores.add(self._use, step, watched.infos, trains=role is Role.TRAINING)
            if step.flags or role is not Role.TRAINING:
                self.health.after_step(self._use, step, role)
        if role is Role.EVALUATION:
            return
        if not self._block:
            self._begin_block(step)
        if self._weights_moved and not self.trace.is_full:
            self._read_weights()
        self._block.append(step)
        self._block_envs.append(watched.env)
        self.log.steps += len(step.rewards)
        if self._records:
            self._record(watched, step)
        else:
            self.log.has_gaps = True
        if step.flags and self.reader is not None and not self.schedule.is_open:
            self.reader.after_ending_between_windows(step, self.framework.traces_acting)
        if len(self._block) >= self._block_size:
            self.read_block()

    def _record(self, watched: WatchedEnv, step: Step) -> None:
        """Log a step. `TargetReader.after_update` reads it back, once the update that follows is over."""
        history = self.log.add(watched, step)
        if self.updates is not None and self.reader is self.updates:
            self.updates.after_recorded_step(history, step)
        if self.jax is not None and self._may_learn_in_jax:
            self.jax.after_recorded_step(history, step)

    def _read_weights(self) -> None:
        self._weights_moved = False
        if self.is_the_users_run and self.updates is not None:
            with self.updates.unseen():
                self.trace.read_weights(waiting=len(self._block))

    def _begin_block(self, first: Step) -> None:
        fitting = self.feed.budget_bytes * BLOCK_SHARE // max(1, size_in_bytes(first.observations))
        self._block_size = min(BLOCK_STEPS, int(fitting))
        self._steps_before_block, self._block_line = self.log.steps, running_line()

    def read_block(self) -> None:
        """Search the waiting steps for NaNs, and add them to the trace."""
        if self._waiting is not None:
            waiting, self._waiting = self._waiting, None
            waiting.hand_on()
        steps, envs, self._block, self._block_envs = self._block, self._block_envs, [], []
        if steps and self.is_the_users_run:
            self.trace.add(steps)
            if self.schedule.opens_within(MAX_CALLS):
                self.health.add_steps(steps, envs)
            self.health.settle(self._count_of_updates)
        if steps and self.updates is not None:
            self.updates.finite.look_at_steps(steps, envs, self._steps_before_block, self._block_line)

    def before_reset(self, watched: WatchedEnv, env: Any) -> None:
        if self.is_updating:
            self.end_update()
        if self._waiting is not None and self._waiting.watched is watched and watched.may_reset_all:
            assert watched.simulator is not None
            if watched.simulator.wants_full_reset():
                self.read_block()
        self.framework.before_reset(watched, env)

    def after_reset(self, watched: WatchedEnv, mask: Array | None) -> None:
        role = self.framework.after_reset(watched, mask)
        self.scores.was_reset(watched, mask)
        if role is Role.OTHER or role is Role.EVALUATION:
            return
        if self.schedule.calls + 1 >= self.schedule.wake_at:
            self._follow_schedule(watched, watched.env())
        if self._records:
            self.log.was_reset(watched, mask)
        if self.updates is not None:
            self.updates.after_reset(watched)
        if self.jax is not None and self._records:
            self.jax.after_reset(watched.shown)

    def logged(self, tag: str, value: float, step: int) -> None:
        """Note a scalar that the program wrote to a log."""
        is_loss = self.updates is not None and isclose(value, self.updates.finite.last_loss, rel_tol=1e-6)
        self.scores.logged(tag, value, step, is_loss)

    # Updates

    def updating(self, optimiser: Any) -> "UpdateReader | None":
        """Return who is to read a backward pass, or this optimiser's step; None if it isn't this learner's."""
        if self.updates is None or not self.framework.before_update(optimiser):
            return None
        self.is_updating, self.reader = True, self.updates
        return self.updates

    def updating_in_jax(self) -> bool:
        """Note that JAX takes a gradient. Returns whether that is this learner's."""
        if self.jax is None or not self.framework.before_update(None):
            return False
        if self.reader is not self.jax:
            self.reader, self.schedule.sees_every_update, self.feed.idle = self.jax, False, False
            expect_jax(self.feed)
            if self.updates is not None:
                self.updates.step_aside()
        self.is_updating = True
        return True

    def weights_changed(self) -> None:
        """Have the trace read the weights at the next step, though no update has come."""
        self._weights_moved = True

    def end_update(self) -> None:
        """Read the update that is over. A fault in rldiag ends the tracing for good."""
        assert self.reader is not None
        self.is_updating, has_stepped_optimiser = False, bool(self.reader.update.optimisers)
        self._weights_moved |= has_stepped_optimiser
        is_in_window = self.schedule.is_open
        try:
            ends_window = self.reader.end_update()
        except Exception as error:
            self.schedule.stop()
            self.reader.step_aside()
            self.update_crashed(error)
            ends_window = False
        self.framework.after_update(has_stepped_optimiser, ends_window)
        self.feed.is_half_read = self.schedule.is_open
        if ends_window:
            self.feed.has_news()
            self._plan_for_a_time_limit()
        if is_in_window and self.updates is not None and self.reader is self.updates:
            self._hand_on_measurements(self.updates)

    def _plan_for_a_time_limit(self) -> None:
        """Place a window where a simulator's next time limit is due, since none will be seen coming until then."""
        watched = self._last_env
        if watched is None or watched.simulator is None or self.reader is None or self.reader.targets.saw_time_limit:
            return
        if calls := watched.simulator.calls_to_time_limit(watched.steps):
            self.schedule.time_limit_is_due(calls)

    def _hand_on_measurements(self, updates: "UpdateReader") -> None:
        """Give a measured update its row. Only now does the framework know which env it learned from."""
        ends_window = not self.schedule.is_open
        if not (updates.meter.has_news or ends_window):
            return
        if self._last_env is not None and self._use is not None and self._use.is_learned_from:
            self.health.env = self._last_env.env
        if self._block:
            self.health.add_steps(self._block, self._block_envs)
        self.health.settle(updates.count)
        updates.meter.end_update(updates.targets.discounting, ends_window)

    def update_crashed(self, error: Exception) -> None:
        """Report a fault of rldiag's own in following an update."""
        from_losses = [Rollout] if self.framework.depth is Depth.EVERYTHING else []
        self.feed.crashed("following the update", error, Targets, *OF_UPDATES, *from_losses)

    def tick(self) -> None:
        """End an update and move the schedule on, where no env step does that."""
        self.end_update()
        self.schedule.calls += 1
        self.schedule.wake()
        if self.updates is not None:
            self.updates.set_tracing(True)

    def step_aside(self) -> None:
        """Stop tracing, while another learner runs or none does."""
        if self.is_updating:
            self.end_update()
        self.read_block()
        self.schedule.wake_at = 0
        for reader in filter(None, (self.updates, self.jax)):
            reader.step_aside()

    def close(self, finished: bool) -> None:
        """Hand on all that is left. `finished` says that the program ended by itself."""
        try:
            self.step_aside()
            for reader in filter(None, (self.updates, self.jax)):
                reader.close(finished, self.framework.interval_to_come)
        except Exception as error:
            self.update_crashed(error)
        with self.feed.guarded("following the run's episodes", *OF_SCORES):
            self.framework.close()
        self.health.settle(self._count_of_updates, is_over=True)
        self.feed.catch_up()
        self.feed.env_steps, self.feed.is_half_read, self.feed.interim = self.log.steps, False, []
        self.feed.has_news()
