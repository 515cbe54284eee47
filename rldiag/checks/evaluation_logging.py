"""Was each evaluation written, and at the step at which it ran?"""

from collections.abc import Sequence
from dataclasses import asdict

import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import brief
from rldiag.evidence.logged import EvaluationLog, LoggedEvaluation
from rldiag.findings import Fault, counted

_DUMP = (
    "right after recording an evaluation, add logger.record('time/total_timesteps', num_timesteps, "
    "exclude='tensorboard'); logger.dump(num_timesteps)"
)
EVAL_STEP_DRIFT = Fault(
    "eval-step-drift",
    "warning",
    "written evaluations",
    harm="The curve credits a score to a later policy than the one that earned it, and runs stop lining up.",
    fix=_DUMP,
    unless="you plot evaluations against another axis than training steps on purpose",
    notebook="02_eval_step_drift",
)
EVAL_NOT_LOGGED = Fault(
    "eval-not-logged",
    "warning",
    "evaluations",
    harm="Results are missing from the curve, and the last, often the best, is the first to go.",
    fix=_DUMP,
    unless="",
    notebook="02_eval_step_drift",
)
FAULTS = [EVAL_STEP_DRIFT, EVAL_NOT_LOGGED]


@check("logging", EvaluationLog, FAULTS, takes="all")
def examine_log(logs: Sequence[EvaluationLog], ledger: Ledger) -> None:
    examine(logs[0].evaluations(), ledger)


def examine(evaluations: Sequence[LoggedEvaluation], ledger: Ledger) -> None:
    written = [evaluation for evaluation in evaluations if evaluation.written_step is not None]
    lost = [evaluation for evaluation in evaluations if evaluation.fate != "written"]
    moved = [evaluation for evaluation in written if evaluation.written_step != evaluation.step]
    if not evaluations:
        return
    ledger.examined(EVAL_STEP_DRIFT, len(written))
    ledger.examined(EVAL_NOT_LOGGED, len(evaluations))
    ledger.seen.setdefault("evaluations", len(evaluations))
    ledger.skip([EVAL_STEP_DRIFT], "no evaluation was written with a step")
    if moved:
        ledger.found(EVAL_STEP_DRIFT, moved_sighting(moved))
    if lost:
        ledger.found(EVAL_NOT_LOGGED, _lost(lost))


def moved_sighting(moved: list[LoggedEvaluation]) -> Sighting:
    evidence = _table(moved)
    evidence["drift"] = drift = evidence.written_step - evidence.step
    first = moved[0]
    late = bool((drift > 0).all())
    summary = f"the result is logged at {'a later' if late else 'another'} step than the evaluation ran"
    details = {
        "first at": _place(first),
        "logged": f"at step {first.written_step:,}",
        "effect": f"points sit up to {counted(drift.abs().max(), 'steps')} {'too far right' if late else 'off'}",
    }
    return Sighting(summary, len(moved), details, evidence, location=first.location)


def _lost(lost: list[LoggedEvaluation]) -> Sighting:
    first = lost[0]
    overwritten = sum(evaluation.fate == "overwritten" for evaluation in lost)
    fates = [f"{overwritten:,} overwritten by a later evaluation"] if overwritten else []
    if unwritten := [evaluation for evaluation in lost if evaluation.fate == "never written"]:
        last = unwritten[-1]
        fates.append(f"{len(unwritten):,} never written, the last being {brief(last.value)} at step {last.step:,}")
    details = {
        "first at": _place(first),
        "effect": "; ".join(fates),
    }
    return Sighting("the result never reaches the log", len(lost), details, _table(lost), location=first.location)


def _place(evaluation: LoggedEvaluation) -> str:
    run = f" of {evaluation.run}" if evaluation.run else ""
    return f"step {evaluation.step:,}{run}, where {evaluation.key} was {brief(evaluation.value)}"


def _table(evaluations: list[LoggedEvaluation]) -> pd.DataFrame:
    table = pd.DataFrame(map(asdict, evaluations)).rename(columns={"index": "evaluation"})
    return table.astype({"written_step": "Int64"}).drop(columns=["location", *([] if evaluations[0].run else ["run"])])
