"""Decide, for each compiled JAX call, whose it is and whether to replay it; and then let it run."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rldiag.evidence.coverage import CALL_TO_ADD
from rldiag.evidence.feed import Feed
from rldiag.evidence.rollout import Rollout
from rldiag.evidence.targets import Targets
from rldiag.instrument.imports import when_imported
from rldiag.instrument.locations import running_line
from rldiag.runtime.learner import Learner
from rldiag.runtime.replays import Replay
from rldiag.runtime.without_env import DataSet
from rldiag.sources.framework import Depth, Framework
from rldiag.sources.jax import dispatch
from rldiag.sources.jax.dispatch import CompiledCall
from rldiag.sources.jax.marks import GymnaxMarks
from rldiag.sources.jax.programs import LAYERS, CannotReplay, Operation, Program, Site, program_of
from rldiag.sources.jax.snapshots import MAX_TRIES, Snapshot, Snapshots, arguments_of, can_take_snapshots
from rldiag.sources.loop.expectations import expect_of_a_loop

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


@dataclass
class Training:
    """One compiled function that holds a whole training loop."""

    learner: Learner
    snapshots: Snapshots | None = None
    turns: int = 0  # of the loop, that have been replayed or counted


class JittedCalls:
    """Listens to one session's compiled calls."""

    def __init__(self, session: "Session", thread: int, was_imported: bool) -> None:
        """If JAX `was_imported` before the watch began, it may have traced functions that have no marks."""
        self._session, self._thread, self._may_be_stale = session, thread, was_imported
        self._trainings: weakref.WeakKeyDictionary[Program, Training] = weakref.WeakKeyDictionary()
        self.learners: list[Learner] = []  # those that no Gymnasium env feeds
        self._on_gymnax: Learner | None = None  # that the program steps, or updates, call by call
        self._without_env: Learner | None = None
        self._current: Learner | None = None  # of the last call
        self._counted_calls = 0
        self._has_traced_gradient = self._has_seen_gradient = False
        self._undo = ExitStack()
        dispatch.listen(self, thread)
        self._undo.callback(dispatch.stop_listening, self, thread)
        self._undo.callback(when_imported("gymnax", lambda: self._undo.callback(GymnaxMarks(thread).close) and None))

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
        assert learner.jax is not None
        if any(one.has_updated for one in self.learners if one is not learner) or self._session.has_updated_on_an_env:
            learner.feed.withdraw()
        elif learner.jax.objectives.acts_on_its_rows and learner.jax.bootstraps_from_later_rows:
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
        session, program, site, learner, loop = self._session, None, None, None, None
        if session.recorder.in_env.busy:  # A Gymnasium env may be made of JAX.
            return call.run()
        try:
            program = program_of(call.jaxpr)
            self._has_seen_gradient |= "gradients" in program.marks
            if (learner := self._learner_of(program)) is not None:
                site = program.site_at(running_line())
                loop = program.training_loop(site)
        except Exception as error:
            session.crashed(error)
        self._current = learner
        if learner is None or program is None or site is None:
            return call.run()
        if loop is not None:
            return self._train(self._trainings[program], call, site, *loop)
        return self._replay_and_run(learner, call, program, site)

    # Whose call it is

    def _learner_of(self, program: Program) -> Learner | None:
        running, marks = self._session.running, program.marks
        if running is not None and running.framework.declares_itself:
            return None if "step" in marks else running
        if program.trains and program.training_loop(program.site_at(None)):
            if program not in self._trainings:
                self._trainings[program] = Training(self._new_learner(InsideJax))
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
        assert learner.jax is not None
        learner.jax.set_tracing(True)
        self.learners.append(learner)
        return learner

    # Calls that are a part of a loop in Python

    def _replay_and_run(self, learner: Learner, call: CompiledCall, program: Program, site: Site) -> Sequence[Any]:
        reader, nodes = learner.jax, None
        assert reader is not None
        with self._guarded(learner):
            if "step" in program.marks:
                self._before_steps(learner, call)
            has_news = program.marks or not program.names.isdisjoint(LAYERS)
            links = (reader.tape.linked(argument) for argument in call.arguments)
            if reader.is_tracing and (has_news or any(node is not None and node.is_traced for node in links)):
                reader.tape.seeds = program.seeds or reader.tape.seeds
                nodes = Replay(learner, self._after_update).run(call.jaxpr, call.arguments, site)
            if "step" in program.marks:
                self._after_steps(learner, program, site, was_replayed=nodes is not None)
            if "gradients" in program.marks:
                self._after_gradients(learner, call, was_replayed=nodes is not None)
        results = call.run()
        if nodes is not None and reader.is_tracing:
            with self._guarded(learner):
                reader.tape.link(nodes, results)
        return results

    def _before_steps(self, learner: Learner, call: CompiledCall) -> None:
        """End the update before a call that steps gymnax envs, and open a window if one is due."""
        assert learner.jax is not None
        if learner.is_updating:
            learner.end_update()
            self._after_update()
        self._counted_calls += not learner.schedule.is_open
        if self._counted_calls < MAX_COUNTED_CALLS:
            call.is_cached = False
            learner.schedule.wake()
            learner.jax.set_tracing(True)

    def _after_steps(self, learner: Learner, program: Program, site: Site, was_replayed: bool) -> None:
        """Count the steps that weren't replayed, and bring the next window forward to a time limit that is due."""
        assert learner.jax is not None
        envs, schedule = learner.jax.gymnax, learner.schedule
        left = min((one.steps_left for one in envs.by_site.values() if one.steps_left), default=0)
        if left and not schedule.is_open and not learner.jax.targets.saw_time_limit:
            schedule.time_limit_is_due(left)
        schedule.calls += envs.skip(Counter() if was_replayed else program.steps(site))

    def _after_gradients(self, learner: Learner, call: CompiledCall, was_replayed: bool) -> None:
        assert learner.jax is not None
        call.is_cached &= not self._session.counts_updates
        if not was_replayed and not learner.is_updating and learner.updating_in_jax():
            learner.jax.untraced_loss()
        if learner is not self._without_env:
            self._session.jax_has_updated(is_on_gymnasium=learner not in self.learners)
        elif learner.jax.update.optimisers:  # With no env step to end an update, a call that moves weights does.
            learner.end_update()
            self._session.end_update_without_env()

    # Calls that are a whole training

    def _train(self, training: Training, call: CompiledCall, site: Site, loop: Operation, body: Site) -> Sequence[Any]:
        """Replay the first updates before the call runs; and then, those before which it sent a copy of its state."""
        learner, call.is_cached = training.learner, False
        assert learner.jax is not None
        is_first = not learner.log.steps and learner.schedule.is_open
        if learner.schedule.is_open:
            with self._guarded(learner):
                learner.jax.tape.seeds = program_of(call.jaxpr).seeds
                Replay(learner, self._after_update, loop).run(call.jaxpr, call.arguments, site)
                if is_first and learner.schedule.kind != "samples" and can_take_snapshots(call, loop):
                    training.snapshots = self._snapshots_of(learner, call, loop, body)
            self._session.training_is_next(loop.params.get("length"))
        if training.snapshots is None:
            return call.run()
        results, received = training.snapshots.run(call)
        with self._guarded(learner):
            for snapshot in received:
                if snapshot.turn >= learner.jax.count and (
                    snapshot.is_regular or not learner.jax.targets.saw_time_limit
                ):
                    self._replay_turn(training, snapshot, loop, body)
            self._skip_to(training, training.snapshots.turns, loop, body)
        self._after_update()
        return results

    def _snapshots_of(self, learner: Learner, call: CompiledCall, loop: Operation, body: Site) -> Snapshots:
        assert learner.jax is not None
        targets, steps = learner.jax.targets, program_of(loop.params["jaxpr"]).steps(body)
        by_site = learner.jax.gymnax.by_site
        sites = [
            site for site in steps if site in by_site and by_site[site].history.columns[0] in targets.rollouts.columns
        ]
        tries = 0 if targets.saw_time_limit else MAX_TRIES
        return Snapshots(call, loop, {mark for _, mark in sites}, max(map(steps.get, sites), default=0), tries)

    def _skip_to(self, training: Training, turn: int, loop: Operation, body: Site) -> None:
        """Count the steps and the updates of the turns before this one."""
        learner, steps = training.learner, program_of(loop.params["jaxpr"]).steps(body)
        assert learner.jax is not None
        if turn > training.turns:
            learner.schedule.calls += learner.jax.gymnax.skip(
                Counter({site: calls * (turn - training.turns) for site, calls in steps.items()})
            )
            learner.jax.skip_to(turn)
            training.turns = turn

    def _replay_turn(self, training: Training, snapshot: Snapshot, loop: Operation, body: Site) -> None:
        learner = training.learner
        assert learner.jax is not None
        self._skip_to(training, snapshot.turn, loop, body)
        learner.schedule.open_for_one_update()
        Replay(learner, lambda: None).run(loop.params["jaxpr"], arguments_of(snapshot, loop), body)
        if learner.is_updating:
            learner.end_update()

    # Faults

    def _after_update(self) -> None:
        self._session.tell_news(self._current)

    @contextmanager
    def _guarded(self, learner: Learner) -> Iterator[None]:
        """End a learner's replays for good at one that can't be made, or at a fault in rldiag."""
        try:
            yield
        except Exception as error:
            assert learner.jax is not None
            learner.schedule.stop()
            learner.jax.give_up()
            learner.feed.idle = False
            if isinstance(error, CannotReplay):
                learner.jax.why_unread = f"rldiag can't replay this JAX code: {error}"
            else:
                learner.update_crashed(error)
