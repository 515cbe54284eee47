"""Is the policy evaluated on the inputs that it learned on?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.checks.observations import EVAL_SHARES_TRAIN_ENV
from rldiag.evidence.arrays import Array, brief
from rldiag.evidence.evaluation import ActionModes, EnvPair, EvalObservations, MaskUse, StatisticsCount, TrainingClues
from rldiag.findings import Fault, Severity, counted

NORM_STATS_MISSING = Fault(
    "norm-stats-missing",
    "error",
    "evaluated observations",
    harm="The policy's inputs are on another scale than the one it learned, so it acts as if somewhere else.",
    fix="save the statistics with the weights, env.save(path); then evaluate with them frozen: "
    "eval_env = VecNormalize.load(path, eval_env); eval_env.training = eval_env.norm_reward = False",
    unless="",
    notebook="08_eval_vs_training",
    within="for",
)
NORM_STATS_UPDATE_IN_EVAL = Fault(
    "norm-stats-update-in-eval",
    "warning",
    "normalised evaluation steps",
    harm="The same state looks different as evaluation goes on, so a score depends on what was played before it.",
    fix="freeze the VecNormalize itself, under whatever wraps it: unwrap_vec_normalize(eval_env).training = False",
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
    harm="Acting deterministically is another policy than the one that trained. It may be better or worse.",
    fix="report the score both ways; rldiag.check_eval measures the difference",
    unless="you will deploy the policy in the mode that you evaluate",
    notebook="08_eval_vs_training",
)
CHANGE_THE_SCORE = {
    *(fault.code for fault in (NORM_STATS_MISSING, NORM_STATS_UPDATE_IN_EVAL, MASK_LOST_IN_EVAL)),
    *("norm-stats-wrong-checkpoint", "recurrent-state-dropped", "recurrent-state-not-reset", "load-discarded"),
}
# In standard deviations. Statistics that are a little older than the weights stay below it.
MAX_MEAN_SHIFT = 0.1
# The fixes where each env has a normalising wrapper of its own.
PER_ENV_FIXES = {
    NORM_STATS_MISSING.code: "wrap the evaluation env in the same normaliser, give it a copy of a training env's "
    "obs_rms, and set its update_running_mean = False",
    NORM_STATS_UPDATE_IN_EVAL.code: "set update_running_mean = False on the evaluation env's normalising wrapper",
}
UNKNOWN = "the model has no training env, and doesn't show whether it trained on normalised observations"
SUSPECTED = "this is only suspected, as the model has no training env{}. Pass train_env= to check_eval to be sure"


def shifts(batch: EvalObservations) -> Array:
    """(B, D) how far each number is from what training would have shown."""
    return np.zeros_like(batch.given) if batch.trained is None else np.abs(batch.given - batch.trained)


@check("evaluation", EvalObservations, [NORM_STATS_MISSING])
def examine_observations(batch: EvalObservations, ledger: Ledger) -> None:
    if batch.trained is not None:
        _against_training(batch, batch.trained, ledger)
    elif batch.clues is not None:
        _against_clues(batch, batch.clues, ledger)


def _against_training(batch: EvalObservations, trained: Array, ledger: Ledger) -> None:
    wrong = np.nan_to_num(shifts(batch)).mean(axis=0).max(initial=0) > MAX_MEAN_SHIFT
    if wrong and batch.other_wrappers and not batch.normalised and _size(batch.given) <= _size(trained):
        return ledger.skip([NORM_STATS_MISSING], "a wrapper of the evaluation env seems to normalise in its own way")
    ledger.examined(NORM_STATS_MISSING, len(trained))
    if not wrong:
        return None
    summary = f"the policy learned on normalised observations, and gets {_what_it_gets(batch)},"
    if np.array_equal(trained, batch.raw):
        summary = "the policy learned on raw observations, and gets normalised ones,"
    rows = np.flatnonzero(shifts(batch).max(axis=1) > MAX_MEAN_SHIFT)
    columns = {"env gave": batch.raw, "training": trained, "now": batch.given}
    evidence = pd.DataFrame({name: map(brief, array[rows]) for name, array in columns.items()})
    details = {"env gave": evidence["env gave"][0], "training": f"would show {evidence.training[0]}"}
    fault = _for_normaliser(NORM_STATS_MISSING, batch.per_env)
    return ledger.found(fault, Sighting(summary, len(rows), {**details, "now": evidence.now[0]}, evidence))


def _what_it_gets(batch: EvalObservations, noun: str = "ones") -> str:
    if not batch.normalised:
        return f"raw {noun}"
    return f"{noun} normalised with {'new' if batch.fresh else 'other'} statistics"


def _size(observations: Array) -> float:
    """How unlike standardised numbers these are."""
    with np.errstate(all="ignore"):
        return float(np.abs(np.log(np.square(observations).mean(axis=0) + 1e-3)).mean())


def _against_clues(batch: EvalObservations, clues: TrainingClues, ledger: Ledger) -> None:
    verdict = _verdict(batch, clues)
    if verdict == "unknown":
        return ledger.skip([NORM_STATS_MISSING], UNKNOWN)
    ledger.examined(NORM_STATS_MISSING, len(batch.given))
    if verdict == "right":
        if batch.normalised:
            ledger.remarks.append(
                "Without the training env, rldiag can't tell that the statistics are this very model's"
            )
        return None
    details = {"now": brief(batch.given[0])}
    if clues.last_seen is not None:
        details = {"training": f"last showed {brief(clues.last_seen[0])}", **details}
    summary = f"the model trained under VecNormalize, and the policy gets {_what_it_gets(batch, 'observations')}"
    if batch.per_env:
        summary = "the policy gets observations normalised with new statistics"
    elif clues.had_normaliser is False:
        summary = "the model trained without VecNormalize, and the policy gets normalised observations"
    if verdict != "error":
        details["unsure"] = SUSPECTED.format("" if batch.normalised else ": it may have normalised only its rewards")
    evidence = pd.DataFrame({"now": map(brief, batch.given)})
    fault = replace(_for_normaliser(NORM_STATS_MISSING, batch.per_env), severity=verdict)
    return ledger.found(fault, Sighting(summary, len(evidence), details, evidence))


def _verdict(batch: EvalObservations, clues: TrainingClues) -> Severity | Literal["right", "unknown"]:
    if batch.normalised and batch.per_env:
        return "warning" if batch.fresh else "unknown"  # A model shows only whether it had a VecNormalize.
    if batch.normalised:
        if clues.had_normaliser is False or (batch.fresh and clues.had_normaliser):
            return "error"
        return "warning" if batch.fresh else "right"
    if clues.had_normaliser is False:
        return "unknown" if batch.other_wrappers or _beyond(clues.last_seen, batch.raw) else "right"
    if batch.other_wrappers and _beyond(clues.last_raw, batch.raw):
        return "unknown"  # These don't look like the raw observations of its training.
    if clues.outside_space:
        return "error"
    if not clues.had_normaliser:
        return "unknown"
    return "warning" if clues.last_seen is None or _beyond(clues.last_seen, batch.raw) else "note"


def _beyond(observations: Array | None, others: Array) -> bool:
    """Whether (N, D) observations lie further outside the range of (B, D) others than that range is wide."""
    low, high = others.min(axis=0), others.max(axis=0)
    return observations is not None and bool(((observations < 2 * low - high) | (observations > 2 * high - low)).any())


def _for_normaliser(fault: Fault, per_env: bool) -> Fault:
    return replace(fault, fix=PER_ENV_FIXES[fault.code]) if per_env else fault


@check("evaluation", StatisticsCount, [NORM_STATS_UPDATE_IN_EVAL])
def examine_statistics(count: StatisticsCount, ledger: Ledger) -> None:
    fault, before, after = _for_normaliser(NORM_STATS_UPDATE_IN_EVAL, count.per_env), count.before, count.after
    ledger.examined(fault, 1)
    if after != before and not ledger.count_if_well_known(fault, 1):
        where = f"training step {count.step:,}, when their count went from {before:,.0f} to {after:,.0f}"
        evidence = pd.DataFrame([{"step": count.step, "count_before": before, "count_after": after}])
        summary = "evaluation changes the normalisation statistics"
        ledger.found(fault, Sighting(summary, 1, {"first at": where}, evidence))


@check("evaluation", MaskUse, [MASK_LOST_IN_EVAL])
def examine_mask(use: MaskUse, ledger: Ledger) -> None:
    ledger.examined(MASK_LOST_IN_EVAL, 1)
    if use.masked or ledger.count_if_well_known(MASK_LOST_IN_EVAL, 1):
        return
    how, fault = "trained with action masks", MASK_LOST_IN_EVAL
    if not use.trained_masked:
        how = "takes action masks, which its env offers,"
        fault = replace(fault, severity="warning", unless="it trained with use_masking=False, which it doesn't show")
    details, evidence = {"first at": f"training step {use.step:,}"}, pd.DataFrame([{"step": use.step, "masked": False}])
    ledger.found(fault, Sighting(f"the policy {how} and predicts without them", 1, details, evidence))


@check("evaluation", ActionModes, [EVAL_ACTION_MODE], takes="all")
def examine_modes(tallies: Sequence[ActionModes], ledger: Ledger) -> None:
    (modes,) = tallies
    ledger.examined(EVAL_ACTION_MODE, modes.steps)
    if modes.deterministic:
        # Beside another fault of the evaluation, no gap between scores is known to be the actions' doing.
        is_confounded = any(code in CHANGE_THE_SCORE for code in ledger.sightings)
        rows = [(how, *score) for how, score in modes.scores.items() if not is_confounded]
        scores = "; ".join(f"{brief(mean)} {how} ({counted(number, 'episodes')})" for how, mean, number in rows)
        evidence = pd.DataFrame(rows, columns=["actions", "mean_return", "episodes"])
        evidence = evidence if rows else pd.DataFrame([{"steps": modes.steps, "deterministic": modes.deterministic}])
        summary, details = "training samples its actions, and evaluation is deterministic", {"scores": scores}
        ledger.found(
            EVAL_ACTION_MODE,
            Sighting(summary, modes.deterministic, details if rows else {}, evidence, (), modes.location),
        )


@check("evaluation", EnvPair, [EVAL_SHARES_TRAIN_ENV])
def examine_sharing(pair: EnvPair, ledger: Ledger) -> None:
    """Whether training will go on afterwards isn't known, so this is a warning."""
    fault = replace(EVAL_SHARES_TRAIN_ENV, severity="warning", unit="evaluations", unless="training is over")
    ledger.examined(fault, 1)
    if pair.shared:
        summary = "eval_env is the training env, or is built on it, which spoils any training that goes on after it,"
        ledger.found(fault, Sighting(summary, 1, {}, pd.DataFrame([{"shared": True}])))
