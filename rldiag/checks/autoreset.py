"""Does a loop train on steps that never happened?"""

import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import brief
from rldiag.evidence.updates import ResetRows
from rldiag.findings import Fault

AUTORESET_STEP_STORED = Fault(
    "autoreset-step-stored",
    "error",
    "resets",
    harm="The learner is taught that an ignored action leads from one episode's end to the next one's start.",
    fix="drop or mask the row after each ending. Or reset in the same step, and take the final observation from "
    "infos['final_obs']: SyncVectorEnv(makers, autoreset_mode='SameStep'), or make_vec(id, n, "
    "vectorization_mode='sync', vector_kwargs={'autoreset_mode': 'SameStep'})",
    unless="",
    notebook="09_your_own_loop",
)
RESET_TRAINED = "a step that only reset the env is trained on as a transition"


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
    ledger.found(AUTORESET_STEP_STORED, Sighting(RESET_TRAINED, len(calls), details, evidence))
