"""Experiment on a few of a learner's losses, and hand on what was found once the step and the targets are known."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from rldiag.evidence.feed import Feed
from rldiag.evidence.objectives import (
    ActionUse,
    ActorObjective,
    CriticFit,
    LossPart,
    ObjectiveCoverage,
    PolicyGradient,
    TrainedNetwork,
)
from rldiag.infer.loss_terms import LossTerm
from rldiag.infer.stored_rollouts import StoredRollout
from rldiag.infer.surrogates import Sweep
from rldiag.sources.jax import acting, critics, policies
from rldiag.sources.jax.bootstraps import NextValuePart
from rldiag.sources.jax.nodes import JaxNode
from rldiag.sources.jax.regressions import CriticTerm
from rldiag.sources.jax.surrogates import PolicyTerm
from rldiag.sources.jax.tape import JaxTape
from rldiag.sources.jax.targets import JaxTargets
from rldiag.sources.jax.terms import LossGraph
from rldiag.sources.jax.weights import StepDirection
from rldiag.sources.objectives import matching
from rldiag.sources.updates.step_log import StepLog

NOT_FITTED = "no loss was seen to fit it to a target"
FIRST_STUDIES = 2  # of each loss in the first window; later ones have one


@dataclass
class ReadLoss:
    """One loss, with each of its terms as arrays."""

    graph: LossGraph
    line: str | None  # that takes its gradient
    has_layers: bool  # among those weights; a temperature's loss has none
    policies: list[tuple[PolicyTerm, LossTerm]]
    critics: list[tuple[CriticTerm, LossTerm, NextValuePart | None]]
    step: StepDirection


@dataclass
class Waiting:
    """A reading that waits for its window to end."""

    reading: LossPart
    step: StepDirection
    networks: list[Hashable]  # the names of the last layers that it accounts for
    term: LossTerm | None


class JaxObjectives:
    """Studies each loss in each window, and keeps track of the networks whose loss was read."""

    def __init__(self, feed: Feed, log: StepLog, tape: JaxTape, targets: JaxTargets) -> None:
        self._feed, self._log, self._tape, self._targets = feed, log, tape, targets
        self.stored_rollout: Callable[[], StoredRollout | None] = lambda: None  # of a framework that declares one
        self.acts_on_its_rows = False  # a loss's rows were traced back to the arrays that the network acted on
        self.starved: set[int] = set()  # the checksums of the weights that the last loss gave no gradient
        self._networks: dict[Hashable, TrainedNetwork] = {}
        self._has_policy = False  # some loss improves one, or fits action values
        self._waiting: list[Waiting] = []
        self._studies: Counter[Hashable] = Counter()  # in this window
        self._windows = 0

    def study(self, loss: ReadLoss, is_fresh: bool, update: int) -> None:
        """Experiment on a loss, if that is due. It `is_fresh` if no step of this update has come before it."""
        graph, rows, first = loss.graph, self._tape.rows, len(self._waiting)
        form = loss.line, graph.loss.location(), len(graph.nodes)
        is_due = self._studies[form] < (1 if self._windows else FIRST_STUDIES)
        if not is_due or graph.crossing is not None or not np.isfinite(graph.loss.value).all():
            return
        self._studies[form] += 1
        acted = self._compare_with_acting(graph) if is_fresh and not self._targets.is_replay else {}
        scale = np.nan  # the push on a row whose advantage is 1
        for surrogate, term in loss.policies:
            reading = policies.read_surrogate(surrogate, graph.loss)
            reading.is_fresh, scale = is_fresh, Sweep(reading).scale
            self._keep([reading, *policies.read_scored_actions(surrogate, rows)], loss, surrogate.heads, term)
            if np.isfinite(scale) and len(loss.policies) == 1 and not self._shares_a_head(surrogate, loss):
                self._keep(policies.read_entropy(surrogate, graph.loss, scale, rows, self._tape.seeds), loss)
            outputs = next((acted[head] for head in surrogate.heads if head in acted), None)
            if is_fresh and (ratio := policies.first_ratio(surrogate, reading, outputs, update)) is not None:
                self._feed.add(ratio)
        for regression, term, bootstrap in loss.critics:
            self._keep(critics.read_regression(regression, graph.loss, scale, rows), loss, regression.heads, term)
            if bootstrap is not None and not loss.policies and not term.makeup.is_auxiliary:
                fitted = {head.layer.checksum for head in regression.heads if head.layer}
                self._keep(critics.read_bootstrap(bootstrap, len(term.keys), rows, fitted), loss)
        trained = [head for head in graph.heads if head.grad and head.layer]
        if not (loss.policies or loss.critics):
            self._keep(policies.read_actor(graph, rows), loss, trained)
        for head in trained:
            self._networks.setdefault(_name_of(head, loss), TrainedNetwork("other", head.location(), is_read=False))
        if loss.has_layers and not trained:  # Its gradient reaches no network.
            self._networks.setdefault(loss.line, TrainedNetwork("other", graph.loss.location(), is_read=False))
        if (rollout := self.stored_rollout()) is not None:
            readings = [(one.reading, one.term) for one in self._waiting[first:]]
            for formula in matching.match_with_buffer(readings, rollout):
                self._feed.add(formula)

    def _keep(
        self, readings: Iterable[LossPart], loss: ReadLoss, heads: Iterable[JaxNode] = (), term: LossTerm | None = None
    ) -> None:
        networks = [_name_of(head, loss) for head in heads] or [loss.line] * loss.has_layers
        for reading in readings:
            reading.step = self._log.steps
            self._waiting.append(Waiting(reading, loss.step, networks, term))
            if isinstance(reading, PolicyGradient) and term is not None:
                reading.advantage_sign = matching.sign_by_errors(term, [term for _, term, _ in loss.critics])

    def _shares_a_head(self, surrogate: PolicyTerm, loss: ReadLoss) -> bool:
        return any(not set(surrogate.heads).isdisjoint(regression.heads) for regression, _, _ in loss.critics)

    def _compare_with_acting(self, graph: LossGraph) -> dict[JaxNode, acting.ActedOutputs]:
        """Set each trained last layer's outputs beside those that it acted on, and hand that on if it is recurrent."""
        by_layer: dict[Hashable, list[JaxNode]] = {}
        for head in graph.heads:
            if head.grad and head.layer is not None:
                by_layer.setdefault(head.layer.checksum, []).append(head)
        found: dict[JaxNode, acting.ActedOutputs] = {}
        for heads in by_layer.values():
            if (outputs := acting.compare_with_acting(heads, self._tape)) is None:
                continue
            found |= dict.fromkeys(heads, outputs)
            self.acts_on_its_rows |= outputs.is_same_array
            if (layer := acting.recurrent_layer(heads)) is not None:
                self._feed.add(acting.recomputed(outputs, layer, self._tape, self._log.steps))
        return found

    def end_window(self) -> None:
        """Complete the window's readings, and hand them on."""
        waiting, self._waiting, self._studies, self._windows = self._waiting, [], Counter(), self._windows + 1
        steps = self._log.since(-1)
        for one in waiting:
            reading = one.reading
            reading.step_sign = one.step.sign
            if isinstance(reading, ActionUse) and reading.taken is None and steps is not None:
                matching.add_taken_actions(reading, steps, self._log.observations, self._log.is_complete)
            if isinstance(reading, PolicyGradient | CriticFit | ActorObjective):
                self._account_for(one, matching.complete(reading, one.term, self._targets))
            self._feed.add(reading)
        if self._networks:
            networks = [self._with_role(network) for network in self._networks.values()]
            # A critic that is among a loss's weights, and gets no gradient, is never fitted. Another may yet be.
            for checksum, line in list(self._targets.unfitted_critics.items())[:1]:
                networks.append(TrainedNetwork("critic", line, False, checksum in self.starved, NOT_FITTED))
            self._feed.add(ObjectiveCoverage(networks))

    def _account_for(self, one: Waiting, why_unread: str) -> None:
        is_critic = isinstance(one.reading, CriticFit)
        self._has_policy |= not isinstance(one.reading, CriticFit) or one.reading.has_action_values
        for network in (self._networks[name] for name in one.networks if name in self._networks):
            network.role = "critic" if is_critic and network.role != "policy" else "policy"
            network.is_read |= not why_unread
            network.why_unread = why_unread or network.why_unread

    def _with_role(self, network: TrainedNetwork) -> TrainedNetwork:
        """Until some loss is known to improve a policy, any network whose loss is unread may be the policy."""
        role = "policy" if network.role == "other" and not self._has_policy else network.role
        return TrainedNetwork(role, network.location, network.is_read, why_unread=network.why_unread)


def _name_of(head: JaxNode, loss: ReadLoss) -> Hashable:
    """What a last layer is known by: its weights, or the loss itself if that only goes through it."""
    return (head.layer and head.layer.name) or loss.line
