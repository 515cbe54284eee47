"""Follow one JAX learner's updates: read the losses that a replay comes to, and hand each part to what judges it."""

from collections.abc import Sequence
from types import FrameType

import numpy as np

from rldiag.evidence.arrays import Array, Parts
from rldiag.evidence.coverage import CALL_TO_ADD
from rldiag.evidence.feed import Feed
from rldiag.evidence.rollout import Rollout
from rldiag.evidence.steps import Step
from rldiag.evidence.targets import Targets
from rldiag.evidence.updates import Loss, TargetGradient
from rldiag.infer.history import History
from rldiag.infer.rows import flat, keys_of
from rldiag.sources.framework import Depth
from rldiag.sources.jax import dispatch
from rldiag.sources.jax.bootstraps import NextValuePart
from rldiag.sources.jax.gymnax import GymnaxSteps
from rldiag.sources.jax.nodes import JaxNode, checksum_of, unmoved
from rldiag.sources.jax.objectives import JaxObjectives, ReadLoss
from rldiag.sources.jax.programs import CallSite, JaxOperation
from rldiag.sources.jax.regressions import CriticTerm
from rldiag.sources.jax.rows import NO_ROW
from rldiag.sources.jax.tape import JaxTape
from rldiag.sources.jax.targets import JaxTargets
from rldiag.sources.jax.terms import LossGraph
from rldiag.sources.jax.weights import StepDirection, WeightHistory
from rldiag.sources.objectives.matching import MIN_SHARE_OF_ACTIONS
from rldiag.sources.updates.expectations import OF_UPDATES
from rldiag.sources.updates.schedule import Schedule
from rldiag.sources.updates.step_log import OF_AGENTS, StepLog
from rldiag.sources.updates.trained_steps import TrainedStepReader
from rldiag.sources.updates.windows import Tracing, Update, WindowedReader

MAX_AWAITED_STEPS = 8  # losses whose gradients are followed at once


class JaxReader(WindowedReader):
    """Says when compiled calls are to be replayed, and reads the marks of weights, losses and gradients in them.

    Between windows it sees no call, unless it has asked to be told of the next update.
    """

    targets: JaxTargets

    def __init__(self, feed: Feed, log: StepLog, schedule: Schedule, depth: Depth, outside: FrameType | None) -> None:
        super().__init__(feed, log, schedule, depth)
        self.tape, self._weights = JaxTape(log.observations, self._take_awaiting_form), WeightHistory()
        self.gymnax = GymnaxSteps(log, self.tape)
        self.targets = JaxTargets(feed, log, self.tape, self._weights, depth >= Depth.TARGETS, outside)
        self.objectives = JaxObjectives(feed, log, self.tape, self.targets)
        self._trained_steps = TrainedStepReader(feed, log) if depth is Depth.EVERYTHING else None
        self.is_tracing = self.has_given_up = False
        self._why_unread = ""
        self.bootstraps_from_later_rows = False  # of the very arrays that the network acted on
        self._awaits_update, self._saw_every_call = False, True  # since the last update
        self._awaiting_form: Array | None = None  # (N,) the keys of observations that no network has been given yet
        self._clock_before = self._calls_before = self._usual_gap = 0  # at the last update; calls between two
        self._actions = -1, np.empty(0)  # as of this clock, the first number of each continuous action
        self._steps: list[StepDirection] = []  # whose gradients haven't been seen to move weights yet
        # Of the loss whose gradient is being taken:
        self._line: str | None = None
        self._given: Sequence[JaxNode] = ()  # its weights, as the program had them
        self._marked: list[JaxNode] = []  # and as the loss has them
        self._loss: tuple[JaxNode, StepDirection] | None = None

    def set_tracing(self, wanted: bool) -> None:
        was_tracing = self.is_tracing
        self.is_tracing = wanted and self._schedule.traces and self.update.tracing is not Tracing.PAUSED
        if self.is_tracing and not was_tracing:
            dispatch.see_next_calls()
        elif self._schedule.is_overdue:
            self.await_update()

    def step_aside(self) -> None:
        self.is_tracing = False

    def pause(self) -> None:
        """Replay no more of this update."""
        self.update.tracing, self.is_tracing = Tracing.PAUSED, False

    def give_up(self, why: str) -> None:
        """Drop a replay that couldn't be finished, with the reason to give for what it would have shown."""
        self.is_tracing, self.has_given_up, self._why_unread, self._steps = False, True, why, []
        self.tape.clear()

    def skip_to(self, updates: int) -> None:
        """Note that the learner has made so many updates, and that its steps were counted up to the last."""
        self.count, self._saw_every_call = updates, True
        self._calls_before, self._steps_before = self._schedule.calls, self._log.steps

    def await_update(self) -> None:
        """Ask to see the next update, though no window is open."""
        if not self._awaits_update:
            self._awaits_update = True
            dispatch.see_next_calls()

    def after_recorded_step(self, history: History, step: Step) -> None:
        self.tape.rows.clock = step.clock
        if history is not OF_AGENTS:
            self._awaiting_form = None if history.current is None else history.current[1]
            if self._trained_steps is not None:
                self._trained_steps.stepped(history, step)

    def after_reset(self, shown: Parts) -> None:
        """Note the (N, ...) observations that a reset returned."""
        self._awaiting_form = keys_of(flat(shown, len(next(iter(shown.values()))))) if shown else None

    def _take_awaiting_form(self) -> Array | None:
        keys, self._awaiting_form = self._awaiting_form, None
        return keys

    def untraced_loss(self) -> None:
        """Note a call that takes a gradient, and that isn't replayed."""
        self.update.losses += 1
        self.update.optimisers.add(0)

    # Marks

    def on_weights(self, mark: JaxOperation, weights: Sequence[JaxNode], site: CallSite) -> list[JaxNode]:
        """Begin a loss. Returns the nodes through which its gradient is taken."""
        self.tape.open_loss()
        if self.tape.losses_open > 1:
            return list(weights)
        self.update.losses += 1
        self._line, self._given, self._loss = mark.line or site.location(), weights, None
        self._marked = [JaxNode(one.value, site) for one in weights]
        for place, node in enumerate(self._marked):
            node.grad = node.has_ids = node.is_traced = True
            node.weight = self._line, len(weights), place, node.shape
        return self._marked

    def on_loss(self, loss: JaxNode) -> None:
        """Read a loss, unless it is only a part of another, or this update has shown enough."""
        if self.tape.losses_open != 1:
            return
        if self.update.tracing is not Tracing.PAUSED:
            self._loss = loss, self._read_loss(loss)
        self.tape.is_backward = True

    def on_gradients(self, gradients: Sequence[JaxNode], site: CallSite) -> list[JaxNode]:
        """End a loss, and follow its gradients into the optimiser."""
        self.tape.close_loss(self._marked)
        if self.tape.losses_open:
            return list(gradients)
        leaves = [JaxNode(one.value, site) for one in gradients]
        for leaf in leaves:
            leaf.has_ids = leaf.is_traced = True
        if self._loss is not None and len(leaves) == len(self._given):
            loss, step = self._loss
            self._weights.note_loss(self._line, self._marked, loss, leaves, self._log.steps, self.count)
            idle = (weights for weights, leaf in zip(self._marked, leaves, strict=True) if not leaf.value.any())
            self.objectives.starved = {checksum_of(weights) for weights in idle}
            # NNX puts the marked weights back into its module, so a step may be added to either.
            pairs = zip((*map(unmoved, self._given), *self._marked), leaves * 2, strict=True)
            step.gradients = {weights: leaf for weights, leaf in pairs if leaf.value.any()}
            self._steps = [*self._steps[-MAX_AWAITED_STEPS:], step]
            self.tape.on_sum = self._look_for_step
        self._given, self._marked, self._loss = (), [], None
        return leaves

    def _look_for_step(self, total: JaxNode) -> None:
        """See whether a sum moves weights by the gradients of some losses."""
        if not (stepped := [step for step in self._steps if step.look_at(total)]):
            return
        self._steps = [step for step in self._steps if step not in stepped]
        self.tape.on_sum = self._look_for_step if self._steps else None
        self.tape.version, self._schedule.optimiser_steps = self.tape.version + 1, self._schedule.optimiser_steps + 1
        self.update.optimisers.add(0)
        if self.update.tracing is Tracing.ON and self._has_shown_enough():
            self.update.tracing = Tracing.ENOUGH

    # One loss

    def _read_loss(self, loss: JaxNode) -> StepDirection:
        update, targets, step = self.update, self.targets, self._log.steps
        self._schedule.losses, update.traced_losses = self._schedule.losses + 1, update.traced_losses + 1
        graph = LossGraph(loss, self.tape.rows, self._are_actions)
        self._feed.add(Loss(step, graph.batch_size, graph.crossing))
        targets.is_crossed |= graph.crossing is not None
        targets.has_traced_loss = True
        read = ReadLoss(
            graph,
            self._line,
            any(len(one.shape) > 1 + len(self.tape.seeds) for one in self._marked),
            [(one, targets.add_surrogate(one, loss, turn)) for turn, one in enumerate(graph.surrogates)],
            [(one, *targets.add_regression(one, loss, turn)) for turn, one in enumerate(graph.regressions)],
            StepDirection(),
        )
        for term in (*(term for _, term in read.policies), *(term for _, term, _ in read.critics)):
            update.rows[term.site] = update.rows.get(term.site, 0) + round(
                len(term.keys) * self.gymnax.envs_for_each_followed
            )
            if self._trained_steps is not None:
                self._trained_steps.add(term)
            if term.role == "advantage" and graph.regressions:
                self._feed.add(TargetGradient(step, "advantage", term.moves_weights, term.location))
        for regression, _, bootstrap in read.critics:
            if bootstrap is not None:
                self._weights.note_bootstrap(bootstrap.values, regression.heads, bootstrap.node.location(), self.count)
                self.bootstraps_from_later_rows |= not step and self._is_of_later_rows(regression, bootstrap)
        if not update.optimisers and update.traced_losses == 1:
            targets.before_weights_move()
        self.objectives.study(read, is_fresh=not update.optimisers, update=self.count)
        return read.step

    def _is_of_later_rows(self, regression: CriticTerm, bootstrap: NextValuePart) -> bool:
        """Whether each row bootstraps from the one in its own place, a fixed number of the network's inputs later."""
        own, later = map(self.tape.rows.ids_of, (regression.prediction, bootstrap.node))
        if own is None or later is None or own.size != later.size or later.ravel()[regression.rows].min() == NO_ROW:
            return False
        now, then = (self.tape.rows.facts(ids.ravel()[regression.rows]) for ids in (own, later))
        gaps = then.clocks - now.clocks
        return bool((now.places == then.places).all() and gaps.min() == gaps.max() > 0 and np.ptp(now.clocks))

    def _are_actions(self, node: JaxNode) -> bool:
        """Whether an array holds continuous actions that the env got."""
        if node.is_learned:
            return False
        if self._actions[0] != self._log.clock and (steps := self._log.since(-1)) is not None:
            self._actions = self._log.clock, steps.actions[steps.actions % 1 > 0]
        return bool(np.isin(node.value.astype(np.float32), self._actions[1]).mean() >= MIN_SHARE_OF_ACTIONS)

    # The end of an update, of a window and of the run

    def end_update(self) -> bool:
        schedule, log, self.update, self._awaits_update = self._schedule, self._log, Update(), False
        gap, self._calls_before, self._steps_before = schedule.calls - self._calls_before, schedule.calls, log.steps
        since, self._clock_before = self._clock_before, log.clock
        if self._saw_every_call:
            self.count, self._usual_gap = self.count + 1, gap
        else:  # Updates went unseen, at about their usual interval.
            self.count += max(1, round(gap / self._usual_gap)) if self._usual_gap else 1
        self.targets.rollouts.updates = self.count - 1
        self.gymnax.end_update()
        self._saw_every_call = schedule.is_open
        if not schedule.is_open:
            self.targets.after_untraced_update()
            schedule.after_untraced_update(schedule.kind == "rollouts" and not self.targets.saw_time_limit)
            return False
        with dispatch.paused():
            steps = self.targets.after_update()
            if self._trained_steps is not None:
                self._trained_steps.after_update(since, self.targets.is_replay)
            self._forget_operations()
            schedule.kind = self.targets.kind or schedule.kind
            ends_window = schedule.after_traced_update(steps, log.envs, self._wants_time_limit)
            if ends_window:
                self._end_window()
        return ends_window

    def _forget_operations(self) -> None:
        """Keep only the layers' calls since the weights last moved: they may have chosen the next actions."""
        calls = [call for call in self.tape.calls if call.version == self.tape.version and not call.is_in_loss]
        self.tape.calls = dict.fromkeys(call for call in calls if call.clock == self._log.clock)
        self.tape.cut()
        self._steps, self.tape.stacks, self.tape.on_sum, self.tape.has_gradient = [], [], None, False

    def _end_window(self) -> None:
        self.is_tracing = self._saw_every_call = False
        if self._trained_steps is not None:
            self._trained_steps.end_window()
        self.targets.end_window()
        self.objectives.end_window()
        self._feed.interim = [self._weights.finiteness()]
        self.tape.clear()

    def close(self, finished: bool, interval_to_come: int | None) -> None:
        self.is_tracing = False
        if self._why_unread:
            self._feed.expect(self._why_unread, *OF_UPDATES)
            self._feed.expect(self._why_unread + CALL_TO_ADD, Rollout, Targets)
        if not self.targets.has_traced_loss:
            return
        with dispatch.paused():
            self._end_window()
        self.targets.count_sampled_steps()
        for evidence in (*self._weights.evidence(self.count, finished, interval_to_come), self._weights.finiteness()):
            self._feed.add(evidence)
