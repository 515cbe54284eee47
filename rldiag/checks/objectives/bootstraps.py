"""Is the next value the one that a good policy would get?"""

from collections.abc import Sequence
from dataclasses import replace

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger
from rldiag.checks.objectives.shared import NOTEBOOK, blame_gaps, minimises_a_cost, report
from rldiag.evidence.objectives import ActorObjective, NextValue, TwinUse
from rldiag.findings import Fault

BOOTSTRAP_WRONG = Fault(
    "bootstrap-wrong",
    "error",
    "targets",
    harm="The values are those of another policy than the one that is wanted, or their errors pile up.",
    fix="take the best action's value, with .max(dim=1).values, and the lesser of two critics, row by row",
    unless="",
    notebook=NOTEBOOK,
    within="in",
    fix_in_jax="take the best action's value, with .max(axis=-1), and the lesser of two critics, row by row",
)
OF_THE_TARGET = ("formula-mismatch", "unexplained-mismatch", "input-mismatch")
NO_VALUE = replace(BOOTSTRAP_WRONG, spoils=OF_THE_TARGET)
# Beside such a target, the greedy action seems to be the wrong one too.
WORST_ACTION = replace(BOOTSTRAP_WRONG, spoils=("exploration-wrong",))
GREATER_TWIN = replace(
    BOOTSTRAP_WRONG,
    fix="take torch.min of the two critics",
    fix_in_jax="take jnp.minimum of the two critics",
    unless="you want optimistic values on purpose",
)
SAME_TWIN = replace(BOOTSTRAP_WRONG, unit="uses of two critics", fix="pass one output of each critic to torch.min")
NOT_TRACED = "no target was seen to be computed from a network's values, in torch or JAX"


@check("targets", NextValue, {BOOTSTRAP_WRONG: NOT_TRACED}, takes="all")
def examine_next_values(readings: Sequence[NextValue], ledger: Ledger) -> None:
    """Judge the bootstraps at the end, when it is known whether the rewards are negated."""
    for reading in readings:
        _examine_next_value(reading, ledger)
    blame_gaps(ledger)


def _examine_next_value(reading: NextValue, ledger: Ledger) -> None:
    """Report a bootstrap of the worst action, of the greater critic, or of the whole batch."""
    is_cost = minimises_a_cost(ledger)
    # With values that are all from one player's view, the least is the best on the other's turns.
    is_minimax = (ledger.players == 2 or ledger.game.shows_turns) and len(ledger.next_choices) > 1
    # An action that was chosen outside torch can't be followed, and may be the worst.
    ledger.examined(BOOTSTRAP_WRONG, not is_cost and reading.action_choice != "fixed")
    if not reading.critics:
        made_of = "is the index of an action, and not its value" if reading.is_index else "has no critic's value in it"
        report(ledger, NO_VALUE, reading, f"the bootstrap {made_of},")
    elif reading.is_shared_by_rows:
        proof = "when each row's next values are moved differently, all the targets move alike"
        summary = "the next values are reduced over the batch, so every row gets the same bootstrap,"
        report(ledger, NO_VALUE, reading, summary, proof=proof)
    elif reading.action_choice in ("least", "mostly lesser") and not (is_cost or is_minimax):
        proof = "when the next values are varied, the target follows the lowest in each row"
        report(ledger, WORST_ACTION, reading, "the bootstrap is the worst action's value", proof=proof)
    elif reading.critic_choice == "greatest" and not is_cost:
        proof = "when the critics' values are varied, the target follows the highest in each row"
        report(ledger, GREATER_TWIN, reading, "the bootstrap is the greater of the critics' values", proof=proof)


@check("update", ActorObjective, {BOOTSTRAP_WRONG: NOT_TRACED})
def examine_actors_critic(reading: ActorObjective, ledger: Ledger) -> None:
    """Report an actor that climbs whichever critic is the more hopeful."""
    climbs = (reading.pushes * reading.step_sign > 0).any()
    if climbs and reading.critic_choice == "greatest":
        fault = replace(GREATER_TWIN, unit="losses")
        ledger.examined(fault, 1)
        report(ledger, fault, reading, "the actor maximises the greater of its critics' values")


@check("update", TwinUse, {BOOTSTRAP_WRONG: NOT_TRACED}, takes="all")
def examine_twins(uses: Sequence[TwinUse], ledger: Ledger) -> None:
    """Report a line that always takes the lesser of a critic and itself. A random pair may be that by chance."""
    if ledger.has_found(BOOTSTRAP_WRONG):
        return
    ledger.examined(SAME_TWIN, len(uses))
    for use in uses:
        alike = [other for other in uses if (other.location, other.is_for_actor) == (use.location, use.is_for_actor)]
        if all(other.is_one_critic for other in alike) and use.is_for_actor:
            ledger.remark(
                f"At {use.location}, both inputs of the min come from one critic, so the actor learns from that one "
                "alone"
            )
        elif all(other.is_one_critic for other in alike):
            report(ledger, SAME_TWIN, use, "both inputs of the min come from one critic, so its twin plays no part,")
