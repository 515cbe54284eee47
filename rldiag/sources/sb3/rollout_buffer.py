"""Gather an on-policy learner's steps into rollouts, by what its buffer does, and follow each to its update."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rldiag.evidence.arrays import Parts, pick, size_in_bytes
from rldiag.evidence.feed import Feed
from rldiag.evidence.rollout import LogProbs, Rollout
from rldiag.evidence.steps import Step
from rldiag.infer.rollout_turns import credit_of_buffer
from rldiag.instrument.hooks import Hooks, is_
from rldiag.instrument.locations import line_defining
from rldiag.reference.search import MistakeCounter
from rldiag.sources.envs.watched import WatchedEnv
from rldiag.sources.sb3 import log_probs, rollouts
from rldiag.sources.sb3.critic import CriticValues
from rldiag.sources.sb3.rollouts import Forward, RolloutRow, thinned
from rldiag.sources.sb3.rows import Unreadable, line_storing
from rldiag.sources.sb3.sbx_critic import SbxCriticValues, has_jax_critic
from rldiag.sources.torch.modules import eager, is_compiling, unseen
from rldiag.sources.torch.tracer import Tracer

# Shares of the recording's budget: for a rollout's observations, and for final ones that wait to be valued.
OBSERVATIONS_SHARE, FINALS_SHARE = 1 / 8, 1 / 16
NO_FORWARD = "the actions didn't come from the policy's forward method"
NO_MINIBATCH = "no log-probabilities were seen to be recomputed before the weights changed"
UNEXPLAINED = (
    "the learner takes several env steps for one row, and its advantages don't follow from them in any way that "
    "rldiag knows; it may miss an episode that ends between them. Repeat actions in an env wrapper instead"
)
LACKS_VALUES = (
    "the advantages follow no estimator that rldiag knows, and it couldn't work out the critic's value of an "
    "observation that they need, as it can't in a compiled policy"
)
# Gets the model, a rollout's rows, what the policy returned at each, and the rollout's number.
AskPolicy = Callable[[Any, list[RolloutRow], log_probs.Sampled, int], LogProbs | None]


class RolloutBufferReader:
    """The critic's values are found as soon as a rollout is collected. The buffer is read as the update finds it."""

    def __init__(self, feed: Feed, model: Any, tracer: Tracer, collects: Callable[[], bool]) -> None:
        self._feed, self._model, self._tracer, self._collects = feed, model, tracer, collects
        self._critic, self._mistakes = CriticValues(tracer), MistakeCounter()
        self._rows: list[RolloutRow] = []
        self._forward: Forward | None = None  # the policy's answer for the step to come
        self._collected: rollouts.Collected | None = None  # until the update begins
        self._first_minibatch: log_probs.FirstMinibatch | None = None
        self._state_at_start: int | None = None  # of the policy, as this rollout began
        self._shown: Parts = {}  # (N, ...) whole, from the last step
        self._rollouts = self._finals_bytes = self._thinning = 0
        self._stored_at: str | None = None
        self._gave_up = self._has_traced = False
        self.ask_policy: AskPolicy | None = None  # only in a run that rldiag drives itself
        self.was_masked: bool | None = None  # whether the policy was last given action masks; None if it takes none

    def begin(self) -> None:
        """Hook the buffer and the policy, as a call of `learn` begins."""
        self._hooks, self._first_row, policy, buffer = Hooks(), Hooks(), self._model.policy, self._model.rollout_buffer
        self._hooks.on_class_of(buffer, "compute_returns_and_advantage", self._compute, is_(buffer))
        self._hooks.on_class_of(buffer, "reset", self._reset, is_(buffer))
        self._first_row.on_class_of(buffer, "add", self._add, is_(buffer))
        if has_jax_critic(self._model):
            self._critic = SbxCriticValues(self._tracer, self._model)
        plain = eager(policy)
        self._hooks.on_class_of(
            plain, "predict_values", self._predict_values, lambda one: one is plain and not is_compiling()
        )
        # A compiler would trace a hook on forward, so a compiled policy is seen from outside, or not at all.
        entry, self._has_traced = ("forward", False) if plain is policy else ("__call__", True)
        if not getattr(policy, "_compiled_call_impl", None) and (entry == "forward" or entry in vars(type(policy))):
            self._hooks.on_class_of(policy, entry, self._act, is_(policy))

    def end(self) -> None:
        """Hand on the last rollout, as a call of `learn` ends."""
        self._hooks.remove()
        self._first_row.remove()
        if self._rows and self._collected is None and not self._rollouts and "targets" not in self._feed.disclaimed:
            reason = f"training stopped after {len(self._rows):,} steps, before its first rollout was complete"
            self._feed.expect(f"{reason}. Let it reach an update, or call rldiag.check(model)", Rollout, LogProbs)
        if isinstance(sys.exc_info()[1], KeyboardInterrupt):
            self._collected = None  # Its advantages may not have been computed yet.
        self.hand_on()

    def _act(self, policy: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands for the policy's `forward`, and keeps what it returns for a training step."""
        if not self._collects():
            return forward(*args, **kwargs)
        if self._has_traced:
            output = forward(*args, **kwargs)
        else:
            self._has_traced, output = True, self._critic.trace(policy, forward, args, kwargs)
        self._forward = rollouts.read_forward(output, args[1:], kwargs)
        self._critic.last_forward = (args, self._forward.values) if self._forward and args else None
        self.was_masked = kwargs["action_masks"] is not None if "action_masks" in kwargs else None
        return output

    def _predict_values(self, policy: Any, predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        values = predict(*args, **kwargs)
        if not is_compiling() and self._rows and self._collects():
            self._read(lambda: self._critic.predicted(args, values), Rollout)
        return values

    def _add(self, buffer: Any, add: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._stored_at = line_defining(buffer, "add") or line_storing(self._feed, self._model)
        self._first_row.remove()
        return add(*args, **kwargs)

    def _compute(self, buffer: Any, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.collected()
        return compute(*args, **kwargs)

    def _reset(self, buffer: Any, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.hand_on()
        return reset(*args, **kwargs)

    def after_step(self, step: Step, watched: WatchedEnv) -> None:
        """Add a training step to the rollout."""
        buffer, forward, self._forward = self._model.rollout_buffer, self._forward, None
        if self._collected is not None:
            self.hand_on()
        if self._gave_up or getattr(buffer, "full", False):
            return
        row = RolloutRow(step, forward, getattr(buffer, "pos", 0), {})
        if not self._rows:
            self._begin_rollout(step)
        if self._thinning:
            row.step = self._thinned(step)
        if step.endings:
            self._keep_finals(row, step)
        self._rows.append(row)
        self._shown = step.observations

    def _begin_rollout(self, step: Step) -> None:
        size = size_in_bytes(step.observations) * self._model.n_steps
        self._thinning = int(size // (self._feed.budget_bytes * OBSERVATIONS_SHARE))
        is_due = log_probs.is_due(self._rollouts)
        self._state_at_start = log_probs.state_of(eager(self._model.policy)) if is_due else None

    def _thinned(self, step: Step) -> Step:
        """A copy with fewer numbers of each observation, so that a rollout of images fits the budget."""
        follows_on = self._rows and step.acted_on is self._shown
        acted_on = self._rows[-1].step.observations if follows_on else thinned(step.acted_on, self._thinning, 1)
        endings = {env: replace(ending, final=None) for env, ending in step.endings.items()}
        return replace(
            step, acted_on=acted_on, observations=thinned(step.observations, self._thinning, 1), endings=endings
        )

    def _keep_finals(self, row: RolloutRow, step: Step) -> None:
        if self._finals_bytes > self._feed.budget_bytes * FINALS_SHARE:
            self._finals_bytes = 0
            self._read(lambda: rollouts.value_finals(self._rows, self._critic), Rollout)
        for env, ending in step.endings.items():
            # Where it never reached the learner in a form that the critic reads, the observation before it is nearest.
            row.finals[env] = ending.final or pick(step.acted_on, env)
            self._finals_bytes += size_in_bytes(row.finals[env])

    def collected(self) -> None:
        """End the rollout, before the callbacks and the update, which may change the policy."""
        if self._rows and self._collected is None:
            rows, self._rows, self._finals_bytes = self._rows, [], 0
            read = partial(rollouts.collected, self._model, rows, self._shown, self._critic)
            self._collected = self._read(read, Rollout, LogProbs)
            self._critic.forget()
            if self._collected is not None:
                self._read(partial(self._compare_log_probs, self._collected.rows), LogProbs)

    def _compare_log_probs(self, rows: list[RolloutRow]) -> None:
        feed, model = self._feed, self._model
        if (sampled := log_probs.sampled_in(model.rollout_buffer, rows)) is None:
            feed.expect(NO_FORWARD, LogProbs)
        elif sampled.changed.any() or log_probs.is_due(self._rollouts):
            feed.expect(NO_MINIBATCH, LogProbs)
            if self.ask_policy is None:
                self._first_minibatch = log_probs.FirstMinibatch(
                    feed, model, self._tracer, sampled, self._rollouts, self._state_at_start, self._stored_at
                )
            elif (answers := self.ask_policy(model, rows, sampled, self._rollouts)) is not None:
                feed.add(replace(answers, location=self._stored_at))

    def updating(self) -> None:
        """Before an optimiser's step."""
        if self._collected is not None:
            self.hand_on()

    def hand_on(self) -> None:
        """Read the buffer beside the collected rollout, if there is one, and drop any rows that made none."""
        collected, self._collected, self._rows = self._collected, None, []
        if self._first_minibatch is not None:
            self._first_minibatch.close()
            self._first_minibatch = None
        if collected is not None and (rollout := self._read(partial(self._rollout, collected), Rollout)) is not None:
            self._feed.add(rollout)
            if self._feed.players == 2:
                self._feed.add(credit_of_buffer(rollout))
            self._rollouts += 1

    def _rollout(self, collected: rollouts.Collected) -> Rollout:
        rollout = rollouts.rollout_of(self._model, collected, self._rollouts, self._thinning)
        # Rows or values that rldiag had to work out for itself are trusted only if they explain the advantages.
        if (collected.merged or collected.lacks_values) and (mistakes := self._mistakes.count(rollout)) != 0:
            if mistakes is None:
                reason = UNEXPLAINED if collected.merged else LACKS_VALUES
                self._gave_up, self._feed.disclaimed["targets"] = True, reason
                if collected.merged:  # Which steps a row holds is in doubt too.
                    self._feed.disclaimed["storage"] = reason
                raise Unreadable(reason)
            rollout.has_guesses = collected.lacks_values
        computed_at = line_defining(self._model.rollout_buffer, "compute_returns_and_advantage")
        rows = rollout.buffer
        stored_right = rows is None or (rows.flags == rows.first_steps).all()
        rollout.location = (computed_at if stored_right else None) or self._stored_at
        if rows is not None:
            rows.location = self._stored_at
        return rollout

    def _read(self, read: Callable[[], Any], *kinds: type) -> Any:
        """Call `read`. If it can't read this learner, or crashes, tell the feed why these kinds won't come."""
        with self._feed.guarded("reading the rollout buffer", *kinds), unseen():
            try:
                return read()
            except Unreadable as reason:
                self._feed.expect(str(reason), *kinds)
        return None
