"""Does the update see the policy that acted, and move it the right way?"""

from collections.abc import Sequence

import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import Array, brief, brief_pair
from rldiag.evidence.rollout import ACROSS_BATCHES, WITHIN_A_BATCH, LogProbs, differ
from rldiag.evidence.updates import OptimiserStep
from rldiag.findings import Fault

ACTION_MISMATCH = Fault(
    "action-mismatch",
    "error",
    "steps",
    harm="The update credits an outcome to another action than the one that caused it, or weighs it wrongly.",
    fix="store the action as it was sampled, with its own log-probability, and clip or rescale only the env's copy",
    unless="",
    notebook="07_silent_today",
)
TRAIN_MODE_MISMATCH = Fault(
    "train-mode-mismatch",
    "warning",
    "actions",
    harm="The probability ratio isn't 1 even before the first update, so clipping and the KL limit act on noise.",
    fix="take dropout and batch norm out of the policy, or keep them in one mode for collecting and for training",
    unless="you want that noise, and have allowed for it in the ratio",
    notebook="07_silent_today",
    within="for",
)
LEARNING_RATE_NEGATIVE = Fault(
    "learning-rate-negative",
    "warning",
    "optimiser steps",
    harm="The last update climbs the loss, and that is the model that you save.",
    fix="clamp the schedule: lambda progress_remaining: max(progress_remaining, 0) * initial_rate",
    unless="",
    notebook="07_silent_today",
)


@check("storage", LogProbs, {ACTION_MISMATCH: "", TRAIN_MODE_MISMATCH: "the policy can't be asked in training mode"})
def examine_log_probs(probed: LogProbs, ledger: Ledger) -> None:
    ledger.examined(ACTION_MISMATCH, probed.comparable.sum() * probed.at_loss)
    wrong = probed.comparable & differ(probed.stored, probed.collecting, ACROSS_BATCHES)
    summary = "the stored action doesn't have the stored log-probability"
    _enter(ledger, ACTION_MISMATCH, summary, probed, wrong, stored=probed.stored, policy=probed.collecting)
    if probed.training is None:
        return
    ledger.examined(TRAIN_MODE_MISMATCH, len(probed.rows))
    wrong = differ(probed.collecting, probed.training, WITHIN_A_BATCH)
    summary = "before any update, training mode gives another log-probability"
    _enter(ledger, TRAIN_MODE_MISMATCH, summary, probed, wrong, acting=probed.collecting, training=probed.training)


@check("update", OptimiserStep, [LEARNING_RATE_NEGATIVE], takes="batches")
def examine_rates(steps: Sequence[OptimiserStep], ledger: Ledger) -> None:
    ledger.examined(LEARNING_RATE_NEGATIVE, len(steps))
    if negative := [step for step in steps if step.rate < 0]:
        first, ledger.location = negative[0], negative[0].location or ledger.location
        details = {"first at": f"step {first.step:,}, with a rate of {brief(first.rate)}"}
        evidence = pd.DataFrame([(step.step, step.rate) for step in negative], columns=["step", "learning_rate"])
        summary = "the learning rate is below zero"
        ledger.found(LEARNING_RATE_NEGATIVE, Sighting(summary, len(negative), details, evidence))


def _enter(ledger: Ledger, fault: Fault, summary: str, probed: LogProbs, wrong: Array, **pair: Array) -> None:
    if not wrong.any():
        return
    columns = {"env": probed.envs, "row": probed.rows, **pair}
    evidence = pd.DataFrame({"rollout": probed.rollout, **{name: column[wrong] for name, column in columns.items()}})
    first = int(wrong.argmax())
    details = {"first at": f"rollout {probed.rollout}, env {probed.envs[first]}, row {probed.rows[first]}"}
    if probed.at_loss:
        details["first at"], evidence = (
            f"update {probed.rollout}, row {probed.rows[first]} of its first batch",
            evidence.drop(columns="env"),
        )
    numbers = brief_pair(*(float(column[first]) for column in pair.values()))
    details |= {name: f"log-probability {number}" for name, number in zip(pair, numbers, strict=True)}
    ledger.found(fault, Sighting(summary, len(evidence), details, evidence))
