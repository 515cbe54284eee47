"""Enter the cells at which something stored differs from the truth."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from rldiag.checks.ledger import ENOUGH_ROWS, Ledger, Sighting
from rldiag.evidence.arrays import Array, Parts, brief, brief_apart, pick
from rldiag.findings import Fault


@dataclass
class Cells:
    ledger: Ledger
    kind: str  # "rollout"
    index: int

    def enter(
        self, fault: Fault, summary: str, cells: Array, truth: Parts | Array, stored: Parts | Array, **more: str
    ) -> None:
        """`cells` is (T, N), and the others (T, N, ...)."""
        if not cells.any() or self.ledger.count_if_well_known(fault, int(cells.sum())):
            return
        truth, stored = ({"": one} if isinstance(one, np.ndarray) else one for one in (truth, stored))
        places = [tuple(place) for place in np.argwhere(cells)[:ENOUGH_ROWS].tolist()]
        evidence = pd.DataFrame(places, columns=["row", "env"]).assign(
            **{self.kind: self.index},
            expected=[brief(pick(truth, place)) for place in places],
            stored=[brief(pick(stored, place)) for place in places],
        )
        (row, env), (expected, found) = places[0], brief_apart(pick(truth, places[0]), pick(stored, places[0]))
        details = {"first at": f"{self.kind} {self.index}, env {env}, row {row}", "expected": expected, "stored": found}
        self.ledger.found(fault, Sighting(summary, int(cells.sum()), {**details, **more}, evidence))
