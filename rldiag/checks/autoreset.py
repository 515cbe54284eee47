"""Does a loop train on steps that never happened, or on targets that stop at a time limit?"""

import pandas as pd

from rldiag.checks.advantages.mistakes import TRUNCATION_AS_TERMINATION
from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import brief
from rldiag.evidence.updates import BareTargets, ResetRows
from rldiag.findings import Fault

AUTORESET_STEP_STORED = Fault(
    "autoreset-step-stored",
    "error",
    "resets",
    harm="The learner is taught that an ignored action leads from one episode's end to the next one's start.",
    fix="drop or mask the row after each ending, or make the vector env with autoreset_mode=AutoresetMode.SAME_STEP",
    unless="",
    notebook="09_your_own_loop",
)


@check("update", ResetRows, [AUTORESET_STEP_STORED])
def examine(rows: ResetRows, ledger: Ledger) -> None:
    calls, finals, firsts = rows.calls, list(map(brief, rows.finals)), list(map(brief, rows.firsts))
    ledger.examined(AUTORESET_STEP_STORED, len(calls))
    if not rows.trained or ledger.count_if_well_known(AUTORESET_STEP_STORED, len(calls)):
        return
    evidence = pd.DataFrame({"step_call": calls, "env": rows.envs, "observation": finals, "returned": firsts})
    details = {
        "first at": f"call {calls[0]:,} of step, env {rows.envs[0]}",
        "env did": f"ignored the action, and went from the final {finals[0]} to a new {firsts[0]}",
        "proof": "the row reaches the network, and nothing masks it out of the loss",
    }
    summary = "a step that only reset the env is trained on as a transition"
    ledger.found(AUTORESET_STEP_STORED, Sighting(summary, len(calls), details, evidence))


@check("targets", BareTargets, [TRUNCATION_AS_TERMINATION])
def examine_targets(targets: BareTargets, ledger: Ledger) -> None:
    proof = f"in a minibatch, `{targets.name}` equals the reward at both kinds of ending, and nowhere else"
    summary = "the memory keeps the two endings apart, but the target has no bootstrap"
    evidence = pd.DataFrame([{"targets": targets.name, "time_limits_in_batch": targets.rows}])
    ledger.found(TRUNCATION_AS_TERMINATION, Sighting(summary, targets.rows, {"proof": proof}, evidence))
