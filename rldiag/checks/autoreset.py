"""Does a loop train on steps that never happened, or on targets that stop at a time limit?"""

import pandas as pd

from rldiag.checks.advantages.mistakes import TRUNCATION_AS_TERMINATION
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import Array, brief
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


def examine(calls: Array, envs: Array, finals: Array, firsts: Array, trained: bool, ledger: Ledger) -> None:
    """Of R rows that only reset an env. `finals` and `firsts` are (R, d), and the others (R,)."""
    ledger.examined(AUTORESET_STEP_STORED, len(calls))
    if not trained or ledger.count_if_well_known(AUTORESET_STEP_STORED, len(calls)):
        return
    columns = {"step_call": calls, "env": envs, "observation": map(brief, finals), "returned": map(brief, firsts)}
    details = {
        "first at": f"call {calls[0]:,} of step, env {envs[0]}",
        "env did": f"ignored the action, and went from the final {brief(finals[0])} to a new {brief(firsts[0])}",
        "proof": "the row reaches the network, and nothing masks it out of the loss",
    }
    summary = "a step that only reset the env is trained on as a transition"
    ledger.found(AUTORESET_STEP_STORED, Sighting(summary, len(calls), details, pd.DataFrame(columns)))


def examine_targets(name: str, rows: int, ledger: Ledger) -> None:
    """A minibatch's targets, `name`, were the bare reward on all of its `rows` that a time limit cut."""
    details = {"proof": f"in a minibatch, `{name}` equals the reward at both kinds of ending, and nowhere else"}
    summary = "the memory keeps the two endings apart, but the target has no bootstrap"
    evidence = pd.DataFrame([{"targets": name, "time_limits_in_batch": rows}])
    ledger.found(TRUNCATION_AS_TERMINATION, Sighting(summary, rows, details, evidence))
