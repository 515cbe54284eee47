"""Follow one learner's updates: trace a few at a time, and hand each part of them to what reads it."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from rldiag.evidence.feed import Feed
from rldiag.evidence.steps import Step
from rldiag.evidence.updates import Accumulation, OptimiserStep, TargetGradient
from rldiag.infer.history import History
from rldiag.infer.loss_terms import LossTerm
from rldiag.instrument.locations import Site, running_line, running_site
from rldiag.sources.envs.watched import WatchedEnv
from rldiag.sources.framework import Depth
from rldiag.sources.health.keeper import HealthKeeper
from rldiag.sources.health.updates import UpdateMeter
from rldiag.sources.objectives.reader import ObjectiveReader
from rldiag.sources.scores.checkpoints import Checkpoints
from rldiag.sources.torch import loss_forms, losses
from rldiag.sources.torch.events import lowest_rate
from rldiag.sources.torch.modules import unseen
from rldiag.sources.torch.nodes import Node, ancestors, since_last_layer, weights_reached
from rldiag.sources.torch.tape import MANY_ENVS, Tape
from rldiag.sources.torch.tracer import Tracer
from rldiag.sources.updates import ratios
from rldiag.sources.updates.acting import ActionReader
from rldiag.sources.updates.action_size import ActionSize
from rldiag.sources.updates.finite import NonFiniteSearch
from rldiag.sources.updates.gradients import GradientReader
from rldiag.sources.updates.schedule import Schedule
from rldiag.sources.updates.step_log import OF_AGENTS, StepLog
from rldiag.sources.updates.target_networks import SelfCopies, TargetNetworkReader
from rldiag.sources.updates.terms import LOOKBACK, to_loss_term
from rldiag.sources.updates.torch_targets import TorchTargets
from rldiag.sources.updates.trained_steps import TrainedStepReader
from rldiag.sources.updates.weights import WeightReader
from rldiag.sources.updates.windows import MIN_LOSSES, Tracing, Update, WindowedReader

WIDEST_UNDECLARED = 33  # of the outputs that are kept until a loss shows how wide they are
MAX_COPIES = 4  # to a target network, that are traced between windows
MAX_LOSSES_OF_AGENTS = 512  # of an update, before tracing pauses though some agent has had none


@dataclass
class SharedTorch:
    """What the learners of one thread share."""

    tracer: Tracer
    outside: FrameType | None  # from this frame outwards, variables aren't the program's
    notice_double_listings: Callable[[], None]
    checkpoints: Checkpoints
    made_at: Any = field(default_factory=weakref.WeakKeyDictionary)  # by optimiser, the line
    copied_onto_itself: SelfCopies = field(default_factory=SelfCopies)

    def before_loading(self, module: Any, state: Any) -> None:
        self.copied_onto_itself.loading(module, state)
        self.checkpoints.before_loading(module, state)


class UpdateReader(WindowedReader):
    """Traces a torch learner's updates while a window is open. Between windows it counts them and looks for NaNs."""

    targets: TorchTargets
    unseen = staticmethod(unseen)  # for the learner, which mustn't import torch

    def __init__(
        self,
        feed: Feed,
        log: StepLog,
        schedule: Schedule,
        torch: SharedTorch,
        depth: Depth,
        catch_up: Callable[[], None],
        health: HealthKeeper,
    ) -> None:
        """`catch_up` has the steps that wait in the learner's block looked at."""
        super().__init__(feed, log, schedule, depth)
        self._torch, self.checkpoints = torch, torch.checkpoints
        self._weights = WeightReader()
        self._networks = TargetNetworkReader(self._weights, torch.copied_onto_itself, torch.outside)
        self.blends = self._networks.blends
        self.tape = Tape(log.observations, self._networks.blended, feed.budget_bytes)
        self.tape.widest_output = WIDEST_UNDECLARED
        self._action_size: ActionSize | None = ActionSize()  # until a space declares it
        self.finite = NonFiniteSearch(feed, self._weights.stepped_weights, catch_up)
        self._gradients = GradientReader(self._weights.chooses)
        self._acting = ActionReader(feed, self.tape, self._weights, follows_state=depth is Depth.EVERYTHING)
        self.targets = TorchTargets(feed, log, self.tape, self._networks, depth >= Depth.TARGETS, torch.outside)
        self.objectives = ObjectiveReader(feed, log, self.tape, self.targets, self._weights)
        self.meter = UpdateMeter(health, self.tape, self.objectives.known)
        self._acting.greedy.on_window = health.add_greedy_actions
        self._trained_steps = TrainedStepReader(feed, log) if depth is Depth.EVERYTHING else None
        self._clock_before = 0  # the log's, at the last update
        self._backward_at: Site | None = None
        self._copies_traced = 0
        self._is_traced = False  # the last backward pass was
        self._in_closure: Any = None  # the optimiser that is stepping, if it computes its own gradients
        self._untraced_steps = 0  # of optimisers, that the feed hasn't been told of

    @property
    def has_loaded_weights(self) -> bool:
        return self.checkpoints.loads > 0

    def declare_outputs(self, widest: int | None) -> None:
        """Note how wide a network's output is at most for an env's action space, if the env has one."""
        if widest is not None:
            self.tape.widest_output = widest if self._action_size is not None else max(self.tape.widest_output, widest)
            self._action_size = None

    def set_tracing(self, wanted: bool) -> None:
        if wanted and self._schedule.traces and self.update.tracing is not Tracing.PAUSED:
            self._acting.is_late |= self._torch.tracer.tape is not self.tape and not self.update.losses
            self._torch.tracer.start(self.tape)
        elif self._torch.tracer.tape is self.tape:
            self._torch.tracer.stop()

    def trace_a_copy(self) -> None:
        """Trace until the next env step, as a copy to a target network seems to begin: it may be onto itself."""
        if self._copies_traced < MAX_COPIES and self._torch.tracer.tape is None:
            self._copies_traced, self._schedule.wake_at = self._copies_traced + 1, 0
            self._torch.tracer.start(self.tape)

    def step_aside(self) -> None:
        """Stop tracing, and forget which outputs might have chosen an action."""
        self.set_tracing(False)
        self.tape.exports = []

    def after_recorded_step(self, history: History, step: Step) -> None:
        """Find the network's output that chose the step's actions."""
        tape = self.tape
        if history is OF_AGENTS:
            self._action_size = None  # Each agent has its own.
            tape.widest_output = max(tape.widest_output, 2 * max(self._log.action_sizes, default=0) + 1)
            if self._torch.tracer.tape is tape:
                with unseen():
                    self._acting.agents_stepped(self._log.moves, step.call)
        elif history.acted_on is not None and self._torch.tracer.tape is tape:
            with unseen():
                self._acting.stepped(history, step, history.acted_on)
        if self._schedule.is_open:
            self.blends.look()
            if self._action_size is not None:
                self._action_size.stepped(step.actions)
        if self._trained_steps is not None and history is not OF_AGENTS:
            self._trained_steps.stepped(history, step)
        tape.clock, tape.envs, tape.exports = step.clock, self._log.envs, []
        is_routine = not (step.endings or step.only_reset.any() or self._log.observations.has_forms)
        # A few steps of many envs show how actions are chosen, and some env ends an episode at every one.
        has_shown_acting = step.is_simulated and tape.envs > MANY_ENVS and self._schedule.is_inside_a_rollout
        if has_shown_acting:
            is_continuous = step.actions.dtype.kind == "f" and step.actions.ndim == 2 and step.actions.shape[1] > 1
            tape.action_numbers = step.actions.shape[1] if is_continuous else 0
            tape.make_room_for(self._log.steps - self._steps_before)
        tape.is_lean = has_shown_acting or (is_routine and self._schedule.is_deep_in_a_rollout)

    def after_reset(self, watched: WatchedEnv) -> None:
        self.tape.exports = []
        self.finite.look_at_reset(watched.env(), watched.shown, self._log.steps)

    def before_backward(self, loss: Any, inputs: Any, by_function: bool = False) -> bool:
        """Read a loss, if it was traced. Returns whether `after_backward` is wanted.

        `inputs` are the only tensors to get gradients. `by_function` says that those are returned, and not stored.
        """
        update = self.update
        update.losses += 1
        if self._torch.tracer.tape is self.tape:
            if update.tracing is Tracing.ENOUGH:
                update.tracing = Tracing.PAUSED
            self.set_tracing(self._schedule.is_open)
        self._is_traced = self._torch.tracer.tape is self.tape
        if not self._is_traced:
            self._backward_at = self._backward_at or running_site()
            self.finite.look_at_loss(self._log.steps, loss, None, self._backward_at)
            return self.finite.stepless_losses > 1 and self.finite.wants_gradients(self._schedule.is_open)
        with unseen():
            self._backward_at, node = running_site(), self.tape.known(loss)
            self.tape.exports, self.tape.is_lean = [], False
            self.finite.look_at_loss(self._log.steps, loss, node, self._backward_at)
            leaks = [] if node is None else self._read_loss(node, by_function)
            if inputs is not None:
                wanted = set(map(id, inputs if isinstance(inputs, list | tuple) else [inputs]))
                leaks = [(term, [one for one in reached if id(one) in wanted]) for term, reached in leaks]
            if node is not None and not by_function and update.traced_losses <= MIN_LOSSES:
                self._weights.differentiate(node, self._backward_at)
            if not update.optimisers:
                self._gradients.notice_steps_by_hand()
            self._gradients.before_backward(leaks, by_function)
        return True

    def _read_loss(self, loss: Node, by_function: bool) -> list[tuple[LossTerm, list[Any]]]:
        """Hand on a loss's form and its terms. Returns each term whose target has a gradient, and what that reaches."""
        feed, tape, update, step = self._feed, self.tape, self.update, self._log.steps
        self._schedule.losses, update.traced_losses = self._schedule.losses + 1, update.traced_losses + 1
        if self._action_size is not None and (size := self._action_size.at(loss)):
            tape.widest_output = 2 * size + 1
        feed.add(form := loss_forms.form_of(loss, step))
        self._acting.read_loss(loss)
        self.targets.is_crossed |= form.crossing is not None
        self.targets.has_traced_loss |= form.rows > 0
        for logits in loss_forms.logits_of(loss, step):
            feed.add(logits)
        if self._is_on_policy_so_far and (ratio := ratios.ratio_of(loss, tape, self.count)) is not None:
            feed.add(ratio)
        leaks = [] if form.crossing else self._read_terms(loss, by_function)
        if update.traced_losses <= MIN_LOSSES:  # An actor that is trained through its critic.
            behind = ancestors([loss], lambda node: node.grad and not node.is_layer)
            values = [node for node in behind if node.is_layer and node.layer in self.targets.values.layers]
            self._weights.choose(weights_reached(values), None)
        return leaks

    @property
    def _is_on_policy_so_far(self) -> bool:
        """Whether this loss comes before any weight has moved since its rows were collected, so its ratio must be 1."""
        is_first = self.update.losses == 1 and not self.update.optimisers and not self.targets.is_replay
        return is_first and self._depth is Depth.EVERYTHING and (self.targets.kind == "rollouts" or not self.count)

    def _read_terms(self, loss: Node, by_function: bool) -> list[tuple[LossTerm, list[Any]]]:
        tape, update, leaks, terms = self.tape, self.update, [], []
        self.targets.agents.before_terms(loss)
        self.objectives.before_terms(loss)
        turns: Counter[Hashable] = Counter()
        traced_terms = losses.terms_of(loss, tape.table, tape.nodes[-8 * LOOKBACK :])
        traced_terms = [traced for traced in traced_terms if not self.objectives.is_of_a_mean(traced)]
        if update.traced_losses <= MIN_LOSSES or self._schedule.kind != "rollouts":
            self._networks.read_loss(loss, traced_terms, tape)
        for traced in traced_terms:
            term, nodes = to_loss_term(traced, tape, self._depth >= Depth.SETTINGS)
            self.targets.agents.note_term(term, traced.output)
            terms.append((traced, term, nodes))
            self._acting.read_term(traced)
            term.turn, turns[term.site] = turns[term.site], turns[term.site] + 1
            if self._trained_steps is not None:
                self._trained_steps.add(term)
            update.rows[term.site] = update.rows.get(term.site, 0) + len(term.keys)
            if learned := [node for node in traced.sources if node.grad]:
                leaks.append((term, weights_reached(learned)))
            if term.role == "target":
                self.targets.values.fitted(traced)
            else:
                update.advantages.append((term, {node.layer for node in since_last_layer(*learned) if node.grad}))
            if update.traced_losses <= MIN_LOSSES and traced.output.layer is not None:
                self._weights.choose(weights_reached([traced.output]), traced.output.layer.site.location())
            if self._depth >= Depth.SETTINGS:
                self.targets.add(term, nodes)
        self.objectives.after_terms(loss, terms, by_function)
        read = [(traced, term) for traced, term, _ in terms]
        self.meter.read_loss(loss, read, self._log.steps or self.count, stores_gradients=not by_function)
        return leaks

    def after_backward(self, returned: Mapping[int, Any]) -> None:
        """`returned` has any gradients that the pass returned, by their tensors' identity."""
        with unseen():
            if self.finite.wants_gradients(self._schedule.is_open):
                self.finite.look_at_gradients(self._weights.choosing)
            if not self._is_traced:
                return
            self._gradients.after_backward(returned)
            self._weights.after_backward(returned)
            self.objectives.after_backward()
            self.meter.after_backward()
            if self._in_closure is not None:  # Its optimiser may step after each pass.
                if self._gradients.has_moved_in_closure(self._in_closure):
                    self._compare_gradients(self._in_closure)
                self._gradients.after_step(self._in_closure)
                self.objectives.before_step(self._in_closure)

    def before_optimiser_step(self, optimiser: Any, has_closure: bool) -> None:
        update, tracer, rate = self.update, self._torch.tracer, lowest_rate(optimiser)
        is_first, is_new = not update.optimisers, id(optimiser) not in update.optimisers
        update.optimisers.add(id(optimiser))
        if not self._schedule.is_open and rate >= 0 and tracer.tape is None and self._weights.count_step(optimiser):
            self._untraced_steps += 1
            if self.blends.sentinel is not None:
                self.blends.ask_sentinel()
            return
        self._feed.add(OptimiserStep(self._log.steps, rate, running_line() if is_new and rate < 0 else None))
        traced = tracer.tape is self.tape
        if traced and is_first:
            self.targets.before_weights_move()
        if is_new and self._schedule.kind != "samples" and update.tracing is not Tracing.ON:
            update.tracing, update.rows = Tracing.ON, {}  # A critic's turn may come after the policy's.
        self._in_closure = optimiser if has_closure and self._schedule.is_open else None
        if self._in_closure is None:
            tracer.stop()
        with unseen():
            if self._schedule.is_open:
                self.blends.before_step()
                self.objectives.before_step(optimiser)
                self.meter.before_step(optimiser, self.has_loaded_weights)
            is_traced = traced and self._is_traced and self._in_closure is None
            self._weights.before_step(optimiser, self._torch.made_at, is_traced, has_closure)
            if is_traced:
                self._compare_gradients(optimiser)

    def _compare_gradients(self, optimiser: Any) -> None:
        """Hand on how much of the last step's gradient is still there for the step to come."""
        counts = self._gradients.before_step(optimiser)
        if counts is not None and counts[0] and self._backward_at is not None:
            self._weights.count_comparison(optimiser)
            lines = (running_line(), self._backward_at.location()) if counts[1] else (None, None)
            self._feed.add(Accumulation(self._log.steps, *counts, *lines))

    def after_optimiser_step(self, optimiser: Any) -> None:
        self.finite.stepless_losses = 0
        if self.finite.suspect is not None:
            self.finite.after_optimiser_step()
        self.tape.version += 1
        if not self._schedule.is_open:
            return
        with unseen():
            self.blends.after_step()
            if self._in_closure is not None and self._is_traced:
                self._weights.look_at_gradients(optimiser)
            self._in_closure = None
            if self._is_traced:
                self._gradients.after_step(optimiser)
                self._schedule.optimiser_steps += 1
            else:
                self._gradients.forget()
        self.tape.return_freed_memory()
        if self.update.tracing is Tracing.ON and self._has_shown_enough():
            self.update.tracing = Tracing.ENOUGH
        self.set_tracing(True)

    def _has_shown_an_epoch(self) -> bool:
        if self._log.seats:  # One agent's epochs may all come before the next agent's first.
            return self.update.traced_losses > MAX_LOSSES_OF_AGENTS or self.targets.agents.has_seen_every_agent()
        return super()._has_shown_an_epoch()

    def end_update(self) -> bool:
        update, self.update, schedule = self.update, Update(), self._schedule
        self.count, self._steps_before = self.count + 1, self._log.steps
        since, self._clock_before = self._clock_before, self._log.clock
        if not schedule.is_open:
            self.targets.after_untraced_update()
            if self._log.seats:
                self.targets.agents.end_update()
            self.objectives.steps_before = self._log.steps
            schedule.after_untraced_update(schedule.kind == "rollouts" and not self.targets.saw_time_limit)
            return False
        with unseen():
            if update.tracing is Tracing.PAUSED:
                self._gradients.forget()
            elif not update.optimisers:
                self._gradients.notice_steps_by_hand()
            self._weights.end_update()
            self.blends.look()
            self._acting.after_update()
            self._hand_on_advantages(update)
            steps = self.targets.after_update()
            self.targets.agents.end_update()
            self.objectives.end_update()
            self.meter.measure_movement(has_stepped=bool(update.optimisers))
            if self._trained_steps is not None:
                self._trained_steps.after_update(since, self.targets.is_replay or self._log.takes_turns)
            self._forget_operations(moved_by_hand=not update.optimisers)
            schedule.kind = self.targets.kind or schedule.kind
            ends_window = schedule.after_traced_update(steps, self._log.envs, self._wants_time_limit)
            if ends_window:
                self._end_window()
        return ends_window

    def _hand_on_advantages(self, update: Update) -> None:
        """Say of each whether a gradient went through it into a critic."""
        if critics := self.targets.values.layers:
            for term, layers in update.advantages:
                moves = term.moves_weights and not layers.isdisjoint(critics)
                self._feed.add(TargetGradient(self._log.steps, "advantage", moves, term.location))

    def _forget_operations(self, moved_by_hand: bool) -> None:
        """Keep only those since the weights last moved: they may have chosen the next actions."""
        self.tape.forget_before(self.tape.version)
        if moved_by_hand:
            self.tape.version += 1

    def _end_window(self) -> None:
        self.set_tracing(False)
        self._acting.rest()
        if self._trained_steps is not None:
            self._trained_steps.end_window()
        self.targets.end_window()
        self.objectives.end_window()
        for inputs in self.tape.first_inputs.take():
            self._feed.add(inputs)
        if self._networks.bootstraps_online:  # It may be copied onto itself at an interval that no window meets.
            self._torch.notice_double_listings()
        self._networks.end_window()
        self._feed.interim = list(filter(None, [self.blends.so_far()]))
        self.finite.look_at_weights()
        self._gradients.forget()
        self.tape.clear()

    def close(self, finished: bool, interval_to_come: int | None) -> None:
        with unseen():
            if self._untraced_steps:
                self._feed.add(OptimiserStep(self._log.steps, math.nan, calls=self._untraced_steps))
                self._untraced_steps = 0
            if self.count:
                self._end_window()
                self.targets.count_sampled_steps()
                weights = self._weights.evidence(self._torch.made_at)
                for evidence in (*weights, *self._networks.evidence(finished, interval_to_come)):
                    self._feed.add(evidence)
            self.finite.close(finished)
