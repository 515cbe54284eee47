"""Choose the losses to experiment on, and hand on what was found once the step and the targets are known too."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rldiag.evidence.feed import Feed
from rldiag.evidence.objectives import (
    ActionUse,
    ActorObjective,
    CriticFit,
    Imitation,
    InputPair,
    LaterRatio,
    LossPart,
    NextValue,
    ObjectiveCoverage,
    PolicyGradient,
)
from rldiag.infer.loss_terms import LossTerm
from rldiag.infer.stored_rollouts import StoredRollout
from rldiag.sources.objectives import matching
from rldiag.sources.objectives.critics import twin_uses
from rldiag.sources.objectives.networks import NetworkBook
from rldiag.sources.objectives.next_values import bootstrap_of
from rldiag.sources.objectives.notes import KnownParts
from rldiag.sources.objectives.steps import StepSign
from rldiag.sources.objectives.study import LossStudy, is_complete
from rldiag.sources.torch.events import weights_of
from rldiag.sources.torch.lifting import experimenting, heads_behind
from rldiag.sources.torch.losses import TracedTerm
from rldiag.sources.torch.nodes import NetworkLayer, Node, since_last_layer
from rldiag.sources.torch.replay import NotReplayable, in_order
from rldiag.sources.torch.tape import Tape
from rldiag.sources.updates.step_log import StepLog
from rldiag.sources.updates.terms import LOOKBACK
from rldiag.sources.updates.torch_targets import TorchTargets
from rldiag.sources.updates.weights import WeightReader

# Studies of one form of loss: in the first window, and at most in any window while it leaves something open.
FIRST_STUDIES, MAX_STUDIES = 2, 6
ENOUGH_ROWS = 48  # to tell which actions a loss uses
MAX_FORMS = 16  # of loss, in a window
MAX_LATER_RATIOS = 4  # in a window

# A term as traced, and as arrays; and the nodes of those of its intermediates that a network computed.
ReadTerm = tuple[TracedTerm, LossTerm, dict[Hashable, Node]]


@dataclass
class Found:
    """A reading that waits for its window to end."""

    reading: LossPart
    step: StepSign | None
    layers: set[NetworkLayer]  # the last layers that it is about
    term: LossTerm | None
    env_steps: int = 0  # since the update before
    intermediates: dict[Hashable, Node] = field(default_factory=dict)  # of the term, that a network computed


class ObjectiveReader:
    """Each form of loss is studied when it is new, and again in windows that come at doubling intervals."""

    def __init__(self, feed: Feed, log: StepLog, tape: Tape, targets: TorchTargets, weights: WeightReader) -> None:
        self._feed, self._log, self._tape, self._targets = feed, log, tape, targets
        self.stored_rollout: Callable[[], StoredRollout | None] = lambda: None  # of a framework that declares one
        self.known = KnownParts(self._are_actions)
        self._networks = NetworkBook(targets, weights)
        self._settled: set[Hashable] = set()  # the forms of loss that have been read in full
        self._windows = 0
        self._actions = -1, np.empty(0)  # as of this clock, the first number of each continuous action
        # Of the window under way:
        self._found: list[Found] = []
        self._studies: Counter[Hashable] = Counter()
        self._rows: Counter[Hashable] = Counter()
        self._later_ratios = 0
        # Of the update under way:
        self._study: tuple[Hashable, LossStudy] | None = None  # of the loss at hand
        self._steps: list[StepSign] = []
        self._terms: list[LossTerm] = []
        self._moved: set[int] = set()  # the identities of the weights that an optimiser has stepped
        self._found_before = 0
        self.steps_before = 0  # the env steps that came before it

    def before_terms(self, loss: Node) -> None:
        """Begin a study if one is due, and mark the log-probabilities that no logarithm gives away."""
        nodes, self._study = list(since_last_layer(loss)), None
        for step in self._steps:
            step.look_for_move()
        form = frozenset((node.site, node.operation, min(node.scalars, default=0) < 0) for node in nodes)
        if loss.size == 1 and loss.grad and self._is_due(form):
            self._study = form, LossStudy(loss, self._tape, self.known)
            with experimenting():
                self._study[1].find_policies()
        sites = self.known.scoring_sites
        if unmarked := {node for node in nodes if not node.is_log_prob and (node.site, node.operation) in sites}:
            for node in in_order([loss], lambda node: node.is_layer):
                node.is_log_prob |= node in unmarked or (
                    not node.is_layer and any(one.is_log_prob for one in node.inputs)
                )
        self._note_later_ratio(nodes)

    def is_of_a_mean(self, term: TracedTerm) -> bool:
        """Whether it only looks like a critic's error: a density or a KL squares the distance from a policy's mean."""
        output = term.output
        if term.role != "target" or output.layer not in self.known.means or output.layer is None:
            return False
        return output.width > 1 or output.layer.width == 1  # The same layer may give a value too.

    def _is_due(self, form: Hashable) -> bool:
        if form not in self._studies and len(self._studies) >= MAX_FORMS:
            return False
        if form not in self._settled:
            return self._studies[form] < MAX_STUDIES
        return not self._studies[form] and self._windows.bit_count() == 1

    def after_terms(self, loss: Node, terms: list[ReadTerm], by_function: bool) -> None:
        """Run the experiments, if this loss is being studied."""
        self._terms += [term for _, term, _ in terms]
        if self._study is None:
            return
        (form, study), self._study = self._study, None
        with experimenting():
            study.run([traced for traced, _, _ in terms])
        self._steps.append(step := StepSign(loss, by_function, may_step_by_hand=self._tape.moves_by_hand))
        by_traced, first = {id(traced): (term, nodes) for traced, term, nodes in terms}, len(self._found)
        for reading in (*study.notes.readings, *twin_uses(self._tape.nodes[-LOOKBACK:], self._tape.action_size)):
            reading.step, layers = self._log.steps, study.notes.layers_behind[id(reading)]
            term, nodes = by_traced.get(id(study.notes.terms_behind.get(id(reading))), (None, {}))
            self._found.append(Found(reading, step, layers, term, self._log.steps - self.steps_before, nodes))
            if isinstance(reading, PolicyGradient):
                reading.is_fresh = not self._have_moved(layers)
            self._targets.has_objective |= isinstance(reading, Imitation)
        self._networks.note_study(study)
        self._match_with_buffer(self._found[first:])
        self._studies[form] += 1
        self._rows[form] += max(
            (len(one.used) for one in study.notes.readings if isinstance(one, ActionUse)), default=ENOUGH_ROWS
        )
        has_enough = self._rows[form] >= ENOUGH_ROWS and self._studies[form] >= FIRST_STUDIES
        if (has_enough and all(map(is_complete, study.notes.readings))) or self._studies[form] >= MAX_STUDIES:
            self._settled.add(form)

    def _have_moved(self, layers: set[NetworkLayer]) -> bool:
        return any(id(weight) in self._moved for layer in layers for weight in layer.weights)

    def _note_later_ratio(self, nodes: list[Node]) -> None:
        """Look at a probability ratio that comes after a step of its policy."""
        if not self._moved or self._later_ratios >= MAX_LATER_RATIOS or self._targets.is_replay:
            return
        ratio = next((node for node in nodes if (node.site, node.operation) in self.known.ratio_sites), None)
        layers = {head.layer for head in heads_behind(ratio) if head.grad and head.layer} if ratio else set()
        if ratio is None or ratio.value is None or not self._have_moved(layers):
            return
        olds = (node for node in since_last_layer(ratio) if not node.grad and node.layer in layers)
        reading = LaterRatio(
            step=self._log.steps,
            location=ratio.site.location(),
            largest_change=float(np.abs(ratio.numbers() - 1).max()),
            is_old_recomputed=any(head.version == ratio.version for old in olds for head in heads_behind(old)),
        )
        self._found.append(Found(reading, None, set(), None))
        self._later_ratios += 1

    def _are_actions(self, node: Node) -> bool:
        if node.value is None or node.size % (size := self._tape.action_size or 1):
            return False
        if self._actions[0] != self._log.clock and (steps := self._log.since(-1)) is not None:
            self._actions = self._log.clock, steps.actions[:, 0][steps.actions[:, 0] % 1 != 0]
        is_there = np.isin(node.numbers().reshape(-1, size)[:, 0].astype(np.float32), self._actions[1])
        return bool(is_there.mean() >= matching.MIN_SHARE_OF_ACTIONS)

    def _match_with_buffer(self, found: list[Found]) -> None:
        """Find a loss's advantages and targets in the rollout buffer, where the learner declares one."""
        if (rollout := self.stored_rollout()) is None:
            return
        for formula in matching.match_with_buffer([(one.reading, one.term) for one in found], rollout):
            self._feed.add(formula)

    # The step

    def after_backward(self) -> None:
        for step in self._steps:
            if not step.sign:
                step.after_backward()

    def before_step(self, optimiser: Any) -> None:
        self._tape.moves_by_hand = False
        self._moved.update(id(weight) for weight in weights_of(optimiser) if weight.grad is not None)
        for step in self._steps:
            step.before_step(optimiser)

    def end_update(self) -> None:
        for step in self._steps:
            step.look_for_move()
        for one in self._found[self._found_before :]:
            if isinstance(one.reading, PolicyGradient) and one.term is not None and not one.reading.advantage_sign:
                one.reading.advantage_sign = matching.sign_by_errors(one.term, self._terms)
        # Gradients may be accumulated over several updates before their step.
        self._steps = [step for step in self._steps if not step.sign][-MAX_STUDIES:]
        self._terms, self._moved = [], set()
        self._found_before, self.steps_before = len(self._found), self._log.steps

    # The window's end

    def end_window(self) -> None:
        """Complete the window's readings, and hand them on."""
        found, self._found, self._steps = self._found, [], []
        self._studies, self._rows, self._later_ratios, self._found_before = Counter(), Counter(), 0, 0
        self._windows += 1
        found = [one for one in found if not _is_weighted_by_one(one, found)]
        found += self._exported_bootstraps(found)
        self._match_with_steps([one.reading for one in found])
        for one in found:
            self._complete(one)
        for one in found:
            if isinstance(one.reading, Imitation):
                self._complete_imitation(one, one.reading, found)
            self._feed.add(one.reading)
        if networks := self._networks.listed():
            self._feed.add(ObjectiveCoverage(networks))

    def _exported_bootstraps(self, found: list[Found]) -> list[Found]:
        """Study the next values that left torch on their way to a target. Only its formula shows which they are."""
        seen = {one.term.site for one in found if isinstance(one.reading, NextValue) and one.term is not None}
        more: list[Found] = []
        for one in found:
            pool = self._targets.samples.pools.get(one.term.site) if one.term and one.term.site not in seen else None
            node = one.intermediates.get(pool.formula.bootstrap) if pool and pool.formula else None
            if one.term is None or node is None or node.is_layer or one.term.distributional:
                continue
            seen.add(one.term.site)
            with experimenting(), suppress(NotReplayable):
                if (bootstrap := bootstrap_of(node, self._tape.action_size)) is not None:
                    layers = {head.layer for head in bootstrap.values if head.layer is not None}
                    for reading in bootstrap.read():
                        # A library's line stands for the user's that was running, and that one has moved on.
                        reading.location = reading.location if node.site.is_users else one.term.location
                        more.append(Found(reading, None, layers, one.term))
        return more

    def _match_with_steps(self, readings: list[LossPart]) -> None:
        wanted = [one for one in readings if isinstance(one, InputPair) or getattr(one, "taken", ()) is None]
        if not wanted or (steps := self._log.since(-1)) is None:
            return
        for reading in wanted:
            if isinstance(reading, InputPair):
                matching.add_distances(reading, steps, self._log.observations)
            elif isinstance(reading, ActionUse):
                matching.add_taken_actions(reading, steps, self._log.observations, self._log.is_complete)
                self._targets.agents.match_actions(reading)

    def _complete(self, one: Found) -> None:
        """Add what only the step and the targets could tell, and note which networks that accounts for."""
        reading = one.reading
        reading.step_sign = 0 if one.step is None else one.step.sign
        if isinstance(reading, NextValue):
            fitted = self._networks.fitted()
            shapes = {layer.weights[0].shape for layer in one.layers if layer.weights}
            reading.copies = len(one.layers - fitted)
            reading.fitted = sum(layer.weights[0].shape in shapes for layer in fitted if layer.weights)
        if isinstance(reading, PolicyGradient | CriticFit | ActorObjective | Imitation):
            self._networks.note_reading(reading, one.layers, matching.complete(reading, one.term, self._targets))

    def _complete_imitation(self, one: Found, reading: Imitation, found: list[Found]) -> None:
        """Tell the imitation of chosen actions from a policy gradient that has lost its weights."""
        uses = [other.reading for other in found if other.step is one.step and isinstance(other.reading, ActionUse)]
        is_alone = self._networks.only_imitate(one.layers)
        acts = self._networks.act(one.layers) and any(map(matching.are_the_envs, uses))
        reading.is_only_term = is_alone and (acts or not self._log.steps)
        alike = [other for other in found if isinstance(other.reading, Imitation) and other.layers == one.layers]
        takes_all = all(
            isinstance(other.reading, Imitation) and other.reading.rows == other.env_steps for other in alike
        )
        if is_alone and acts and len(alike) > 1 and takes_all:
            self._feed.add(matching.unweighted(reading.rows, reading.location))


def _is_weighted_by_one(one: Found, found: list[Found]) -> bool:
    """Whether it only looks like imitation: a policy gradient's loss for a single step whose return is 1."""
    is_weighted = any(isinstance(other.reading, PolicyGradient) and other.layers == one.layers for other in found)
    return isinstance(one.reading, Imitation) and one.reading.rows == 1 and is_weighted
