"""Does the rest of a rollout buffer hold what the env showed and received?"""

from dataclasses import replace

import numpy as np
import pandas as pd

from rldiag import returns
from rldiag.checks.advantages.comparison import Comparison
from rldiag.checks.advantages.mistakes import UNEXPLAINED_MISMATCH
from rldiag.checks.advantages.wording import first_cell
from rldiag.checks.ledger import EVIDENCE_ROWS, Ledger, Sighting
from rldiag.evidence.arrays import Array, Parts, brief, pick, rows_differ
from rldiag.evidence.rollout import Rollout
from rldiag.findings import Fault


def examine(rollout: Rollout, ledger: Ledger) -> None:
    buffer = rollout.buffer
    if buffer is None:
        return
    pairs: dict[str, tuple[Parts, Parts]] = {
        "observation": (buffer.env_observations, buffer.observations),
        "action": ({"": buffer.env_actions}, {"": buffer.actions}),
        "value": ({"": rollout.values}, {"": buffer.values}),
    }
    for name, (truth, stored) in pairs.items():
        summary = f"the stored {name} isn't the one of that step"
        _enter(ledger, UNEXPLAINED_MISMATCH, summary, rollout, rows_differ(truth, stored, axes=2), truth, stored)
    targets = rollout.advantages + buffer.values
    summary = "the critic's target isn't advantage plus value"
    wrong = _wrong_returns(rollout, buffer.returns, targets)
    _enter(ledger, UNEXPLAINED_MISMATCH, summary, rollout, wrong, {"": targets}, {"": buffer.returns})


def _wrong_returns(rollout: Rollout, stored: Array, targets: Array) -> Array:
    size = np.abs(rollout.advantages) + np.abs(rollout.values) + np.abs(stored)
    wrong = np.abs(stored - targets) > 4 * rollout.precision * size + 1e-37
    # Plain discounted returns are a sound target too, and so is GAE's when advantages were standardised.
    for gae_lambda in (rollout.gae_lambda, 1.0) if wrong.any() else ():
        implied = replace(rollout, advantages=stored - rollout.values, gae_lambda=gae_lambda)
        if Comparison(implied).match(returns.RIGHT).whole:
            return np.zeros_like(wrong)
    return wrong


def _enter(
    ledger: Ledger, fault: Fault, summary: str, rollout: Rollout, cells: Array, truth: Parts, stored: Parts
) -> None:
    if not cells.any():
        return
    row, env = first_cell(cells)
    places = [tuple(place) for place in np.argwhere(cells)[: EVIDENCE_ROWS // 10]]
    evidence = pd.DataFrame(places, columns=["row", "env"]).assign(
        rollout=rollout.index,
        expected=[brief(pick(truth, place)) for place in places],
        stored=[brief(pick(stored, place)) for place in places],
    )
    details = {
        "first at": f"rollout {rollout.index}, env {env}, row {row}",
        "expected": evidence.expected[0],
        "stored": evidence.stored[0],
    }
    ledger.found(fault, Sighting(summary, int(cells.sum()), details, evidence))
