"""Read each update's loss terms, as a rollout's or as sampled transitions, and say which of them were explained."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.evidence.coverage import Coverage, RolloutCoverage, TermLabel
from rldiag.evidence.feed import Feed
from rldiag.evidence.health import Discounting
from rldiag.evidence.updates import TargetGradient
from rldiag.infer.agent_rollouts import UpdatePart
from rldiag.infer.history import StepRows
from rldiag.infer.layouts import MIN_ROWS
from rldiag.infer.loss_terms import LossTerm, TermId
from rldiag.infer.turns import ONE_PLAYER
from rldiag.infer.variables import Variables
from rldiag.sources.updates import frames
from rldiag.sources.updates.games import GameReader
from rldiag.sources.updates.rollouts import RolloutReader, count_steps
from rldiag.sources.updates.samples import SampleReader, observations_of
from rldiag.sources.updates.schedule import Kind
from rldiag.sources.updates.step_log import StepLog

# A line that makes more terms of one loss than this is a loop over rows, and not a function that a few terms share.
MAX_TURNS = 4
# A rollout's batches hold only its own steps, but for the few that came before tracing did.
MAX_EARLIER_SHARE = 0.4
# A replay learner's first batch or two may be its whole memory. After this many rollouts, it is no replay learner.
SURE_ROLLOUTS = 3
MIN_FRACTION = 0.05  # of the plain numbers in an update, any of which may be its gamma; a smaller is a learning rate


class TargetReader(ABC):
    """Collects the loss terms of an update, and hands them to the reader of rollouts or to that of samples.

    A subclass supplies what only its framework's graph can tell.
    """

    def __init__(self, feed: Feed, log: StepLog, gives_targets: bool, outside: FrameType | None) -> None:
        """Unless it `gives_targets` to the checks, they only show the learner's settings and networks."""
        self._feed, self._log, self._gives_targets, self._outside = feed, log, gives_targets, outside
        self.games = GameReader(feed, log)
        self.rollouts = RolloutReader(feed, self.games)
        self.samples = SampleReader(feed, log, self._note_bootstrap, self.games, gives_targets=gives_targets)
        self.is_replay = False  # its batches hold steps from before the last update
        self.is_crossed = False  # a loss had no rows to read, as it paired each with every other
        self.has_traced_loss = self.has_objective = False  # as in `Coverage`
        self.discounting: Discounting | None = None  # once the targets were found to add up the env's own rewards
        self._has_recognised_rows = False
        self._has_overwritten_rows = False  # then no row can be traced to its step, and reading stops
        self._labels: dict[TermId, TermLabel] = {}
        self._updates: list[RolloutCoverage] = []  # of this window
        # Of the update under way:
        self._since = 0  # the clock at the update before it
        self._terms: list[tuple[LossTerm, dict[Hashable, Any]]] = []
        self._variables = Variables()

    @property
    @abstractmethod
    def _has_critic(self) -> bool:
        """Whether some network is known to give values."""

    @abstractmethod
    def _value_final_observations(self, steps: StepRows) -> None:
        """Work out what the critics would say of the observations that these steps ended episodes on."""

    @abstractmethod
    def _parts_of(self, terms: list[LossTerm], steps: StepRows) -> Iterable[UpdatePart]:
        """The update with its critics' values: whole, or in a part for each group of agents."""

    @abstractmethod
    def _plain_numbers(self) -> Iterable[float]:
        """The constants in the update's operations."""

    @abstractmethod
    def _note_critic(self, head: Hashable) -> None:
        """Record a network's output as a critic's value, since the advantages were computed from it."""

    @abstractmethod
    def _note_bootstrap(self, node: Any) -> None:
        """Record that TD targets bootstrap from this array, so the network behind it is a target network."""

    def _final_observations(self, steps: StepRows) -> Iterator[list[Array]]:
        """For each env of these steps that ended an episode, yield its last acted-on observation and its final ones."""
        for history in self._log.histories:
            if history.finals and history.last_acted_on is not None and history.columns[0] in steps.column:
                yield [history.last_acted_on, *history.finals]

    def _search_variables(self, largest: int) -> Variables:
        """Copy the program's arrays of at most so many numbers."""
        return frames.search(self._outside, largest)

    @property
    def kind(self) -> Kind | None:
        """What the learner learns from, once that is known."""
        if self.is_replay:
            return "samples"
        if self.rollouts.count:
            return "rollouts"
        return "samples" if any(pool.is_explained for pool in self.samples.pools.values()) else None

    @property
    def saw_time_limit(self) -> bool:
        return self.rollouts.saw_time_limit or self.samples.saw_time_limit

    def is_explained(self, site: TermId) -> bool:
        """Whether this term's numbers were found to be targets: a rollout's, sampled ones, or a data set's."""
        pool = self.samples.pools.get(site)
        return site in self.rollouts.explained or (pool is not None and (pool.is_explained or pool.is_of_a_data_set))

    def add(self, term: LossTerm, nodes: dict[Hashable, Any]) -> None:
        """Keep a term until its update ends. `nodes` are those of its intermediates that a network computed."""
        if self._gives_targets and not self._has_overwritten_rows:
            observations = observations_of(term, self._log)
            if observations.overwritten:
                observations.location = frames.line_keeping_one_array(self._outside) or observations.location
                self._has_overwritten_rows = True
            self._has_recognised_rows |= observations.rows > 0
            self._feed.add(observations)
        if not self._has_overwritten_rows:
            self._terms.append((term, nodes))

    def before_weights_move(self) -> None:
        """Value the final observations, and copy the program's variables, while both are as the rollout left them."""
        if not self._gives_targets or not self._terms or self.is_replay:
            return
        steps = self._log.since(self._since)
        if steps is None or len(steps) < MIN_ROWS:
            return
        self._value_final_observations(steps)
        if self.rollouts.wants_variables:
            self._variables = self._search_variables(largest=2 * len(steps))
            self.rollouts.note_lines(self._variables)

    def after_untraced_update(self) -> None:
        self._since, self._terms = self._log.clock, []

    def after_update(self) -> int:
        """Read the update's terms, first as a rollout's and the rest as samples. Returns the steps recorded for it."""
        steps = self._log.since(self._since)
        terms, self._terms = self._terms, []
        if terms and self._gives_targets and not self.is_replay and steps is not None:
            self.is_replay = self._holds_earlier_steps([term for term, _ in terms], steps)
            if len(steps) >= MIN_ROWS and not self.is_replay:
                explained = self._read_as_rollout([term for term, _ in terms], steps)
                terms = [(term, nodes) for term, nodes in terms if term.site not in explained]
        if self._gives_targets and not self._has_critic:
            self.rollouts.keep_unread([term for term, _ in terms if term.role == "advantage"])
        self._pool_as_samples(terms)
        self._read_samples(only_due=True)
        self._since, self._variables = self._log.clock, Variables()
        for history in self._log.histories:
            history.finals.clear()
        return 0 if steps is None else len(steps)

    def end_window(self) -> None:
        """Read what is still pooled, and hand on which terms were explained."""
        self.games.refresh()
        self._read_samples(only_due=False)
        if self._gives_targets:
            if sums := self.rollouts.read_sums(self._log):
                self._updates.append(RolloutCoverage(self._log.steps, 0, 0, [self._label(term) for term in sums], []))
            samples = self.samples.coverage(self._labels)
            seen = self._has_recognised_rows, self.is_crossed, self.has_traced_loss, self.has_objective
            self._feed.add(Coverage(self._updates, samples, self.is_replay, *seen))
            self._updates = []

    def count_sampled_steps(self) -> None:
        """Count, for the report, all the recorded steps of the envs that batches were sampled from."""
        if self.samples.columns and self.kind == "samples" and (steps := self._log.since(-1, True)) is not None:
            for unit in ("steps", "terminations", "truncations"):
                self._feed.seen.pop(unit, None)
            count_steps(self._feed, steps[np.isin(steps.column, list(self.samples.columns))])

    def _holds_earlier_steps(self, terms: list[LossTerm], steps: StepRows) -> bool:
        """Whether the batches have rows from before the last update, as those from a replay memory do."""
        if self.rollouts.count >= SURE_ROLLOUTS:
            return False
        # Where observations repeat, old rows look like new ones, and only the size of the batch tells.
        # Agents that have died may keep rows of padding.
        rows = len(np.unique(steps.clock)) * len(np.unique(steps.column)) if self._log.seats else len(steps)
        if max(len(term.keys) for term in terms) > 2 * rows and self._log.is_complete:
            return True
        keys = np.concatenate([term.keys for term in terms])
        keys = keys[self._log.observations.are_known(keys)]
        steps = self._log.since(self._since, with_teams=True) or steps
        is_earlier = ~np.isin(keys, np.concatenate([steps.acted_on, steps.next_observations]))
        return len(keys) > 0 and bool(is_earlier.mean() > MAX_EARLIER_SHARE)

    def _read_as_rollout(self, terms: list[LossTerm], steps: StepRows) -> set[TermId]:
        """Look for a rollout's advantages among the terms. Returns those that follow from what was found."""
        self._variables.fractions |= dict.fromkeys(one for one in self._plain_numbers() if MIN_FRACTION <= one <= 1)
        return {site for part in self._parts_of(terms, steps) for site in self._read_part(part)}

    def _read_part(self, part: UpdatePart) -> set[TermId]:
        """Read a whole update; or, where there are several agents, the batches of some of them."""
        terms, steps = part.batches, part.steps
        update = self.rollouts.read(steps, self._log.histories, terms, part.values, part.final_values, self._variables)
        for found in update.rollouts:
            if found.candidate.depends_on_critic:
                self._note_critic(found.candidate.critic.head)
        if self.rollouts.has_own_rewards or self.rollouts.view != ONE_PLAYER:
            self.discounting = None
        elif update.rollouts and (recursion := update.rollouts[0].candidate.recursion).pinned:
            self.discounting = Discounting(update.rollouts[0].rollout.gamma, recursion.reward_scale)
        unexplained = [term for term in update.unexplained if term.first.site not in self.rollouts.summed]
        if self.rollouts.has_own_rewards and self._began_before(terms, steps):
            unexplained = []  # The program's array of rewards can't be set beside a part of its steps.
        self._updates.append(
            RolloutCoverage(
                step=self._log.steps,
                steps=len(steps),
                rollouts=len(update.rollouts) or len(update.sums) or bool(update.wrong),
                explained=[self._label(term.first) for term in (*update.explained, *update.wrong)],
                unexplained=[self._label(term.first) for term in unexplained],
            )
        )
        explained = {term.first.site for term in update.explained}
        for term in terms:
            if term.role == "target" and term.site in explained:
                self._feed.add(TargetGradient(self._log.steps, "target", term.moves_weights, term.location))
        return explained | {term.first.site for term in update.wrong}

    def _began_before(self, terms: list[LossTerm], steps: StepRows) -> bool:
        """Whether the loss has more distinct rows than there are recorded steps, as tracing began in mid-rollout."""
        rows = np.unique(np.concatenate([term.numbers for term in terms if term.site == terms[0].site]))
        return not self._log.is_complete and len(rows) > len(steps)

    def _pool_as_samples(self, terms: list[tuple[LossTerm, dict[Hashable, Any]]]) -> None:
        # One function may serve a few terms of a loss, such as a one-step and an n-step one. Each needs its own pool.
        turns_are_terms = all(term.turn < MAX_TURNS and len(term.keys) > 1 for term, _ in terms)
        for term, nodes in terms:
            if term.role == "target":
                if term.turn and turns_are_terms:
                    term.site = term.role, (term.site[1], term.turn)
                self._label(term)
                self.samples.add(term, nodes)

    def _read_samples(self, only_due: bool) -> None:
        readings = self.samples.read(only_due)
        # A learner from rollouts may have a few updates too short to be read as one. Those don't describe it.
        if self.kind != "rollouts":
            for reading in readings:
                self.samples.describe(reading)
                is_plain = all(pool.view == ONE_PLAYER for pool in self.samples.pools.values())
                if is_plain and (formula := reading.estimator) and formula.pinned and formula.has_env_rewards:
                    self.discounting = Discounting(formula.gamma, formula.reward_scale, formula.reward_shift)

    def _label(self, term: LossTerm) -> TermLabel:
        """The term's name in the evidence. A new term gets the next number."""
        return self._labels.setdefault(term.site, TermLabel(len(self._labels), term.role, term.location, term.network))
