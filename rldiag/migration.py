"""Bring the content of a recording of an earlier format up to today's."""

from dataclasses import replace
from typing import Any

from rldiag.evidence import decisions, evaluation, targets  # noqa: F401 (their classes must be known before a file is read)
from rldiag.evidence.feed import STAGES, Stage
from rldiag.evidence.logged import EvaluationLog, Readings

# Format 1 has no stages. Any one of these codes shows that a stage was examined.
STAGE_CODES: dict[Stage, str] = {
    "env": "seeds-duplicated",
    "storage": "action-mismatch train-mode-mismatch",
    "targets": "unexplained-mismatch discount-mismatch last-value-stale boundary-ignored",
    "update": "learning-rate-negative autoreset-step-stored",
    "logging": "episodes-not-logged metric-overwritten metric-read-after-reset metric-step-drift eval-not-logged",
    "evaluation": "eval-action-mode eval-shares-train-env recurrent-batch-mismatch",
}
UNKNOWN = "the recording holds no check of it that had anything to examine"


def upgraded(version: int, content: dict[str, Any]) -> dict[str, Any]:
    return _from_format_1(content) if version == 1 else content


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """It has one learner, and a list for each kind of evidence."""
    outcome = content["outcome"]
    judged = {entry.code for entry in (*outcome.findings, *outcome.passed)}
    judged |= {"action-mismatch"} if content["transitions"] else set()
    missing = {stage: UNKNOWN for stage in STAGES if judged.isdisjoint(STAGE_CODES[stage].split())}
    reason = next((skip.reason for skip in outcome.skipped if skip.code == "dones-shifted"), "")
    hollow = outcome.seen.get("steps") and {"storage", "targets"} <= missing.keys()
    unverified = reason if hollow and "no rollout buffer" not in reason else ""
    outcome = replace(outcome, subject="a saved recording", not_examined=missing, unverified=unverified)
    evidence = [piece for kind in ("rollouts", "decisions", "values", "viewings") for piece in content.get(kind, ())]
    evidence += [replace(steps, by_content=bool(steps.unread)) for steps in content["transitions"]]
    evidence += [EvaluationLog(content["evaluated"]), Readings(content["readings"])]
    learners = [{"outcome": outcome, "evidence": evidence}]
    return {"learners": learners, "program": "", "remarks": [], "versions": content.get("versions", {})}
