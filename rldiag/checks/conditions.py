"""Is the policy evaluated on the inputs that it learned on?"""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import Array, brief
from rldiag.evidence.conditions import Clues, Habits, Viewing
from rldiag.findings import Fault, Severity, counted

NORM_STATS_MISSING = Fault(
    "norm-stats-missing",
    "error",
    "evaluated observations",
    harm="The policy's inputs are on another scale than the one it learned, so it acts as if somewhere else.",
    fix="save the statistics with the weights, env.save(path), and evaluate on VecNormalize.load(path, eval_env)",
    unless="",
    notebook="08_eval_vs_training",
    within="for",
)
NORM_STATS_UPDATE_IN_EVAL = Fault(
    "norm-stats-update-in-eval",
    "warning",
    "normalised evaluation steps",
    harm="The same state looks different as evaluation goes on, so a score depends on what was played before it.",
    fix="set eval_env.training = False",
    unless="you adapt to a new env at test time on purpose",
    notebook="08_eval_vs_training",
)
MASK_LOST_IN_EVAL = Fault(
    "mask-lost-in-eval",
    "error",
    "evaluation steps",
    harm="The policy never had to learn to avoid invalid actions, and now it may take them.",
    fix="pass action_masks= to predict, or use sb3-contrib's MaskableEvalCallback and its evaluate_policy",
    unless="",
    notebook="08_eval_vs_training",
)
EVAL_ACTION_MODE = Fault(
    "eval-action-mode",
    "note",
    "evaluation steps",
    harm="The likeliest action at every step is another policy than the one that trained. It may be better or worse.",
    fix="report the score both ways; rldiag.check_eval measures the difference",
    unless="you will deploy the policy in the mode that you evaluate",
    notebook="08_eval_vs_training",
)
FAULTS = [NORM_STATS_MISSING, NORM_STATS_UPDATE_IN_EVAL, MASK_LOST_IN_EVAL, EVAL_ACTION_MODE]
# In standard deviations. Statistics that are a little older than the weights stay below it.
LARGEST_MEAN_SHIFT = 0.1
DECISIVE = np.log(1000)  # a log of odds
ENDING_SHARE = 0.1  # of steps, as a guess
SIZE_ERROR = 0.5  # in the log of an input's size, as gradients show it
UNKNOWN = "the model has no training env, and doesn't show whether it trained on normalised observations"
SUSPECTED = (
    "this is only suspected, as the model has no training env: it may have normalised only its rewards. Pass "
    "train_env= to rldiag.check_eval to be sure"
)


def shifts(viewing: Viewing) -> Array:
    """(B, D) how far each number is from what training would have shown."""
    return np.zeros_like(viewing.given) if viewing.trained is None else np.abs(viewing.given - viewing.trained)


def examine_viewing(viewing: Viewing, ledger: Ledger) -> None:
    if viewing.trained is not None:
        _against_training(viewing, viewing.trained, ledger)
    elif viewing.clues is not None:
        _against_clues(viewing, viewing.clues, ledger)


def _against_training(viewing: Viewing, trained: Array, ledger: Ledger) -> None:
    wrong = np.nan_to_num(shifts(viewing)).mean(axis=0).max(initial=0) > LARGEST_MEAN_SHIFT
    if wrong and viewing.other_wrappers and not viewing.normalised and _size(viewing.given) <= _size(trained):
        return ledger.skip([NORM_STATS_MISSING], "a wrapper of the evaluation env seems to normalise in its own way")
    ledger.examined(NORM_STATS_MISSING, len(trained))
    if not wrong:
        return None
    summary = f"the policy learned on normalised observations, and gets {_what_it_gets(viewing)},"
    if np.array_equal(trained, viewing.raw):
        summary = "the policy learned on raw observations, and gets normalised ones,"
    rows = np.flatnonzero(shifts(viewing).max(axis=1) > LARGEST_MEAN_SHIFT)
    columns = {"env gave": viewing.raw, "training": trained, "now": viewing.given}
    evidence = pd.DataFrame({name: map(brief, array[rows]) for name, array in columns.items()})
    details = {"env gave": evidence["env gave"][0], "training": f"would show {evidence.training[0]}"}
    return ledger.found(NORM_STATS_MISSING, Sighting(summary, len(rows), {**details, "now": evidence.now[0]}, evidence))


def _what_it_gets(viewing: Viewing, noun: str = "ones") -> str:
    if not viewing.normalised:
        return f"raw {noun}"
    return f"{noun} normalised with {'new' if viewing.fresh else 'other'} statistics"


def _size(observations: Array) -> float:
    """How unlike standardised numbers these are."""
    with np.errstate(all="ignore"):
        return float(np.abs(np.log(np.square(observations).mean(axis=0) + 1e-3)).mean())


def _against_clues(viewing: Viewing, clues: Clues, ledger: Ledger) -> None:
    verdict = _verdict(viewing, clues)
    if verdict == "unknown":
        return ledger.skip([NORM_STATS_MISSING], UNKNOWN)
    ledger.examined(NORM_STATS_MISSING, len(viewing.given))
    if verdict == "right":
        if viewing.normalised:
            ledger.remark("Without the training env, rldiag can't tell that the statistics are this very model's")
        return None
    details = {"now": brief(viewing.given[0])}
    if clues.last_seen is not None:
        details = {"training": f"last showed {brief(clues.last_seen[0])}", **details}
    summary = f"the model trained under VecNormalize, and the policy gets {_what_it_gets(viewing, 'observations')}"
    if clues.had_normaliser is False:
        summary = "the model trained without VecNormalize, and the policy gets normalised observations"
    if verdict != "error":
        details["unsure"] = SUSPECTED
    evidence = pd.DataFrame({"now": map(brief, viewing.given)})
    fault = replace(NORM_STATS_MISSING, severity=verdict)
    return ledger.found(fault, Sighting(summary, len(evidence), details, evidence))


def _verdict(viewing: Viewing, clues: Clues) -> Severity | Literal["right", "unknown"]:
    if viewing.normalised:
        if clues.had_normaliser is False or (viewing.fresh and clues.had_normaliser):
            return "error"
        return "warning" if viewing.fresh else "right"
    if clues.had_normaliser is False:
        return "right"
    raw = viewing.raw
    centre, spread = raw.mean(axis=0), raw.std(axis=0) + 1e-3 * (1 + np.abs(raw).mean(axis=0))
    if viewing.other_wrappers and clues.last_raw is not None and (abs(clues.last_raw - centre) > 4 * spread).any():
        return "unknown"  # These don't look like the raw observations of its training.
    if clues.outside_space:
        return "error"
    odds = _odds_of_normalised(viewing, clues, centre, spread)
    if clues.had_normaliser:  # Most who use one normalise observations, and not only rewards.
        return "warning" if odds > -DECISIVE / 3 else "note" if odds > -DECISIVE else "right"
    return "warning" if odds > DECISIVE else "right" if odds < -DECISIVE / 2 else "unknown"


def _odds_of_normalised(viewing: Viewing, clues: Clues, centre: Array, spread: Array) -> float:
    """The log of the odds that the policy trained on standardised observations, and not on ones like these."""
    odds = 0.0
    if clues.input_sizes is not None:
        sizes, raw_sizes = (np.log(one + 1e-6) for one in (clues.input_sizes[None], np.hypot(centre, spread)))
        # Training may have ranged far more widely than this evaluation does.
        raw_sizes = np.where(sizes > raw_sizes, sizes - (sizes - raw_sizes) / 3, raw_sizes)
        odds += (_log_density(sizes, 0.0, SIZE_ERROR) - _log_density(sizes, raw_sizes, SIZE_ERROR)).sum()
    if clues.last_seen is None or clues.last_raw is None:
        return odds
    as_raw = _log_density(clues.last_seen, centre, spread)
    # An off-policy model keeps two observations either way: one before and after normalising, or two in a row.
    if clues.had_normaliser is None and len(moves := np.diff(viewing.raw, axis=0)[~viewing.ended[:-1]]):
        in_a_row = _log_density(clues.last_seen, clues.last_raw, np.sqrt(np.square(moves).mean(axis=0)) + spread / 100)
        as_raw = np.logaddexp(in_a_row + np.log(1 - ENDING_SHARE), as_raw + np.log(ENDING_SHARE))
    # For the same reason, a few observations that look unlike these prove nothing.
    return odds + float(np.clip((_log_density(clues.last_seen, 0.0, 1.0) - as_raw).sum(), -DECISIVE, 0))


def _log_density(samples: Array, centre: Array | float, spread: Array | float) -> Array:
    """(N,) for (N, D) samples, less a constant. The tails are heavy, since a policy that fails goes elsewhere."""
    return (-2 * np.log1p(np.square((samples - centre) / spread) / 3) - np.log(spread)).sum(axis=1)


def examine_statistics(before: float, after: float, step: int, ledger: Ledger) -> None:
    """The counts of observations in the statistics, around one evaluation step."""
    ledger.examined(NORM_STATS_UPDATE_IN_EVAL, 1)
    if after != before and not ledger.count_if_well_known(NORM_STATS_UPDATE_IN_EVAL, 1):
        details = {"first at": f"training step {step:,}, when their count went from {before:,.0f} to {after:,.0f}"}
        evidence = pd.DataFrame([{"step": step, "count_before": before, "count_after": after}])
        summary = "evaluation changes the normalisation statistics"
        ledger.found(NORM_STATS_UPDATE_IN_EVAL, Sighting(summary, 1, details, evidence))


def examine_mask(masked: bool, seen_in_training: bool, step: int, ledger: Ledger) -> None:
    ledger.examined(MASK_LOST_IN_EVAL, 1)
    if not masked and not ledger.count_if_well_known(MASK_LOST_IN_EVAL, 1):
        how = "trained with action masks" if seen_in_training else "takes action masks, which its env offers,"
        details, evidence = {"first at": f"training step {step:,}"}, pd.DataFrame([{"step": step, "masked": False}])
        ledger.found(MASK_LOST_IN_EVAL, Sighting(f"the policy {how} and predicts without them", 1, details, evidence))


def examine_habits(habits: Habits, ledger: Ledger) -> None:
    if habits.steps:
        ledger.examined(EVAL_ACTION_MODE, habits.steps)
    if habits.modes:
        rows = [(how, *score) for how, score in habits.scores.items()]
        scores = "; ".join(f"{brief(mean)} {how} ({counted(number, 'episodes')})" for how, mean, number in rows)
        evidence = pd.DataFrame(rows, columns=["actions", "mean_return", "episodes"])
        summary = "training samples its actions, and evaluation takes the likeliest"
        ledger.found(EVAL_ACTION_MODE, Sighting(summary, habits.modes, {"scores": scores} if rows else {}, evidence))


def examine_sharing(shared: bool, fault: Fault, ledger: Ledger) -> None:
    """Of two envs at rest. Whether training will go on afterwards isn't known, so this is a warning."""
    ledger.examined(fault, 1)
    if shared:
        summary = "eval_env is the training env, or is built on it, which spoils any training that goes on after it,"
        suspected = replace(fault, severity="warning", unit="evaluations", unless="training is over")
        ledger.found(suspected, Sighting(summary, 1, {}, pd.DataFrame([{"shared": True}])))
