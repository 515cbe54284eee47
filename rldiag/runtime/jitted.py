"""Decide, for each compiled JAX call, whose it is and whether to replay it; and then let it run."""

import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from rldiag.evidence.coverage import CALL_TO_ADD
from rldiag.evidence.feed import Feed
from rldiag.evidence.rollout import Rollout
from rldiag.evidence.targets import Targets
from rldiag.instrument.imports import when_imported
from rldiag.instrument.locations import running_line
from rldiag.runtime.learner import Learner
from rldiag.runtime.replays import CallReplay, guarded, reader_of
from rldiag.runtime.trainings import CompiledTraining
from rldiag.runtime.without_env import DataSet
from rldiag.sources.framework import Depth, Framework
from rldiag.sources.jax import dispatch
from rldiag.sources.jax.dispatch import CompiledCall
from rldiag.sources.jax.marks import GymnaxMarks
from rldiag.sources.jax.programs import LAYERS, CallSite, JaxProgram, program_of
from rldiag.sources.loop.expectations import expect_of_a_loop
from rldiag.sources.updates.windows import MIN_LOSSES

if TYPE_CHECKING:
    from rldiag.runtime.session import Session

MAX_COUNTED_CALLS = 2048  # of functions that step gymnax envs. Counting one takes longer than a small env's step.
OTHER_ENVS = ("brax", "craftax", "jaxmarl", "jumanji", "mujoco_playground", "navix", "pgx", "xminigrid")  # for wording
NO_ENV = (
    "no env was seen to step, so rewards and done flags weren't compared with the targets. Inside JAX, rldiag knows "
    "only gymnax's envs{}"
)
OWN_ENV = "The env is the program's own code, so its rewards and done flags weren't checked, and were taken as given"
NOT_CALLED = (
    "JAX traced a gradient, but no call of it was seen: rldiag doesn't see one that was compiled ahead of time, with "
    "lower().compile(), or that runs in another thread"
)


class InsideJax(Framework):
    """A learner whose envs are gymnax's. Its steps are seen only in replays."""

    depth = Depth.EVERYTHING


class JittedCalls:
    """Listens to one session's compiled calls."""

    def __init__(self, session: "Session", thread: int, was_imported: bool) -> None:
        """If JAX `was_imported` before the watch began, it may have traced functions that have no marks."""
        self._session, self._thread, self._may_be_stale = session, thread, was_imported
        self._trainings: weakref.WeakKeyDictionary[JaxProgram, CompiledTraining] = weakref.WeakKeyDictionary()
        self.learners: list[Learner] = []  # those that no Gymnasium env feeds
        self._on_gymnax: Learner | None = None  # that the program steps, or updates, call by call
        self._without_env: Learner | None = None
        self._current: Learner | None = None  # of the last call
        self._counted_calls = 0
        self._has_traced_gradient = self._has_seen_gradient = False
        self._undo = ExitStack()
        dispatch.listen(self, thread)
        self._undo.callback(dispatch.stop_listening, self, thread)
        self._undo.callback(when_imported("gymnax", self._attach_to_gymnax))

    def _attach_to_gymnax(self) -> None:
        self._undo.callback(GymnaxMarks(self._thread).close)

    def close(self, finished: bool, loop_feed: Feed | None) -> None:
        with self._undo, dispatch.paused():
            for learner in self.learners:
                learner.close(finished)
            if self._without_env is not None:
                self._judge_without_env(self._without_env, loop_feed)
            if loop_feed is not None and self._has_traced_gradient and not self._has_seen_gradient:
                loop_feed.expect(NOT_CALLED + CALL_TO_ADD, Rollout, Targets)

    def _judge_without_env(self, learner: Learner, loop_feed: Feed | None) -> None:
        """Let updates with no env stand for the program only if nothing else learned."""
        if any(one.has_updated for one in self.learners if one is not learner) or self._session.has_updated_on_an_env:
            learner.feed.withdraw()
        elif reader_of(learner).objectives.acts_on_its_rows and reader_of(learner).bootstraps_from_later_rows:
            learner.feed.required = ("update",)  # It was seen to act, and to learn from just those steps.
            learner.feed.remark(OWN_ENV)

    # What the dispatcher asks

    @property
    def sees_every_call(self) -> bool:
        learner = self._current
        return learner is not None and learner.jax is not None and learner.jax.is_tracing

    def is_stale(self, jaxpr: Any) -> bool:
        if self._may_be_stale and program_of(jaxpr).lacks_marks:
            self._may_be_stale = False
            return True
        return False

    def gradient_is_traced(self) -> None:
        self._has_traced_gradient = True

    def on_call(self, call: CompiledCall) -> Sequence[Any]:
        session, program, learner = self._session, None, None
        if session.recorder.in_env.busy:  # A Gymnasium env may be made of JAX.
            return call.run()
        try:
            program = program_of(call.jaxpr)
            self._has_seen_gradient |= "gradients" in program.marks
            learner = self._learner_of(program)
        except Exception as error:
            session.crashed(error)
        self._current = learner
        if learner is None or program is None:
            return call.run()
        if (training := self._trainings.get(program)) is not None:
            call.is_cached = False
            training.replay_the_start(call)
            session.training_is_next(training.length)
            return training.run(call)
        return self._replay_and_run(learner, call, program)

    # Whose call it is

    def _learner_of(self, program: JaxProgram) -> Learner | None:
        running, marks = self._session.running, program.marks
        if running is not None and running.framework.declares_itself:
            return None if "step" in marks else running
        if (
            program not in self._trainings
            and program.trains
            and (loop := program.training_loop(program.site_at(running_line())))
        ):
            self._trainings[program] = CompiledTraining(self._new_learner(InsideJax), *loop, self._after_update)
        if program in self._trainings:
            return self._trainings[program].learner
        if self._on_gymnax is None and marks & {"step", "reset"}:
            self._on_gymnax = self._new_learner(InsideJax)
        is_on_gymnasium = running is not None and self._session.has_env
        if self._on_gymnax is not None and (
            marks & {"step", "reset"} or not is_on_gymnasium or self._on_gymnax.log.steps
        ):
            return self._on_gymnax
        if is_on_gymnasium and running is not None and (running.log.steps or not marks):
            return running
        if self._without_env is None and "gradients" in marks and running is not None:
            self._without_env = self._new_learner(DataSet)
            others = " or ".join(name for name in OTHER_ENVS if name in sys.modules)
            reason = NO_ENV.format(f", and not those of {others}" if others else "")
            self._without_env.feed.expect(reason + CALL_TO_ADD, Rollout, Targets)
        return self._without_env

    def _new_learner(self, framework: type[Framework]) -> Learner:
        learner = self._session.new_learner(lambda _: framework())
        expect_of_a_loop(learner.feed)
        learner.feed.location = running_line()
        reader_of(learner).set_tracing(True)
        self.learners.append(learner)
        return learner

    # Calls that are a part of a loop in Python

    def _replay_and_run(self, learner: Learner, call: CompiledCall, program: JaxProgram) -> Sequence[Any]:
        reader, replay, nodes = reader_of(learner), CallReplay(learner, self._after_update), None
        with guarded(learner):
            if "step" in program.marks:
                self._before_steps(learner, call)
            site = program.site_at(running_line() if reader.is_tracing or program.marks else None)
            has_news = program.marks or not program.names.isdisjoint(LAYERS)
            links = (reader.tape.linked(argument) for argument in call.arguments)
            if reader.is_tracing and (has_news or any(node is not None and node.is_traced for node in links)):
                reader.tape.seeds = program.seeds or reader.tape.seeds
                nodes = replay.run(call.jaxpr, call.arguments, site)
            if "step" in program.marks:
                self._after_steps(learner, program, site, was_replayed=nodes is not None)
            if "gradients" in program.marks:
                self._after_gradients(learner, call, was_replayed=nodes is not None or replay.has_read_a_loss)
        results = call.run()
        if nodes is not None and reader.is_tracing:
            with guarded(learner):
                reader.tape.link(nodes, results)
        return results

    def _before_steps(self, learner: Learner, call: CompiledCall) -> None:
        """End the update before a call that steps gymnax envs, and open a window if one is due."""
        if learner.is_updating:
            learner.end_update()
            self._after_update()
        self._counted_calls += not learner.schedule.is_open
        if self._counted_calls < MAX_COUNTED_CALLS:
            call.is_cached = False
            learner.schedule.wake()
            reader_of(learner).set_tracing(True)
        elif self._counted_calls == MAX_COUNTED_CALLS:
            dispatch.see_next_calls()

    def _after_steps(self, learner: Learner, program: JaxProgram, site: CallSite, was_replayed: bool) -> None:
        """Count the steps that weren't replayed, and bring the next window forward to a time limit that is due."""
        envs, schedule = reader_of(learner).gymnax, learner.schedule
        if (
            (left := envs.steps_to_time_limit)
            and not schedule.is_open
            and not reader_of(learner).targets.saw_time_limit
        ):
            schedule.time_limit_is_due(left)
        schedule.calls += envs.skip(Counter() if was_replayed else program.steps(site))

    def _after_gradients(self, learner: Learner, call: CompiledCall, was_replayed: bool) -> None:
        call.is_cached &= not self._session.counts_updates
        if not was_replayed and not learner.is_updating and learner.updating_in_jax():
            reader_of(learner).untraced_loss()
        if learner is not self._without_env:
            self._session.jax_has_updated(is_on_gymnasium=learner not in self.learners)
        elif (update := reader_of(learner).update).optimisers or update.losses >= MIN_LOSSES:
            # With no env step to end an update, a call that moves weights does.
            learner.end_update()
            self._session.end_update_without_env()

    def _after_update(self) -> None:
        self._session.tell_news(self._current)
