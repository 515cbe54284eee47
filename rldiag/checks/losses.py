"""Does a loss have the form that was meant, and does its gradient go only where it should?"""

import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import brief
from rldiag.evidence.updates import Accumulation, Logits, Loss, TargetGradient, Weights
from rldiag.findings import Fault, counted

LOSS_BROADCAST = Fault(
    "loss-broadcast",
    "error",
    "losses",
    harm="Each output is fitted to every row's number, so the network learns only their mean.",
    fix="give both sides one shape, such as (B,): add .squeeze(-1) to the one of shape (B, 1)",
    unless="you compare all pairs of rows on purpose",
    notebook="10_the_update",
    within="in",
)
TARGET_NOT_DETACHED = Fault(
    "target-not-detached",
    "warning",
    "loss terms",
    harm="The loss falls by moving the target too, so values spread backwards in time and can settle on wrong ones.",
    fix="compute the target under torch.no_grad(), or use target.detach() and advantage.detach() in the loss",
    fix_in_jax="compute the target and the advantage outside the loss, or wrap them in jax.lax.stop_gradient",
    unless="you use residual gradients on purpose",
    notebook="10_the_update",
    within="in",
)
GRADIENTS_NOT_CLEARED = Fault(
    "gradients-not-cleared",
    "error",
    "optimiser steps",
    harm="Each step follows the sum of all gradients so far, and goes on long after the error has changed sign.",
    fix="call optimiser.zero_grad() before each backward()",
    unless="",
    notebook="10_the_update",
)
DOUBLE_SOFTMAX = Fault(
    "double-softmax",
    "warning",
    "uses of logits",
    harm="No action can become more than e times as likely as another, so the policy never gets sure of anything.",
    fix="take the first softmax out, or pass its output as Categorical(probs=...)",
    unless="you bound the logits that way on purpose",
    notebook="10_the_update",
)
MAX_UNCOMPARED_STEPS = 1  # An optimiser's first step has none before it.
OPERATIONS = {"sub": "a difference", "rsub": "a difference", "add": "a sum", "mul": "a product", "div": "a quotient"}


@check("update", Loss, {LOSS_BROADCAST: "no loss had a batch of several rows"})
def examine_form(loss: Loss, ledger: Ledger) -> None:
    """Report a loss in which broadcasting pairs each row of the batch with every other."""
    ledger.examined(LOSS_BROADCAST, loss.rows > 1 or loss.crossing is not None)
    if loss.harmless is not None:
        first, second, result = loss.harmless.shapes
        # One remark for a line, whatever the sizes of its batches.
        opening = f"At {loss.harmless.location or 'a loss'}, terms"
        ledger.remark(
            f"{opening} of shapes {first} and {second} are added into {result}. "
            "That is then only averaged, so the loss is the same as with one shape",
            opening,
        )
    if (crossing := loss.crossing) is None or ledger.count_if_well_known(LOSS_BROADCAST, 1):
        return
    first, second, result = crossing.shapes
    operation = OPERATIONS.get(crossing.operation, crossing.operation)
    details = {
        "first at": f"{ledger.clock} {loss.step:,}",
        "shapes": f"{operation} of {first} and {second} gives {result}",
    }
    evidence = pd.DataFrame([{"step": loss.step, "left": str(first), "right": str(second), "result": str(result)}])
    summary = f"shape {first} is broadcast against {second}, so each row of the batch is paired with every other,"
    ledger.found(LOSS_BROADCAST, Sighting(summary, 1, details, evidence, location=crossing.location))


@check("update", TargetGradient, [TARGET_NOT_DETACHED])
def examine_target(term: TargetGradient, ledger: Ledger) -> None:
    """Report a target or an advantage whose gradient moves weights."""
    ledger.examined(TARGET_NOT_DETACHED, 1)
    if term.moves_weights and not ledger.count_if_well_known(TARGET_NOT_DETACHED, 1):
        summary = f"the {term.role} isn't detached, so the optimiser trains the network through it,"
        details = {
            "proof": f"the {term.role} requires a gradient, and nothing cleared that before the optimiser's step"
        }
        ledger.found(
            TARGET_NOT_DETACHED, Sighting(summary, 1, details, pd.DataFrame([{"step": term.step, "term": term.role}]))
        )


@check("update", Accumulation, [GRADIENTS_NOT_CLEARED])
def examine_gradients(step: Accumulation, ledger: Ledger) -> None:
    """Report an optimiser step that uses the last step's gradient again."""
    ledger.examined(GRADIENTS_NOT_CLEARED, 1)
    if step.carried and not ledger.count_if_well_known(GRADIENTS_NOT_CLEARED, 1):
        backward = f"the backward pass at {step.backward_at}" if step.backward_at else "the backward pass"
        proof = (
            f"{backward} added to what the last step had used, in {step.carried} of {counted(step.weights, 'tensors')}"
        )
        evidence = pd.DataFrame([{"step": step.step, "tensors": step.weights, "carried": step.carried}])
        details = {"first at": f"{ledger.clock} {step.step:,}", "proof": proof}
        summary = "the gradient isn't zeroed, so it is added to that of the previous step,"
        ledger.found(GRADIENTS_NOT_CLEARED, Sighting(summary, 1, details, evidence, location=step.backward_at))


@check("update", Weights, [GRADIENTS_NOT_CLEARED])
def examine_optimisers(run: Weights, ledger: Ledger) -> None:
    """Keep one optimiser's cleared gradients from passing for those of another, whose steps weren't compared."""
    if run.is_functional:
        ledger.skip([GRADIENTS_NOT_CLEARED], "JAX keeps no gradient from one loss to the next", applies=False)
    for optimiser in run.optimisers:
        if optimiser.steps > MAX_UNCOMPARED_STEPS and not optimiser.compared_steps:
            if not ledger.has_found(GRADIENTS_NOT_CLEARED):
                ledger.void_chances(GRADIENTS_NOT_CLEARED)
            made = f"the optimiser made at {optimiser.location}" if optimiser.location else "one optimiser"
            ledger.skip([GRADIENTS_NOT_CLEARED], f"no two consecutive steps of {made} were checked")


@check("update", Logits, [DOUBLE_SOFTMAX])
def examine_logits(logits: Logits, ledger: Ledger) -> None:
    """Report probabilities that are used as logits."""
    ledger.examined(DOUBLE_SOFTMAX, 1)
    if logits.made_by_softmax and not ledger.count_if_well_known(DOUBLE_SOFTMAX, 1):
        where = f" at {logits.used_at}" if logits.used_at else ""
        details = {"proof": f"the probabilities {brief(logits.sample)} are normalised again{where}"}
        evidence = pd.DataFrame([{"step": logits.step, "logits": brief(logits.sample), "used_at": logits.used_at}])
        ledger.found(DOUBLE_SOFTMAX, Sighting("the output of a softmax is used as logits", 1, details, evidence))
