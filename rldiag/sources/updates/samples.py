"""Pool the batches of each term whose targets bootstrap, and hand them on as `Targets`, with their formula."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.evidence.coverage import SampleCoverage, TermLabel
from rldiag.evidence.feed import Feed
from rldiag.evidence.formulas import Formula
from rldiag.evidence.targets import BlankRows, CandidateSteps, LossObservations, Settings, Targets
from rldiag.evidence.updates import TargetGradient
from rldiag.infer import sampled_formulas, sampled_turns
from rldiag.infer.bootstraps import SHARE_TO_KEEP, TargetFormula, formula_of
from rldiag.infer.hidden_limits import find_hidden_limits
from rldiag.infer.history import StepRows
from rldiag.infer.loss_terms import LossTerm, TermId
from rldiag.infer.rows import UNKNOWN, Observations, keys_of
from rldiag.infer.sampled_rows import NO_BOOTSTRAP, SampledRows
from rldiag.infer.turns import ONE_PLAYER, TurnView
from rldiag.reference.formulas import MID_EPISODE
from rldiag.sources.updates.data_sets import discount_of
from rldiag.sources.updates.games import GameReader
from rldiag.sources.updates.step_log import StepLog

# A pool is read early, so that the schedule learns what kind of learner this is, and after that in large pieces.
FIRST_ROWS, FIRST_BATCHES = 256, 32
MAX_ROWS, MAX_BATCHES = 2048, 256
# Only a run's first episodes are studied, so after this many steps nobody asks which were learned from.
MAX_STEPS_FOR_EPISODES = 2**15
# If this share of the rows bootstrap from the env's own next observation, all of them are meant to.
MOST_ROWS = 0.8
# A row counts as a time limit if at least this share of the steps that it could stand for are one.
MIN_TIME_LIMIT_SHARE = 1 / 4
# A batch was overwritten if it has this many rows, most steps acted on other observations, and chance can't explain it.
MIN_OVERWRITTEN_ROWS, MAX_USUAL_SHARE, MAX_CHANCE = 4, 0.9, 1e-6
NO_ESTIMATOR = "the formula of the targets is wrong, and must be fixed first"
UNPROJECTED = "The target is a distribution. Its atoms were checked, and not its projection onto the support"


@dataclass
class Pool:
    """The batches of one term that wait to be read, and what the earlier ones showed."""

    batches: list[LossTerm] = field(default_factory=list)
    nodes: dict[Hashable, Any] = field(default_factory=dict)  # of the source's graph, behind the latest intermediates
    rows: int = 0  # in `batches`
    rows_at_failure: int = 0  # when they were last found to follow no formula
    formula: TargetFormula | None = None  # the estimator that they follow, or that is nearest to what they do
    is_misformed: bool = False  # they were found to follow a formula that is no estimator
    missing_rewards: float = 0.0  # how many rows should have had one by now; NaN once a row did
    is_auxiliary: bool = False  # it fits no critic
    is_of_a_data_set: bool = False  # no env gave its rows, but its operations are those of a bootstrapped target
    view: TurnView = ONE_PLAYER  # in which they follow `formula`
    holds_results: bool = False  # they were found to be the results of whole games, which need no formula

    @property
    def is_explained(self) -> bool:
        return self.formula is not None or self.holds_results

    @property
    def is_full(self) -> bool:
        return self.rows >= MAX_ROWS or len(self.batches) >= MAX_BATCHES

    @property
    def is_due(self) -> bool:
        """Whether to read it now. With no formula yet, each try waits for twice the rows of the last."""
        if self.is_explained:
            return self.is_full
        has_enough_rows = self.rows >= max(FIRST_ROWS, 2 * self.rows_at_failure)
        return has_enough_rows or len(self.batches) >= MAX_BATCHES or len(self.batches) % FIRST_BATCHES == 0

    @property
    def is_bare(self) -> bool:
        """Whether its targets are the rewards alone."""
        return self.formula is not None and self.formula.bootstrap == NO_BOOTSTRAP

    def empty(self) -> None:
        self.batches, self.nodes, self.rows, self.rows_at_failure = [], {}, 0, 0


@dataclass
class PoolReading:
    """What one term's batches showed of the learner's algorithm."""

    estimator: TargetFormula | None  # None if they follow a formula that is none
    formulas: list[Formula]  # for each kind of row


class SampleReader:
    """Reads batches of sampled transitions, many at once: a batch may be one row, and a time limit one in thousands."""

    def __init__(
        self, feed: Feed, log: StepLog, note_bootstrap: Callable[[Any], None], games: GameReader, gives_targets: bool
    ) -> None:
        """Unless it `gives_targets` to the checks, they only show the learner's settings and networks.

        `note_bootstrap` is given the node of each intermediate that turns out to be a bootstrap.
        """
        self._feed, self._log, self._gives_targets = feed, log, gives_targets
        self._note_bootstrap, self._games = note_bootstrap, games
        self.pools: dict[TermId, Pool] = {}
        # Where there are several agents, it picks the steps that some batches are to be read against.
        self.steps_for: Callable[[list[LossTerm], TargetFormula | None, StepRows], StepRows] = lambda *given: given[2]
        self.columns: set[int] = set()  # of the envs that were learned from
        self.trained_endings: set[tuple[int, int]] = set()  # the clock and column of each that was learned from
        self.saw_time_limit = False  # in a batch
        self.has_time_limit = False  # among the recorded steps of those envs
        self._sites_of_rows: dict[Hashable, TermId] = {}  # by network, the first line that fitted it on a single row
        self._has_strangers = False  # some batch had a row that no watched step gave
        self._batches = self._pieces = 0  # handed on so far

    def add(self, batch: LossTerm, nodes: dict[Hashable, Any]) -> None:
        # A learner that takes one row at a time may have one line for an episode's last step, and one for the rest.
        site = self._sites_of_rows.setdefault(batch.network, batch.site) if len(batch.keys) == 1 else batch.site
        pool = self.pools.setdefault(site, Pool())
        pool.batches.append(batch)
        pool.nodes |= nodes
        pool.rows += len(batch.keys)
        pool.is_auxiliary |= batch.makeup.is_auxiliary and not pool.is_explained

    def coverage(self, labels: Mapping[TermId, TermLabel]) -> list[SampleCoverage]:
        """Say of each term whether a formula was found for it."""
        return [
            SampleCoverage(labels[site], pool.is_explained, pool.is_auxiliary, pool.is_bare)
            for site, pool in self.pools.items()
        ]

    def read(self, only_due: bool) -> list[PoolReading]:
        """Read the pools that are due, or all. Returns what those of critics showed."""
        pools = [pool for pool in self.pools.values() if pool.batches and (pool.is_due or not only_due)]
        if not pools or (steps := self._log.since(-1)) is None:
            for pool in pools:
                self._read_unmatched(pool)
                pool.empty()
            return []
        readings = []
        for pool in pools:
            reading = self._read_pool(pool, self.steps_for(pool.batches, pool.formula, steps))
            if reading is not None:
                readings.append(reading)
                # One that is no estimator counts even where samples don't describe the learner.
                for found in reading.formulas:
                    if found.found != found.nearest:
                        self._feed.add(found)
            if reading is None and only_due and not pool.is_full:
                pool.rows_at_failure = pool.rows
            else:
                pool.empty()
        # The last to be described gives the learner's settings, and that should be the critic of the env's rewards.
        return sorted(readings, key=lambda reading: bool(reading.estimator and reading.estimator.has_env_rewards))

    def describe(self, reading: PoolReading) -> None:
        """Give the sound formulas as the learner's own, and the estimator in its settings."""
        for found in reading.formulas:
            if found.found == found.nearest:
                self._feed.add(found)
        if (formula := reading.estimator) is None:
            return
        settings = {"gamma": formula.gamma, "n_steps": formula.n_steps} if formula.pinned else {}
        # A negative scale tells the checks that the sign of the rewards is all that is amiss.
        if formula.has_env_rewards and all(one.found == one.nearest for one in reading.formulas[1:]):
            settings["reward_scale"] = formula.reward_scale
        if formula.pinned or formula.bootstrap == NO_BOOTSTRAP:
            self._feed.add(Settings(settings))

    def _read_pool(self, pool: Pool, steps: StepRows) -> PoolReading | None:
        """Trace its rows to env steps, fit a formula to their targets, and hand on what that shows."""
        rows = SampledRows(pool.batches, steps, self._log.observations, self._log.is_complete, self._has_strangers)
        self._has_strangers = rows.has_strangers
        if not len(rows):
            self._read_unmatched(pool)
            return None
        # An agent that has died may be given zeros for its observation.
        if self._gives_targets and rows.has_raw_observations and not self._log.seats:
            self._feed.add(_blank_rows(pool.batches, self._log.observations))
        if (results := self._read_as_results(pool, rows)) is not None:
            return results
        if (pool.formula is None or not pool.formula.pinned) and self._games.may_be_a_game:
            pool.view = sampled_turns.view_of(rows, self._games.is_a_game)
        rows = rows.seen_as(pool.view)
        formula, slip = self._fitted(pool, rows)
        if formula is None:
            return None
        find_hidden_limits(rows, formula)
        pool.formula, pool.is_auxiliary, pool.is_misformed = formula, False, pool.is_misformed or slip is not None
        if (node := pool.nodes.get(formula.bootstrap)) is not None:
            self._note_bootstrap(node)
        if formula.bootstrap != NO_BOOTSTRAP:
            for batch in pool.batches:
                self._feed.add(TargetGradient(self._log.steps, "target", batch.moves_weights, batch.location))
        if self._gives_targets:
            self._note_steps_learned_from(rows, rows.origins(formula.bootstrap, formula.n_steps))
        if slip is not None or (pool.is_misformed and formula.share <= SHARE_TO_KEEP):
            self._feed.expect(NO_ESTIMATOR, Targets)
            return PoolReading(None, [] if slip is None else [sampled_turns.as_written(slip, pool.view)])
        formulas, misformed = sampled_formulas.formulas_by_kind(rows, formula)
        formulas = [sampled_turns.as_written(one, pool.view) for one in formulas]
        if formulas and formulas[0].kind == MID_EPISODE and self._games.wants(pool.view.carry):
            self._games.add(sampled_turns.credit_of(rows, steps, pool.view, formula, formulas[0]))
        if self._gives_targets:
            self._feed.add(self._targets(pool, rows, formula, misformed))
            self._batches, self._pieces = self._batches + len(pool.batches), self._pieces + 1
            if pool.batches[0].distributional:
                self._feed.remark(UNPROJECTED)
        return PoolReading(formula, formulas)

    def _read_unmatched(self, pool: Pool) -> None:
        """Hand on what the operations show of targets whose rows are no recorded steps."""
        if pool.formula is not None or (gamma := discount_of(pool.batches)) is None:
            return
        pool.is_of_a_data_set = True
        if values := [node for name, node in pool.nodes.items() if _is_a_value(pool.batches[-1], name)]:
            self._note_bootstrap(values[-1])
        for batch in pool.batches:
            self._feed.add(TargetGradient(self._log.steps, "target", batch.moves_weights, batch.location))
        if not self._log.steps:
            self._feed.add(Settings({"gamma": gamma}))

    def _read_as_results(self, pool: Pool, rows: SampledRows) -> PoolReading | None:
        """Hand on targets that have no bootstrap, if they are the results of the games that their rows came from."""
        if pool.formula is not None or rows.traced_discount > 0 or not self._games.may_be_a_game:
            return None
        results = sampled_turns.results_in(rows)
        if results is None or not self._games.wants(results.credit.carry):
            return None
        pool.holds_results, pool.is_auxiliary = True, False
        self._games.add(results.credit)
        self._feed.add(Settings({"gamma": results.gamma}))
        if self._gives_targets:
            rows.ensure_bootstrap(NO_BOOTSTRAP)
            self._note_steps_learned_from(rows, rows.origins(NO_BOOTSTRAP, 1))
        return PoolReading(None, [results.formula])

    def _fitted(self, pool: Pool, rows: SampledRows) -> tuple[TargetFormula | None, Formula | None]:
        """The estimator that the targets follow. If they follow another formula, the nearest estimator, and that."""
        others = self._other_critics(pool)
        if pool.is_auxiliary and others:
            return None, None
        formula = formula_of(rows, pool.formula)
        if rows.is_known_by_a_shared_part:  # Its rows may be taken for the wrong steps, so only a clean fit counts.
            is_clean = formula and formula.share > SHARE_TO_KEEP and rows.has_right_successors(formula.bootstrap)
            return (formula if is_clean else None), None
        is_bare = formula is not None and formula.bootstrap == NO_BOOTSTRAP
        is_in_doubt = formula is None or formula.share <= SHARE_TO_KEEP or is_bare
        if is_in_doubt and (slip := sampled_formulas.no_estimator_in(rows)) is not None:
            return slip
        # The bare reward is a critic's target only if the learner has no other. Otherwise it is a model's.
        if is_bare and any(other.formula is None or other.formula.gamma for other in others):
            pool.formula, pool.is_auxiliary = None, True
            return None, None
        if formula is None:
            pool.is_auxiliary |= rows.predicts_the_step()
            return None, None
        # One critic among several may be for a cost, which is seldom paid.
        if not np.isnan(pool.missing_rewards) and (rows.adds_nothing or not others):
            pool.missing_rewards += sampled_formulas.missing_rewards(rows, formula)
        return formula, sampled_formulas.without_rewards(rows, formula, pool.missing_rewards)

    def _other_critics(self, pool: Pool) -> list[Pool]:
        return [other for other in self.pools.values() if other is not pool and not other.is_auxiliary]

    def _targets(self, pool: Pool, rows: SampledRows, formula: TargetFormula, misformed: Array) -> Targets:
        """Set each row's target and bootstrap beside the env steps that it could stand for."""
        name, steps = formula.bootstrap, rows.steps
        origins, successors = rows.origins(name, formula.n_steps), rows.successors(name)
        successor_known = rows.successor_known(name)
        rows_reached = len(np.unique(origins.row[origins.reached.any(axis=1)]))
        if rows_reached > MOST_ROWS * len(rows) and rows.has_raw_observations:
            # The env's observations reach the network as they are, so one that no env gave is known to be wrong.
            successor_known = successors != UNKNOWN
        given = np.full(len(rows), np.nan)
        if formula.given in rows.intermediates:
            given = rows.intermediates[formula.given].values
        has_the_envs = any(not one.formula or one.formula.has_env_rewards for one in self._other_critics(pool))
        own_steps = steps[np.isin(steps.column, origins.env)]
        return Targets(
            origins=origins,
            batch=self._batches + rows.batch,
            used=rows.targets,
            predictions=rows.predictions,
            bootstraps=rows.intermediates[name].values,
            successor_known=successor_known,
            successor_is_own=successors == rows.keys,
            overwritten=np.isin(successors, _left_in_reused_arrays(self._log, steps)),
            sure=rows.surely_recorded,
            trained=rows.trained,
            given=given,
            given_elsewhere=rows.paid_elsewhere(given / formula.reward_scale),
            gamma=formula.gamma,
            discounts=formula.discounts,
            reward_scale=formula.reward_scale,
            reward_shift=formula.reward_shift,
            precision=rows.precision,
            index=self._pieces,
            location=pool.batches[0].location,
            made_at=rows.made_at,
            resets=float(len(rows) * own_steps.only_reset.mean()),
            misformed=misformed,
            may_ignore_endings=has_the_envs and not formula.has_env_rewards,
            has_strangers=rows.has_strangers,
            agents=list(self._log.agents),
            endings=(int(own_steps.terminated.sum()), int(own_steps.timed_out.sum())),
        )

    def _note_steps_learned_from(self, rows: SampledRows, origins: CandidateSteps) -> None:
        steps = rows.steps
        self.columns.update(origins.env.tolist())
        if len(steps) <= MAX_STEPS_FOR_EPISODES:
            self.trained_endings |= rows.endings_reached()
        is_likely = origins.times >= MIN_TIME_LIMIT_SHARE * np.bincount(origins.row, origins.times)[origins.row]
        has_time_limit = (origins.truncated & ~origins.terminated)[:, 1:-1].any(axis=1)
        self.saw_time_limit |= bool((has_time_limit & is_likely).any())
        self.has_time_limit = bool(steps.timed_out[np.isin(steps.column, list(self.columns))].any())


def observations_of(batch: LossTerm, log: StepLog) -> LossObservations:
    """Count the batch's rows that are an env's observations, and those that a reused array overwrote."""
    rows = int(log.observations.are_known(batch.keys).sum())
    is_overwritten = rows >= MIN_OVERWRITTEN_ROWS and _is_overwritten(batch, rows, log)
    return LossObservations(rows, rows if is_overwritten else 0, batch.location)


def _is_overwritten(batch: LossTerm, rows: int, log: StepLog) -> bool:
    """Whether it holds only what a reused array was left with, though most steps acted on something else."""
    if not any(history.reused for history in log.histories) or (steps := log.since(-1)) is None:
        return False
    left = _left_in_reused_arrays(log, steps)
    usual_share = np.isin(steps.acted_on, left).mean()
    return bool(np.isin(batch.keys, left).all() and usual_share < MAX_USUAL_SHARE and usual_share**rows < MAX_CHANCE)


def _left_in_reused_arrays(log: StepLog, steps: StepRows) -> Array:
    """The keys of what an array that an env reuses was left holding: at an episode's end, or now."""
    reusing = [history for history in log.histories if history.reused]
    own = np.isin(steps.column, [column for history in reusing for column in history.columns])
    now = [history.current[1] for history in reusing if history.current is not None]
    return np.concatenate([steps.next_observations[own & (steps.ended | steps.abandoned)], *now])


def _blank_rows(batches: list[LossTerm], observations: Observations) -> BlankRows:
    """Count the trained rows whose observation is all zeros, which no env gave: slots that were never filled."""
    zeros = np.array([keys_of(np.zeros((1, width)))[0] for width in observations.widths], dtype=np.uint64)
    blank_keys, blank = zeros[~observations.known.has(zeros)], 0
    for batch in batches:
        if batch.trained is not None:
            blank += int(np.count_nonzero(np.isin(batch.keys, blank_keys) & batch.trained))
    return BlankRows(sum(len(batch.keys) for batch in batches), blank, batches[0].location)


def _is_a_value(batch: LossTerm, name: Hashable) -> bool:
    """Whether this intermediate is a network's value on its way into the targets, and not the one that is fitted."""
    found = batch.intermediates.get(name)
    return found is not None and found.is_in_value_units and not np.array_equal(found.values, batch.predictions)
