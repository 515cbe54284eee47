"""Does each term have a path to the network that it should train, and was each trained policy's loss read?"""

from collections.abc import Sequence
from dataclasses import replace

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger
from rldiag.checks.objectives.shared import NOTEBOOK, blame_gaps, report
from rldiag.evidence.objectives import ActorObjective, LossPart, NextValue, ObjectiveCoverage, OtherTerm
from rldiag.findings import Fault

GRADIENT_BLOCKED = Fault(
    "gradient-blocked",
    "error",
    "losses",
    harm="A network that should learn from this term gets nothing from it.",
    fix="give the critic the policy's own action, from rsample(), and detach nothing between the policy and the loss",
    fix_in_jax="give the critic the policy's own action, computed inside the loss from the weights that are "
    "differentiated, with no stop_gradient between the two",
    unless="",
    notebook=NOTEBOOK,
    within="in",
    spoils=("parameters-not-trained", "target-network-stale"),
)
NO_REWARD = replace(
    GRADIENT_BLOCKED,
    unit="policies",
    fix="make the loss depend on the reward: multiply undetached log-probabilities by the advantages, maximise the "
    "critic's value of the policy's action, or fit Q-values to a target",
)
NEVER_FITTED = replace(GRADIENT_BLOCKED, unit="critics", fix="add the critic's squared error to a loss")
TWIN_UNFITTED = replace(GRADIENT_BLOCKED, fix="add each critic's own error to the loss")
BLOCKED_BY = {
    "stored action": "the critic values a stored action, so the actor gets no gradient from it,",
    "cut action": "the action reaches the critic without a gradient, as from sample() or detach(),",
    "cut value": "the critic's value enters the actor's loss without a gradient",
    "cut log-probability": "the entropy term enters the actor's loss without a gradient",
}
NO_PATH = "no policy loss was recognised"


@check("update", ActorObjective, {GRADIENT_BLOCKED: NO_PATH})
def examine_actor(reading: ActorObjective, ledger: Ledger) -> None:
    """Report a loss that would raise a critic's value of an action, if only its gradient reached the actor."""
    ledger.examined(GRADIENT_BLOCKED, 1)
    if reading.blocked_by is not None and (reading.pushes * (reading.step_sign or 1) > 0).any():
        report(ledger, GRADIENT_BLOCKED, reading, BLOCKED_BY[reading.blocked_by])


@check("update", NextValue, {GRADIENT_BLOCKED: NO_PATH}, takes="all")
def examine_twins(readings: Sequence[NextValue], ledger: Ledger) -> None:
    """Report a target that takes the least of more critics than any loss fits."""
    latest = readings[-1]
    if latest.critic_choice == "least" and latest.copies > 1 and latest.fitted:
        ledger.examined(GRADIENT_BLOCKED, 1)
        if latest.fitted < latest.copies:
            summary = f"the target takes the least of {latest.copies} critics, and only {latest.fitted} is ever fitted,"
            report(ledger, TWIN_UNFITTED, latest, summary)


@check("update", OtherTerm, [])
def list_other_term(term: OtherTerm, ledger: Ledger) -> None:
    """Mention a term that wasn't read. It blocks nothing."""
    ledger.remark(f"Not checked: an extra term of the policy's loss, at {term.location or 'the loss'}")


@check("update", ObjectiveCoverage, {GRADIENT_BLOCKED: NO_PATH}, takes="all")
def examine_coverage(windows: Sequence[ObjectiveCoverage], ledger: Ledger) -> None:
    """Forbid an OK while a trained policy's objective is unread. Any other unread network is only mentioned."""
    for network in windows[-1].networks:
        where = network.location or "a network"
        if network.role == "policy":
            ledger.examined(GRADIENT_BLOCKED, network.is_read or network.meets_no_data)
        if network.is_read:
            continue
        is_blocked = network.meets_no_data and "parameters-not-trained" not in ledger.codes_found
        if is_blocked and network.role == "critic":
            summary = "the advantages are made of a critic's values, and no loss fits those to a target,"
            report(ledger, NEVER_FITTED, LossPart(location=network.location), summary)
        elif is_blocked and network.role == "policy":
            summary = "no advantage, value or target gives the policy a gradient, so no reward trains it,"
            report(ledger, NO_REWARD, LossPart(location=network.location), summary)
        elif network.role == "other":
            ledger.remark(f"Not checked: the loss term that trains the output at {where}")
        else:
            why = network.why_unread or "no term was found that improves it"
            ledger.unread.append(f"the loss of the {network.role} at {where} couldn't be checked: {why}")
    blame_gaps(ledger)
    if ledger.unread and not ledger.codes_found:
        ledger.stage_rulings["update"] = ledger.unread[-1]
