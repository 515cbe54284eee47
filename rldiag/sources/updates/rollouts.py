"""Hand an on-policy update's advantages to the checks as a `Rollout`."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.evidence.coverage import OWN_REWARDS
from rldiag.evidence.feed import Feed
from rldiag.evidence.targets import Settings
from rldiag.evidence.updates import ResetRows
from rldiag.infer import naming, numbering
from rldiag.infer.advantages import InferredRollout, RewardSource
from rldiag.infer.credits import half_negated
from rldiag.infer.critics import NetworkOutput, possible_critics
from rldiag.infer.history import History, StepRows, unpadded
from rldiag.infer.loss_terms import LossTerm, TermId
from rldiag.infer.placing import RolloutTerm, rollout_terms
from rldiag.infer.reset_rows import trained_and_masked
from rldiag.infer.reward_sums import SummedRewards, sums_of_next_steps
from rldiag.infer.rollout_turns import credit_of_rollout, credit_of_totals, credit_of_uneven_turns, misfit_of
from rldiag.infer.rollouts import ExplainedUpdate, RolloutSearch, likeliest_gammas
from rldiag.infer.turns import ONE_PLAYER, OwnTurns, TurnView
from rldiag.infer.variables import Variables
from rldiag.instrument.locations import line_filling
from rldiag.reference.estimators import NEXT_VALUE, USUAL_GAMMA, Rows
from rldiag.reference.search import MistakeCounter
from rldiag.sources.updates.games import GameReader
from rldiag.sources.updates.step_log import StepLog

# The search for several mistakes at once is slow. After it has failed in this many updates, it is given up.
MAX_FAILED_SEARCHES = 3
# A rollout comes from one of the latest envs to be made, or from all of them. Each group multiplies the search.
MAX_ENV_GROUPS = 4
# The variables are searched until an episode has terminated, but at no more updates than this.
MAX_UPDATES_BEFORE_TERMINATION = 16
MAX_UNREAD_BATCHES = 512


class RolloutReader:
    """Reads one learner's updates as rollouts. It remembers gamma and lambda, which a short rollout can't prove."""

    def __init__(self, feed: Feed, games: GameReader) -> None:
        self._feed, self._games = feed, games
        self.view = ONE_PLAYER  # of the steps, in which the last update was explained
        self._has_uneven_turns = False
        self.count = 0  # of rollouts that were read
        self.updates = 0  # that the program made before this one, read or not
        self._next_index: Counter[tuple[str, ...]] = Counter()  # by the rollouts' agents, if they have any
        self.wants_variables = True  # the loss alone didn't explain the last update
        self.trained_endings: set[tuple[int, int]] = set()  # the clock and column of each that was learned from
        self.columns: set[int] = set()  # of the envs that were learned from
        self.saw_time_limit = False
        self.explained: set[TermId] = set()  # the terms that some update showed to follow from the env's steps
        self.signs: dict[TermId, int] = {}  # of those that are advantages: -1 if the loss took its minus into them
        self._votes: Counter[TermId] = Counter()  # the sum of the signs that the updates showed
        self._voters: Counter[TermId] = Counter()  # how many did
        self._gamma_and_lambda: list[float] = []
        self._variable: str | None = None  # that holds the advantages
        self.filled_at: str | None = None  # the line that fills that variable
        self._lines: dict[str, str | None] = {}  # the same for each variable, by its name
        self._failed_searches = self._unread_in_a_row = self._misfits = 0
        self._mistakes = MistakeCounter()
        self._pools: dict[TurnView, dict[Hashable, Rows]] = {}
        self.has_own_rewards = False  # the program changes the env's
        self._waits_for_termination = MAX_UPDATES_BEFORE_TERMINATION
        self._gammas: list[float] = []  # the likeliest of the program's numbers, at the last search
        self._unread_weights: list[LossTerm] = []  # of this window, which may be sums that span several updates
        self.summed: set[TermId] = set()  # the terms that were found to be such sums

    def note_lines(self, variables: Variables) -> None:
        """Look up the line that fills each variable. Which one matters is known only once its frame has gone."""
        if self.filled_at is None:
            for array in variables.arrays:
                if array.name not in self._lines:
                    self._lines[array.name] = line_filling(array.name)

    def read(
        self,
        steps: StepRows,
        histories: list[History],
        batches: list[LossTerm],
        values: list[NetworkOutput],
        final_values: list[NetworkOutput],
        variables: Variables,
    ) -> ExplainedUpdate:
        """Find the rollouts behind one update's loss terms, and hand them on.

        `values` are what the program's networks gave, and `final_values` what they give for final observations.
        """
        if unseen := numbering.envs_with_unseen_first_step(steps, histories):
            variables = numbering.trimmed(variables, steps, unseen)
        fractions = list(dict.fromkeys([*self._gamma_and_lambda, *variables.likeliest_fractions()]))
        self._gammas = likeliest_gammas(fractions) or self._gammas
        groups = _env_groups(steps, histories)

        def search_in(view: TurnView) -> RolloutSearch:
            seen = view.of(steps)
            seen = replace(seen, column=seen.lane) if isinstance(seen, OwnTurns) else seen
            critics = possible_critics(seen, values, groups)
            for critic in critics:
                critic.add_final_values(seen, final_values)
            terms, may_search = rollout_terms(batches, seen, unseen), self._failed_searches < MAX_FAILED_SEARCHES
            search = RolloutSearch(seen, groups, terms, critics, fractions, variables, self._mistakes, may_search)
            search.pools, search.sign = self._pools.setdefault(view, {}), view.sign
            # Guessing is slow too. After failures in a row, it is repeated only at doubling intervals.
            search.may_guess = self._unread_in_a_row < MAX_FAILED_SEARCHES or self._unread_in_a_row.bit_count() == 1
            return search

        update = self._in_the_best_view(search_in, lambda: self._with_uneven_turns(batches, steps, unseen))
        if update.wrong_formula is not None and self._games.may_be_a_game:
            self._allow_for_turns(update)
        self._unread_in_a_row = 0 if update.rollouts else self._unread_in_a_row + 1
        if update.wrong or update.searched_in_vain or not all(found.is_explained for found in update.rollouts):
            self._failed_searches += 1
        self.explained.update(term.first.site for term in update.explained)
        for site, sign in update.signs.items():
            self._vote(site, sign)
        for term in update.wrong:
            self.signs.pop(term.first.site, None)
        # A reward of the program's own may come only with a termination, in any update.
        self.has_own_rewards |= any(found.rewards is not RewardSource.ENV for found in update.rollouts)
        self._waits_for_termination = 0 if steps.terminated.any() else max(0, self._waits_for_termination - 1)
        may_need_them = self.has_own_rewards or self._waits_for_termination > 0
        self.wants_variables = update.needed_variables or not update.rollouts or may_need_them

        if update.rollouts:
            self._hand_on_rollouts(update, variables, steps, histories)
            self._hand_on_reset_rows(steps, batches, unseen, update.rollouts[0])
        for summed in update.sums:
            self._hand_on_sum(summed)
            self.count += 1
        self._hand_on_formulas(update, steps)
        return update

    def _in_the_best_view(
        self, search_in: Callable[[TurnView], RolloutSearch], as_uneven: Callable[[], ExplainedUpdate | None]
    ) -> ExplainedUpdate:
        """Search the steps. If they may be a game's, first pick the view that fits best, with no slow search."""

        def glance(view: TurnView) -> ExplainedUpdate:
            search = search_in(view)
            search.may_search = search.may_guess = False
            return search.run()

        if not self._games.may_be_a_game:
            self.view = ONE_PLAYER
            return search_in(self.view).run()
        self.view = self._games.as_paid(self.view)
        update = glance(self.view)
        if (misfit_of(update) or self._has_uneven_turns) and (uneven := as_uneven()):
            return uneven
        # Trying them all is slow, so after failures in a row it is repeated only at doubling intervals.
        if self._misfits < MAX_FAILED_SEARCHES or self._misfits.bit_count() == 1:
            for view in [view for view in self._games.views if view != self.view] if misfit_of(update) else ():
                if misfit_of(update) and misfit_of(other := glance(view)) < misfit_of(update):
                    self.view, update = view, other
        self._misfits = self._misfits + 1 if misfit_of(update) else 0
        return search_in(self.view).run() if misfit_of(update) else update

    def _with_uneven_turns(self, batches: list[LossTerm], steps: StepRows, unseen: int) -> ExplainedUpdate | None:
        """Leave all terms unexplained once a player was seen to move twice. No view fits such games, but by chance."""
        terms = [term for term in rollout_terms(batches, steps, unseen) if term.is_placed]
        for credit in filter(None, (credit_of_uneven_turns(term, steps) for term in terms)):
            self._games.add(credit)
            self._has_uneven_turns = True
        return ExplainedUpdate(unexplained=terms) if self._has_uneven_turns else None

    def _allow_for_turns(self, update: ExplainedUpdate) -> None:
        """Don't blame a formula for subtracting what follows each step, as it should if opponents take turns."""
        formula = update.wrong_formula
        assert formula is not None
        later = [formula.found.get(name, 0.0) for name in (NEXT_VALUE, f"{formula.symbol}[t+1]")]
        if self._games.is_a_game and (credit := half_negated(formula)):
            credit.formula.location = self._lines.get(update.wrong_variable or "") or formula.location
            self._games.add(credit)
            update.wrong_formula = replace(formula, nearest=formula.found, what="")
        elif min(later) < 0 and max(later) <= 0 and not update.rollouts:
            update.wrong_formula, update.unexplained, update.wrong = None, update.wrong, []

    def _vote(self, site: TermId, sign: int) -> None:
        """Let most updates decide a term's sign, since a short one may fit by chance. A tie leaves it unknown."""
        self._votes[site] += sign
        self._voters[site] += 1
        # A game's sign may go by who won it, in a way that no view has. A bare majority then shows nothing.
        is_split = abs(self._votes[site]) < self._voters[site] / 2 and self._games.wants(self.view.carry)
        self.signs[site] = 0 if is_split else int(np.sign(self._votes[site]))

    def keep_unread(self, batches: list[LossTerm]) -> None:
        """Keep a policy's weights that no rollout explained, for `read_sums`."""
        self._unread_weights += batches[: MAX_UNREAD_BATCHES - len(self._unread_weights)]

    def read_sums(self, log: StepLog) -> list[LossTerm]:
        """Read the kept weights as sums of each row's next few rewards. Returns a batch of each term that is one."""
        batches, self._unread_weights, explained = self._unread_weights, [], []
        if not batches or (steps := log.since(-1)) is None:
            return []
        for term in rollout_terms(batches, steps):
            if summed := sums_of_next_steps(term, steps, self._gammas or [USUAL_GAMMA]):
                self._hand_on_sum(summed)
                self.summed.add(term.first.site)
                self.explained.add(term.first.site)
                self._vote(term.first.site, summed.sign)
                explained.append(term.first)
        return explained

    def _hand_on_sum(self, summed: SummedRewards) -> None:
        self._feed.add(summed.formula)
        self._feed.add(Settings({"gamma": summed.gamma}))
        if self.view.carry == "added" and self._games.wants("added"):
            self._games.add(credit_of_totals(summed.formula, summed.steps, summed.sign))
        self._note_steps_learned_from(summed.steps)

    def _hand_on_formulas(self, update: ExplainedUpdate, steps: StepRows) -> None:
        for formula in update.formulas:
            self._feed.add(formula)
        if update.cut_tail is not None:
            self._feed.add(replace(update.cut_tail, location=self.filled_at or update.explained[0].first.location))
        if (wrong := update.wrong_formula) is not None:
            self._feed.add(replace(wrong, location=self._lines.get(update.wrong_variable or "") or wrong.location))
            if not update.rollouts:
                self._note_steps_learned_from(steps)
                self.count += 1

    def _hand_on_rollouts(
        self, update: ExplainedUpdate, variables: Variables, steps: StepRows, histories: list[History]
    ) -> None:
        # Where the critic is fitted to plain returns, the policy's advantages have the lambda to speak of.
        update.rollouts.sort(key=lambda found: found.rollout.gae_lambda in (0, 1))
        main = update.rollouts[0]
        if self._variable is None and (variable := naming.variable_of(main, variables)):
            self._variable, self.filled_at = variable, self.filled_at or self._lines.get(variable)
        used_at = update.explained[0].first.location if update.explained else None
        for found in update.rollouts:
            location = self.filled_at if found is main and self.filled_at else used_at
            is_own = self.view.carry == "own turns"
            rows_before = 0 if is_own else _rows_before(found, update.explained, variables, histories)
            if found.is_explained and update.explained and self._games.wants(self.view.carry):
                self._games.add(credit_of_rollout(found, update, steps, self.view, location))
            rollout = numbering.numbered(found.rollout, found.candidate.layout, rows_before)
            rollout = numbering.with_agents_names(rollout, found.candidate.layout, self._feed.agents)
            index = max(self._next_index[rollout.agents], self.updates)
            # The feed is the learner's `Engine`, which gives a Rollout to `checks/targets/faults.py`.
            self._feed.add(replace(rollout, index=index, location=location, has_guesses=found.guessed_values))
            self.count, self._next_index[rollout.agents] = self.count + 1, index + 1

        recursion = main.candidate.recursion
        self._gamma_and_lambda = [abs(main.rollout.gamma), main.rollout.gae_lambda]
        if main.rewards is not RewardSource.ENV:
            self._feed.remark(OWN_REWARDS)
        # Results of 1 and -1 make only two distinct rows, but that they alternate exactly is proof enough.
        if (recursion.proven or recursion.gamma == -1) and recursion.pinned:
            self._feed.add(_settings_of(main, has_wrong_terms=bool(update.wrong)))
        self._note_steps_learned_from(steps[main.candidate.layout.rows])

    def _note_steps_learned_from(self, steps: StepRows) -> None:
        endings = zip(steps.clock[steps.ended].tolist(), steps.column[steps.ended].tolist(), strict=True)
        self.trained_endings.update(endings)
        self.columns.update(np.unique(steps.column).tolist())
        self.saw_time_limit |= bool(steps.timed_out.any())
        count_steps(self._feed, steps)

    def _hand_on_reset_rows(
        self, steps: StepRows, batches: list[LossTerm], unseen: int, found: InferredRollout
    ) -> None:
        """Say which of the calls that only reset one of the rollout's envs got a gradient, and which got none."""
        of_its_envs = np.isin(steps.column, steps.column[found.candidate.layout.rows])
        if not (steps.only_reset & of_its_envs).any():
            return
        self._feed.expect("none of the batches that were checked held an autoreset step", ResetRows)
        terms = rollout_terms(batches, steps, unseen)
        trained, masked = trained_and_masked(steps, terms)
        location = self.filled_at or terms[0].first.location
        for is_trained, mask in ((True, trained), (False, masked)):
            if len(rows := steps[mask & of_its_envs]):
                finals, firsts = unpadded(rows.shown), unpadded(rows.returned)
                self._feed.add(ResetRows(rows.call, rows.column, finals, firsts, is_trained, location))


def _rows_before(
    found: InferredRollout, terms: list[RolloutTerm], variables: Variables, histories: list[History]
) -> int:
    """Count the rows that the program's arrays have before the first one that was read."""
    layout = found.candidate.layout
    places = layout.of_steps(np.arange(len(layout.steps)))[0][~layout.padding[0]]
    before = numbering.steps_before(layout.steps, int(places[0]), histories)
    follows_unseen_step = before == 1 and layout.steps.neighbours[0][places[0]] < 0
    # Earlier steps may be a warm-up. They are the rollout's only if the loss has rows that no step was found for.
    has_more_rows = any((rows < 0).any() for term in terms for _, rows in term.batches)
    if not (follows_unseen_step or (has_more_rows and found.candidate.array not in variables.arrays)):
        return 0
    # Many blank rows cost time and memory, which is worth it only if a finding will name a row.
    return before if found.mistakes or before <= len(found.rollout.rewards) else 0


def _env_groups(steps: StepRows, histories: list[History]) -> list[Array]:
    """The sets of steps that a rollout could be of, as places in `steps`: each env's or vector env's, and all."""
    groups = [np.flatnonzero(np.isin(steps.column, history.columns)) for history in histories]
    groups = [group for group in groups if len(group)][-MAX_ENV_GROUPS:]
    if len(groups) > 1:
        groups.append(np.arange(len(steps)))
    return groups


def _settings_of(found: InferredRollout, has_wrong_terms: bool) -> Settings:
    """Those of the learner's settings that this rollout shows."""
    rollout, settings = found.rollout, {"gamma": abs(found.rollout.gamma)}
    if found.candidate.critic.exists and rollout.gamma and not has_wrong_terms:
        settings["gae_lambda"] = rollout.gae_lambda
        if rollout.gae_lambda == 0:
            settings["n_steps"] = 1
    if found.rewards is not RewardSource.PROGRAM and np.nan_to_num(rollout.rewards).any():
        settings["reward_scale"] = found.candidate.recursion.reward_scale
    return Settings(settings)


def count_steps(feed: Feed, steps: StepRows) -> None:
    """Add these steps, and their endings of each kind, to what the report says was seen."""
    masks = {"steps": ~steps.only_reset, "terminations": steps.terminated, "truncations": steps.timed_out}
    feed.seen.update({unit: int(np.count_nonzero(mask)) for unit, mask in masks.items()})
