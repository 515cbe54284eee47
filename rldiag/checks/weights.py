"""Do the weights that should move, move?"""

from dataclasses import replace

import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.updates import TargetNetwork, UnreadCopy, Weight, Weights
from rldiag.findings import Fault

PARAMETERS_NOT_TRAINED = Fault(
    "parameters-not-trained",
    "error",
    "weight tensors",
    harm="That part of the network stays as it was made, however long the run.",
    fix="make the optimiser from the parameters of the network that the loss uses, after all its layers exist, and "
    "call zero_grad(), backward() and step() in that order",
    fix_in_jax="keep what the update returns, and pass it to the next: state = state.apply_gradients(grads=grads)",
    unless="you froze those weights on purpose: then call requires_grad_(False) on them",
    notebook="10_the_update",
    within="for",
    spoils=("gradients-not-cleared", "target-network-stale", "target-update-wrong"),
)
OUTSIDE_THE_GRADIENT = replace(
    PARAMETERS_NOT_TRAINED,
    severity="warning",  # Random features are a method too.
    fix="in the update, run this network on the batch's observations outside torch.no_grad()",
    spoils=(),
)
TARGET_NETWORK_STALE = Fault(
    "target-network-stale",
    "warning",
    "target networks",
    harm="Every bootstrap comes from the initial random weights, so rewards never propagate back to earlier steps.",
    fix="copy the weights at an interval, as with target.load_state_dict(online.state_dict()), or use a soft update",
    fix_in_jax="replace the target's weights at an interval, with optax.incremental_update(weights, target, tau)",
    unless="it is updated by code that ran outside the watch",
    notebook="10_the_update",
    within="in",
)
INTERVAL_TO_COME = replace(
    TARGET_NETWORK_STALE, severity="note", fix="lower target_update_interval, or train longer", fix_in_jax=""
)
COPY_TO_COME = replace(
    TARGET_NETWORK_STALE, severity="note", fix="see that the copy is reached, or train for longer", fix_in_jax=""
)
TARGET_NETWORK_ALIASED = Fault(
    "target-network-aliased",
    "warning",
    "target networks",
    harm="The target moves with every step, so the network chases itself as if it had no target network.",
    fix="make the target a network of its own: target = copy.deepcopy(online)",
    unless="",
    notebook="10_the_update",
    within="in",
    # A library that freezes its target network, or blends into it, then does so to the online one.
    spoils=("target-network-stale", "target-update-wrong", "gradient-blocked"),
)
NEVER_READ = replace(
    TARGET_NETWORK_ALIASED,
    severity="note",  # To learn with no target network is an algorithm too.
    fix="compute the bootstrap with the target network",
    spoils=(),
)
MIN_GRADIENTS, MIN_STEPS, MIN_WRITES = 4, 32, 2
MIN_TWIN_UPDATES = 8  # Several target networks may take turns.
LONG_WAIT = 2000  # updates; in a shorter run, many sound programs haven't made their first copy yet
BY_ITSELF = "that is judged only in a program that ends by itself"


@check(
    "update", Weights, {PARAMETERS_NOT_TRAINED: "no weight has changed yet, but there were too few updates to judge by"}
)
def examine(run: Weights, ledger: Ledger) -> None:
    """Report weights that get gradients and never move, and weights that never get a gradient."""
    still = [weight for weight in run.weights if not (weight.changed or weight.stepped)]
    unmoved = [weight for weight in still if _should_move(weight)]
    starved: list[Weight] = []
    # The optimiser to blame is one that has nothing to do; or else the first.
    first_made = next((optimiser.location for optimiser in run.optimisers), None)
    blamed = next((optimiser.location for optimiser in run.optimisers if optimiser.is_redundant), first_made)
    for place, optimiser in enumerate(run.optimisers):
        own = [weight for weight in run.weights if weight.optimiser == place]
        waiting = [weight for weight in own if weight.is_policy_head and not weight.gradients and weight in still]
        if own and optimiser.traced_steps >= MIN_GRADIENTS and not any(weight.stepped for weight in own):
            blamed = optimiser.location
            starved += own if all(weight in still for weight in own) else []
        elif optimiser.steps >= MIN_STEPS:  # A policy may wait while its critic warms up, and an encoder for good.
            starved += waiting
        elif waiting and optimiser.traced_steps >= MIN_GRADIENTS:
            ledger.unread.append(
                f"the policy's last layer has had no gradient yet, in {optimiser.steps} optimiser steps"
            )
    if len(still) < len(run.weights) or unmoved or starved:
        judged = [weight for weight in run.weights if weight.chooses or weight.optimiser is not None]
        ledger.examined(PARAMETERS_NOT_TRAINED, len(judged))
    if unmoved:
        if unmoved[0].optimiser is not None:
            cause = "their gradients are cleared between backward() and step()"
        elif unmoved[0].idle_optimiser is not None:
            cause, blamed = "the optimiser that holds them never steps", unmoved[0].idle_optimiser
        elif run.is_functional:
            cause = "every loss is given the same weights as the first"
        else:
            cause = "they aren't in any optimiser that steps"
        _enter(ledger, "weights get gradients, but are never updated,", unmoved, cause, blamed)
    elif starved:
        cause = (
            "no loss depends on them; backward() may be missing, their output may be detached, or the loss may use a "
            "copy of the network"
        )
        _enter(ledger, "weights that an optimiser holds never get a gradient,", starved, cause, blamed)
    elif cut_off := [weight for weight in still if _is_outside_the_gradient(weight, run)]:
        summary = "weights that an optimiser holds run with gradients off, and stay as they were initialised,"
        cause = "the loss takes their output from under no_grad, and no other loss trains them"
        _enter(ledger, summary, cut_off, cause, cut_off[0].ran_without_gradient_at, OUTSIDE_THE_GRADIENT)


def _is_outside_the_gradient(weight: Weight, run: Weights) -> bool:
    is_overdue = weight.optimiser is not None and run.optimisers[weight.optimiser].steps >= MIN_STEPS
    return is_overdue and weight.ran_without_gradient_at is not None


def _should_move(weight: Weight) -> bool:
    """A frozen copy of a trained network may pass gradients on to another, as TD7's encoder does."""
    is_frozen_copy = weight.is_copy and not weight.is_fitted
    is_used = weight.chooses and weight.gradients >= MIN_GRADIENTS and not is_frozen_copy
    return is_used or weight.idle_losses >= MIN_GRADIENTS


def _enter(
    ledger: Ledger,
    summary: str,
    weights: list[Weight],
    cause: str,
    location: str | None,
    fault: Fault = PARAMETERS_NOT_TRAINED,
) -> None:
    first = weights[0]
    details = {"first": first.name + (f", used at {first.location}" if first.location else ""), "cause": cause}
    rows = [{"weights": one.name, "used_at": one.location, "losses_with_a_gradient": one.gradients} for one in weights]
    sighting = Sighting(summary, len(weights), details, pd.DataFrame(rows), location=location or first.location)
    ledger.found(fault, sighting)


@check("update", TargetNetwork, [TARGET_NETWORK_STALE, TARGET_NETWORK_ALIASED])
def examine_target(network: TargetNetwork, ledger: Ledger) -> None:
    """Report a target network that never changes, or that is the online network under another name."""
    evidence = pd.DataFrame([{"called_at": network.location, "updates": network.updates, "changed": network.changed}])
    ledger.examined(TARGET_NETWORK_ALIASED, network.changed or not network.is_online)
    if network.copied_onto_itself is not None:
        details = {"proof": "the weights that are written, and those that they are written from, are the same memory"}
        summary = "the target network is the online network under another name, so it is updated from itself,"
        ledger.found(
            TARGET_NETWORK_ALIASED, Sighting(summary, 1, details, evidence, location=network.copied_onto_itself)
        )
    elif network.unread_copy is not None and network.unread_copy.writes >= MIN_WRITES:
        _report_unread_copy(network, network.unread_copy, evidence, ledger)
    if network.is_online:
        ledger.skip([TARGET_NETWORK_STALE], "the bootstraps come from the network that is being fitted", applies=False)
    elif network.changed:
        ledger.examined(TARGET_NETWORK_STALE, 1)
    elif not network.finished:
        ledger.skip([TARGET_NETWORK_STALE], f"the target network hasn't changed yet, but {BY_ITSELF}")
    else:
        _judge_unchanged(network, evidence, ledger)


def _report_unread_copy(network: TargetNetwork, copy: UnreadCopy, evidence: pd.DataFrame, ledger: Ledger) -> None:
    """A slow copy of a critic is of use only in targets. Any other copy may be kept for evaluating or saving."""
    where = f" at {copy.location}" if copy.location else ""
    if network.may_act or not copy.is_blend:
        ledger.remark(f"The bootstraps come from the online network, and not from the copy of it that is made{where}")
        return
    details = {"proof": f"a target network is soft-updated{where}, and was never seen to be used"}
    summary = "the bootstraps come from the online network, while the target network goes unused,"
    ledger.found(NEVER_READ, Sighting(summary, 1, details, evidence))


def _judge_unchanged(network: TargetNetwork, evidence: pd.DataFrame, ledger: Ledger) -> None:
    """A target network that never changed is a fault only if no copy was still to come."""
    if network.twin_updates >= MIN_TWIN_UPDATES:
        fault, cause = TARGET_NETWORK_STALE, "its twin is updated again and again, so the update leaves this one out"
    elif network.interval_to_come:
        fault, cause = (
            INTERVAL_TO_COME,
            f"the run ended before its interval of {network.interval_to_come:,} was reached",
        )
    elif network.copy_to_come:
        fault, cause = COPY_TO_COME, network.copy_to_come
    else:
        fault, cause = TARGET_NETWORK_STALE, "no line in the program would update it later"
    if network.updates < LONG_WAIT and network.twin_updates < MIN_TWIN_UPDATES:
        why = f"{network.updates:,} updates are too few to judge by" + f": {cause}" * (fault.severity == "note")
        ledger.skip([TARGET_NETWORK_STALE], f"the target network hasn't changed yet, but {why}")
        return
    details = {"proof": f"its last layer is the same, bit for bit, after {network.updates:,} updates", "cause": cause}
    ledger.examined(fault, 1)
    ledger.found(fault, Sighting("the target network never changed", 1, details, evidence))
