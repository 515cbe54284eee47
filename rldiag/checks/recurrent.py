"""Does a recurrent policy get its own state back, cleared at each episode's start?"""

from collections.abc import Sequence
from dataclasses import asdict, replace

import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.ledger import EVIDENCE_ROWS, Ledger, Sighting
from rldiag.evidence.arrays import brief_pair
from rldiag.evidence.decisions import Decision, RecomputedOutputs, StatefulCall, TrainingCall, TrainingDecision
from rldiag.findings import Fault, counted

BATCH_MISMATCH = Fault(
    "recurrent-batch-mismatch",
    "error",
    "stateful calls",
    harm="The call raises, or silently reads several envs as consecutive steps of one.",
    fix="keep one state for each env: start from state=None with this env, and pass back what predict returns",
    unless="you feed one env's whole sequence in a single call on purpose",
    notebook="03_lstm_eval_shape",
)
STATE_DROPPED = Fault(
    "recurrent-state-dropped",
    "error",
    "mid-episode steps",
    harm="The policy acts with no memory of the episode so far, which it never had to do in training.",
    fix="pass the state back: action, state = model.predict(obs, state=state, episode_start=dones)",
    unless="",
    notebook="03_lstm_eval_shape",
)
STATE_NOT_RESET = Fault(
    "recurrent-state-not-reset",
    "error",
    "episode starts",
    harm="The policy begins an episode with the last one still in its memory.",
    fix="pass episode_start=dones to predict, or set state=None when you reset the env",
    unless="the policy was trained to carry its memory across episodes",
    notebook="03_lstm_eval_shape",
)
STATE_MISMATCH = Fault(
    "recurrent-state-mismatch",
    "error",
    "rows",
    harm="The network is trained on other memories than those that it acts with, so what it learns isn't what it uses.",
    fix="run the loss from the state that the rollout began with, and clear it with the flags that acting used: "
    "those of the step before, and not each step's own",
    unless="the network has dropout, or you begin each sequence from an empty state on purpose",
    notebook="18_jax",
    spoils=("train-mode-mismatch", "action-mismatch"),
)
NO_CHANCE = {
    STATE_DROPPED: "no episode under the recurrent policy reached a second step",
    STATE_NOT_RESET: "no env began a second episode under the recurrent policy",
}


# A loop of the user's own has no predict.
OWN_FIXES = {
    BATCH_MISMATCH: "give the layer its input as (1, envs, features), or (envs, 1, features) with batch_first=True",
    STATE_DROPPED: "pass the state back at the next step: output, state = lstm(input, state)",
    STATE_NOT_RESET: "zero an env's state where its episode begins: state = state * (1 - done)",
}


def _worded(fault: Fault, is_own: bool) -> Fault:
    """Give a fault the fix for a hand-written loop, or for SB3's predict."""
    return replace(fault, fix=OWN_FIXES[fault]) if is_own else fault


@check("update", TrainingCall, [BATCH_MISMATCH])
@check("evaluation", StatefulCall, [BATCH_MISMATCH])
def examine_call(call: StatefulCall, ledger: Ledger) -> None:
    """Report a recurrent state for another number of envs than there are observations."""
    is_own = isinstance(call, TrainingCall)
    ledger.examined(BATCH_MISMATCH, 1)
    if call.states == call.observations or (is_own and ledger.count_if_well_known(BATCH_MISMATCH, 1)):
        return
    summary = f"a state for {counted(call.states, 'envs')} comes with {counted(call.observations, 'observations')}"
    silent = "no error: the observations were read as consecutive steps, through one state"
    details = {"first at": _call_in_words(call.call, is_own), "effect": call.error or silent}
    ledger.found(
        _worded(BATCH_MISMATCH, is_own),
        Sighting(summary, 1, details, pd.DataFrame([asdict(call)]).drop(columns="location")),
    )


@check("update", TrainingDecision, NO_CHANCE, takes="batches")
@check("evaluation", Decision, NO_CHANCE, takes="batches")
def examine_decisions(decisions: Sequence[Decision], ledger: Ledger) -> None:
    """Report a recurrent state that is dropped in mid-episode, or carried into the next episode."""
    is_own = isinstance(decisions[0], TrainingDecision)
    with_history = [decision for decision in decisions if decision.has_history]
    starts = sum(decision.first_step for decision in with_history)
    ledger.examined(STATE_NOT_RESET, starts)
    ledger.examined(STATE_DROPPED, len(with_history) - starts)
    if lost := [decision for decision in decisions if decision.dropped]:
        summary = f"{'the policy' if is_own else 'predict'} isn't given the recurrent state that it last returned"
        ledger.found(_worded(STATE_DROPPED, is_own), _sighting(summary, lost, "went on with the episode"))
    if kept := [decision for decision in decisions if decision.not_reset]:
        summary = "the last episode's recurrent state is carried into the next"
        ledger.found(_worded(STATE_NOT_RESET, is_own), _sighting(summary, kept, "began a new episode"))


@check("update", RecomputedOutputs, [STATE_MISMATCH])
def examine_recomputed(outputs: RecomputedOutputs, ledger: Ledger) -> None:
    """Report a recurrent network whose outputs in the loss aren't those that it acted on."""
    ledger.examined(STATE_MISMATCH, len(outputs.rows))
    columns = {"row": outputs.rows, "env": outputs.envs, "acted": outputs.acted, "in_loss": outputs.in_loss}
    wrong = pd.DataFrame(columns)[outputs.differs].sort_values(["row", "env"], ignore_index=True)
    if wrong.empty:
        return
    first = next(wrong.itertuples())
    acted, in_loss = brief_pair(first.acted, first.in_loss)
    at_the_start = outputs.differs[outputs.rows == 0].mean() > 0.5
    cause = "the loss begins from another state" if at_the_start else "the loss clears the state at other steps"
    details = {
        "first at": f"row {first.row} of the rollout, env {first.env}",
        "acting": acted,
        "in loss": in_loss,
        "cause": cause,
    }
    summary = "with the same weights, a recurrent network gives other outputs in the loss than it acted on,"
    ledger.found(STATE_MISMATCH, Sighting(summary, len(wrong), details, wrong[:EVIDENCE_ROWS]))


def given(decision: Decision) -> str:
    """Say in words what predict was given."""
    state = {
        "none": "no state",
        "zeros": "a state of zeros",
        "returned": "the state that it last returned",
        "other": "another state than the one that it last returned for this env",
    }[decision.state]
    flag = "no episode_start" if decision.flagged is None else f"episode_start={decision.flagged}"
    return state if isinstance(decision, TrainingDecision) else f"{state}, and {flag}"


def _call_in_words(call: int, is_own: bool) -> str:
    return f"env step {call:,}" if is_own else f"predict call {call}"


def _sighting(summary: str, decisions: list[Decision], env_did: str) -> Sighting:
    first = decisions[0]
    details = {
        "first at": f"{_call_in_words(first.call, isinstance(first, TrainingDecision))}, env {first.env}",
        "env did": env_did,
        "given": given(first),
    }
    columns = ["call", "env", "first_step", "flagged", "state", "state_size", "returned_size"]
    evidence = pd.DataFrame(
        {name: [getattr(decision, name) for decision in decisions[:EVIDENCE_ROWS]] for name in columns}
    )
    return Sighting(summary, len(decisions), details, evidence, location=first.location)
