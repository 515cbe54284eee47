"""Set what the experiments found beside what the env did, or beside the buffer that the learner declares."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.evidence.formulas import Formula
from rldiag.evidence.objectives import ActionUse, CriticFit, InputPair, LossPart, PolicyGradient
from rldiag.infer.history import StepRows, unpadded
from rldiag.infer.loss_terms import LossTerm
from rldiag.infer.rows import Observations
from rldiag.infer.stored_rollouts import ADVANTAGES, RETURNS, ColumnMatch, StoredRollout, drawn_from
from rldiag.sources.updates.targets import TargetReader

# If more of the recorded steps than this repeat an observation, a row may well be of a step that wasn't recorded.
RARE_REPEATS = 0.1
MIN_SHARE_OF_ACTIONS = 0.3  # of an array, that the env must have got; the rest may have been clipped on the way
SAME_ERROR = 1e-3  # relative
UNKNOWN_STEP = "no optimiser step was seen to follow it"
UNKNOWN_WEIGHTS = "the numbers that multiply its log-probabilities weren't recognised as advantages"


def complete(reading: LossPart, term: LossTerm | None, targets: TargetReader) -> str:
    """Add to a reading what its term was found to be. Returns why it doesn't account for its networks, or ""."""
    if isinstance(reading, PolicyGradient) and term is not None:
        reading.advantage_sign = targets.rollouts.signs.get(term.site, reading.advantage_sign)
        if not reading.advantage_sign:
            return UNKNOWN_WEIGHTS
    if isinstance(reading, CriticFit) and term is not None:
        reading.is_explained |= targets.is_explained(term.site)
    return "" if reading.step_sign else UNKNOWN_STEP


def match_with_buffer(
    readings: Sequence[tuple[LossPart, LossTerm | None]], rollout: StoredRollout
) -> Iterator[Formula]:
    """Find one loss's advantages and targets in the rollout buffer. Yields the formula of any from a wrong column."""
    for reading, term in readings:
        if term is None or not isinstance(reading, PolicyGradient | CriticFit):
            continue
        wanted = RETURNS if term.role == "target" else ADVANTAGES
        if (match := drawn_from(rollout, [term.numbers, *term.earlier_stages], wanted)) is None:
            continue
        if (formula := wrong_column(term, match, rollout)) is not None:
            yield formula
        elif isinstance(reading, CriticFit):
            reading.is_explained = True
        else:
            reading.advantage_sign = match.sign
            for use in (other for other, _ in readings if isinstance(other, ActionUse)):
                add_stored_actions(use, rollout, match)


def add_taken_actions(use: ActionUse, steps: StepRows, observations: Observations, is_complete: bool) -> None:
    """Fill in the env's action for each row whose observation just one step acted on."""
    steps = steps[~steps.only_reset]
    known, places, counts = np.unique(steps.acted_on, return_index=True, return_counts=True)
    if not len(known) or (counts[counts > 1].sum() > RARE_REPEATS * len(steps) and not is_complete):
        return
    use.keys = observations.resolved(use.keys)
    nearest = np.minimum(np.searchsorted(known, use.keys), len(known) - 1)
    is_known = (known[nearest] == use.keys) & (counts[nearest] == 1)
    _fill(use, unpadded(steps.actions), np.where(is_known, places[nearest], -1))


def add_stored_actions(use: ActionUse, rollout: StoredRollout, match: ColumnMatch) -> None:
    """Fill in the stored action of the row that each one's advantage came from."""
    if len(match.places) == len(use.used):
        _fill(use, rollout.actions, match.places)


def _fill(use: ActionUse, actions: Array, places: Array) -> None:
    use.taken = np.where((places >= 0)[:, None], actions[places], np.nan)
    use.taken_elsewhere = np.isin(use.used.astype(np.float32), actions[:, 0].astype(np.float32))


def add_distances(pair: InputPair, steps: StepRows, observations: Observations) -> None:
    """Mark the rows in which one part's observation is what the env made of the other's."""
    first, second = pair.keys = observations.resolved(pair.keys[0]), observations.resolved(pair.keys[1])
    sampled = steps[np.isin(steps.acted_on, np.concatenate(pair.keys))]
    made = set(zip(sampled.acted_on.tolist(), sampled.next_observations.tolist(), strict=True))
    both = zip(first.tolist(), second.tolist(), strict=True)
    pair.one_step_apart = np.array([one != two and ((one, two) in made or (two, one) in made) for one, two in both])


def sign_by_errors(weights: LossTerm, terms: Iterable[LossTerm]) -> int:
    """1 if a policy's weights are a critic's targets less its values, for the same rows; -1 if their negatives."""
    for term in terms:
        if term.role == "target" and np.array_equal(term.keys, weights.keys):
            errors = term.numbers - term.predictions
            for stage in (weights.numbers, *weights.earlier_stages):
                if errors.any() and np.allclose(np.abs(stage), np.abs(errors), rtol=SAME_ERROR, atol=1e-5):
                    return int(np.sign(np.dot(weights.numbers, errors - errors.mean() * (len(errors) > 1))))
    return 0


def wrong_column(term: LossTerm, match: ColumnMatch, rollout: StoredRollout) -> Formula | None:
    """The formula of a term that took another column of the buffer than one that would do, if it did."""
    is_target = term.role == "target"
    if (match.symbol == RETURNS and (match.sign > 0 or not is_target)) or (
        match.symbol == ADVANTAGES and not is_target
    ):
        return None
    right, unknown = RETURNS if is_target else ADVANTAGES, np.full(len(term.numbers), -1)
    expected = np.where(match.places >= 0, rollout.columns[right][match.places], np.nan)
    found, symbol = {match.symbol: float(match.sign)}, "y" if is_target else "weight"
    return Formula(
        term.role,
        symbol,
        "in mid-episode",
        found,
        {right: 1.0},
        unknown,
        unknown,
        term.numbers,
        expected,
        term.location,
    )


def unweighted(rows: int, location: str | None) -> Formula:
    """The formula of a policy's loss that reinforces all of its own actions alike."""
    unknown, what = np.full(rows, -1), "every action is reinforced alike, whatever followed it,"
    used, expected = np.ones(rows), np.full(rows, np.nan)
    return Formula(
        "advantage", "weight", "in mid-episode", {"": 1.0}, {"A": 1.0}, unknown, unknown, used, expected, location, what
    )


def are_the_envs(use: ActionUse) -> bool:
    """Whether every action that a loss used, as far as its step is known, is the one that the env got."""
    if use.taken is None:
        return False
    known = np.isfinite(use.taken[:, 0])
    return bool(known.any() and (use.taken[known, 0] == use.used[known].astype(np.float32)).all())
