"""The report of `check_eval`, which also accounts for the gap between two scores."""

import json
from collections.abc import Callable
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from rldiag.evidence.evaluation import EvalGap
from rldiag.recording import Recording
from rldiag.report import Report
from rldiag.verdicts import Verdicts
from rldiag.views import gap


class EvalReport(Report):
    """`gap` has a row for each change of conditions, and `stacks` one for each layer of the two envs."""

    def __init__(self, recording: Recording, measured: EvalGap | None) -> None:
        super().__init__(Verdicts.of(recording), recording)
        self.recording, self._measured = recording, measured
        self.gap = gap.table(measured) if measured else pd.DataFrame(columns=gap.COLUMNS)
        self.stacks = gap.stacks(measured or EvalGap([], []))

    def plot(self) -> Figure:
        """A waterfall from the training score to the evaluation's."""
        if self._measured is None:
            raise ValueError("The gap wasn't measured; the report's text says why.")
        return gap.waterfall(self.gap)

    def _preface_text(self) -> str:
        return gap.to_text(self._measured) if self._measured else ""

    def _preface(self, reword: Callable[[Any], Any]) -> str:
        return gap.to_html(self._measured, reword) if self._measured else ""

    def _document(self) -> dict[str, Any]:
        tables = {"gap": self.gap, "stacks": self.stacks}
        return super()._document() | {name: json.loads(rows.to_json(orient="records")) for name, rows in tables.items()}
