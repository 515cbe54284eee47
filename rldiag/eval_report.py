"""The report of `check_eval`, which also accounts for the gap between two scores."""

import json
from collections.abc import Callable
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from rldiag.evidence.conditions import Ladder
from rldiag.recording import Recording
from rldiag.report import Report
from rldiag.views import gap


class EvalReport(Report):
    """`gap` has a row for each change of conditions, and `stacks` one for each layer of the two envs."""

    def __init__(self, recording: Recording, ladder: Ladder | None) -> None:
        super().__init__(recording.outcome(), recording)
        self.recording, self._ladder = recording, ladder
        self.gap = gap.table(ladder) if ladder else pd.DataFrame(columns=gap.COLUMNS)
        self.stacks = gap.stacks(ladder or Ladder([], []))

    @property
    def ok(self) -> bool:
        return super().ok and self._ladder is not None

    def plot(self) -> Figure:
        """A waterfall from the training score to the evaluation's."""
        if self._ladder is None:
            raise ValueError("The gap wasn't measured; the report's text says why.")
        return gap.waterfall(self.gap)

    def to_text(self) -> str:
        return (f"{gap.to_text(self._ladder)}\n\n" if self._ladder else "") + super().to_text()

    def _preface(self, reword: Callable[[Any], Any]) -> str:
        return gap.to_html(self._ladder, reword) if self._ladder else ""

    def _document(self) -> dict[str, Any]:
        tables = {"gap": self.gap, "stacks": self.stacks}
        return super()._document() | {name: json.loads(one.to_json(orient="records")) for name, one in tables.items()}
