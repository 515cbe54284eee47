"""Is the ratio the new probability over the old, and does the clip stop the gradient on the right side of it?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger
from rldiag.checks.objectives.equations import spans_in_words
from rldiag.checks.objectives.shared import NOTEBOOK, report
from rldiag.evidence.arrays import brief
from rldiag.evidence.completions import FirstRatio
from rldiag.evidence.objectives import LaterRatio, PolicyGradient
from rldiag.findings import Fault
from rldiag.infer.surrogates import Sweep

RATIO_WRONG = Fault(
    "ratio-wrong",
    "error",
    "losses",
    harm="The update is weighted, and clipped, by a number that doesn't say how far the policy has moved.",
    fix="compute ratio = (new_log_prob - old_log_prob).exp(), with the old one stored as the action was taken",
    unless="",
    notebook=NOTEBOOK,
    within="in",
    spoils=("clip-wrong", "objective-reversed", "entropy-reversed"),
    fix_in_jax="compute ratio = jnp.exp(new_log_prob - old_log_prob), with the old one stored as the action was taken",
)
OLD_RECOMPUTED = replace(
    RATIO_WRONG, fix="compute the old log-probabilities once, before the first step of the update", spoils=()
)
CLIP_WRONG = Fault(
    "clip-wrong",
    "error",
    "losses",
    harm="The policy may run away from the data, or can't undo a step that went the wrong way.",
    fix="maximise torch.min(ratio * advantage, ratio.clamp(1 - eps, 1 + eps) * advantage)",
    fix_in_jax="maximise jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - eps, 1 + eps) * advantage)",
    unless="",
    notebook=NOTEBOOK,
    within="in",
)
NO_RATIO = "no loss had a ratio of probabilities"
NO_CHANGE = 1e-5  # of a ratio
# The gradient must reach a good action from this ratio up to 1, and a bad one from 1 up to this, or to just past the
# good ones' limit. A dual clip, or a clamp against overflow, lies beyond.
LOWEST, HIGHEST, PAST_THE_EDGE = 0.5, 1.5, 0.02
SAME_SLOPE, MIN_FIRST_ERROR = 0.05, 0.01  # of a ratio's logarithm
AT_ONE = 2e-3  # a clip of no width on one side has its edge here


def _ratio_fault(reading: PolicyGradient) -> str | None:
    """Say how the ratio isn't the new probability over the old."""
    if reading.log_ratios is None:
        return None
    if reading.ratio_slope < 0:
        return "the ratio is the old probability over the new"
    if reading.is_product_of_probabilities:
        return "the ratio is the new probability times the old"
    if reading.is_bare_probability and reading.clip_at is not None:
        return "the ratio is the new probability, and isn't divided by the old"
    return None


def _stops_wrongly(sweep: Sweep) -> bool:
    ratios, upper = sweep.reading.ratios, sweep.span(1)[1]
    below = (ratios >= LOWEST) & (ratios < 1 - AT_ONE)
    above = (ratios > 1 + AT_ONE) & (ratios <= (HIGHEST if upper is None else max(upper, 1) + PAST_THE_EDGE))
    above |= ratios == ratios[ratios > 1 + AT_ONE][0] if upper is None or upper <= 1 + AT_ONE else False
    return bool((sweep.flows(1)[below] < 1).any() or (sweep.flows(-1)[above] < 1).any())


@check("update", PolicyGradient, {RATIO_WRONG: NO_RATIO, CLIP_WRONG: NO_RATIO})
def examine_surrogate(reading: PolicyGradient, ledger: Ledger) -> None:
    """Report a ratio that is no ratio, and a gradient that stops where it should flow."""
    sweep, has_ratio = Sweep(reading), reading.log_ratios is not None
    if not has_ratio and reading.clip_at is None:
        return ledger.skip([RATIO_WRONG, CLIP_WRONG], NO_RATIO, applies=False)
    ledger.examined(RATIO_WRONG, has_ratio)
    if summary := _ratio_fault(reading):
        assert reading.log_ratios is not None
        first = f"a probability of {brief(np.exp(reading.log_probs[0]))} gives {brief(np.exp(reading.log_ratios[0]))}"
        return report(ledger, RATIO_WRONG, reading, summary, reading.ratio_at, row=first)
    # With no ratio to steer by, only a policy that hasn't moved yet is known to be at 1.
    is_known = sweep.factor_sign or reading.other_factors is not None  # One branch may take every row.
    if sweep.direction < 0 or not is_known or not (has_ratio or reading.is_fresh):
        return None
    ledger.examined(CLIP_WRONG, 1)
    expected = "up to 1 + ε where A > 0, and from 1 − ε where A < 0"
    details = {"found": f"the gradient flows {spans_in_words(sweep)}", "expected": expected}
    if reading.other_factors is not None:
        row = f"{brief(reading.factors[0])} in one, and {brief(reading.other_factors[0])} in the other"
        summary = "the clipped and the unclipped ratio are multiplied by different advantages"
        report(ledger, CLIP_WRONG, reading, summary, reading.clip_at, row=row)
    elif _stops_wrongly(sweep) and has_ratio:
        summary = "the gradient stops on the wrong side of the ratio"
        report(ledger, CLIP_WRONG, reading, summary, reading.clip_at, **details)
    elif _stops_wrongly(sweep):
        summary = "a difference of log-probabilities is clipped as if it were a ratio"
        report(ledger, RATIO_WRONG, reading, summary, reading.clip_at, **details)
    return None


@check("update", PolicyGradient, {CLIP_WRONG: NO_RATIO}, takes="all")
def examine_width(readings: Sequence[PolicyGradient], ledger: Ledger) -> None:
    """Report a clip that has no width in any update. A scheduled one may well reach 0 in the last."""
    sweeps = [Sweep(reading) for reading in readings if reading.log_ratios is not None]
    tried = [(sweep, sign) for sweep in sweeps for sign in (1, -1) if np.isfinite(sweep.flows(sign)).any()]
    edges = [sweep.span(sign)[sign > 0] for sweep, sign in tried]
    has_both_signs = len({sign for _, sign in tried}) == 2
    is_shut = has_both_signs and all(edge is not None and abs(edge - 1) <= AT_ONE for edge in edges)
    if is_shut and len({sweep.reading.step for sweep in sweeps}) > 1 and not ledger.has_found(CLIP_WRONG):
        summary = "the clip range is zero, so the gradient stops as soon as an action's probability has moved,"
        for sweep in sweeps:
            found = f"the gradient flows {spans_in_words(sweep)}"
            report(ledger, CLIP_WRONG, sweep.reading, summary, sweep.reading.clip_at, found=found)


@check("update", FirstRatio, {RATIO_WRONG: NO_RATIO})
def examine_first_ratio(reading: FirstRatio, ledger: Ledger) -> None:
    """Report a language model's ratio that isn't 1 before any step, or that doesn't move as a probability does."""
    slopes, lengths, (of_tokens, of_completions) = reading.slopes, reading.lengths, reading.drifts.T
    if ledger.has_found(RATIO_WRONG):
        return
    # It may be a token's, a completion's, or the geometric mean of a completion's.
    if not any(np.median(np.abs(slopes * count - 1)) < SAME_SLOPE for count in (1, lengths)):
        proof = f"when a token's log-probability rises by 1, the ratio's logarithm rises by {np.median(slopes):.2g}"
        report(ledger, RATIO_WRONG, reading, "the ratio isn't the new probability over the old", proof=proof)
    elif np.isfinite(reading.drifts).all():
        # The old probabilities may be the sampler's own, and then the ratio starts as an importance weight.
        starts = 0, of_tokens, of_completions, of_completions / lengths
        errors = [np.abs(reading.log_ratios - start) / np.sqrt(lengths) for start in starts]
        if min(map(np.median, errors)) > max(MIN_FIRST_ERROR, reading.rounding):
            proof = f"before any step it should be 1, and is {brief(np.exp(reading.log_ratios))}"
            summary = "the old probabilities aren't those that the tokens were sampled with,"
            report(ledger, RATIO_WRONG, reading, summary, proof=proof)


@check("update", LaterRatio, {RATIO_WRONG: NO_RATIO})
def examine_later_ratio(reading: LaterRatio, ledger: Ledger) -> None:
    """Report old probabilities that follow the weights, so that the ratio never leaves 1."""
    ledger.examined(RATIO_WRONG, 1)
    if reading.is_old_recomputed and reading.largest_change < NO_CHANGE:
        proof = "after a step of the policy, both come from its new weights, and every ratio is 1"
        summary = "the old log-probability is recomputed with the new one, so nothing is ever clipped,"
        report(ledger, OLD_RECOMPUTED, reading, summary, proof=proof)
