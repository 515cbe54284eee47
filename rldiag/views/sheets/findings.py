"""The evidence of findings that show on no row of a buffer or a log."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from rldiag.findings import Finding
from rldiag.views import style
from rldiag.views.sheets.sheet import Binder, Column, Sheet


def binder(findings: Sequence[Finding]) -> Binder:
    pages: list[tuple[int, ...]] = [(place,) for place, finding in enumerate(findings) if len(finding.evidence)]
    codes = [findings[place].code for (place,) in pages]
    return Binder(
        "findings", ("finding",), pages, lambda place: _sheet(findings[place]), next(iter(pages), None), codes
    )


def _sheet(finding: Finding) -> Sheet:
    table, numbers = finding.evidence, finding.evidence.select_dtypes("number")
    every_row = np.ones(len(table), dtype=bool)

    def text(name: str, row: int) -> str:
        return f"{cell:.6g}" if isinstance(cell := table[name].iloc[row], float) else str(cell)

    def draw(axes: Axes) -> None:
        for name in numbers.columns[:1]:
            axes.plot(numbers[name].astype(float).to_numpy(), **style.line("broken", linestyle=""))
            axes.set_ylabel(name)

    last = table.columns[-1]
    columns = [Column("evidence", name, partial(text, name), every_row if name == last else None) for name in table]
    lines = [f"{finding.code}: {finding.message}.", "The other views' rows don't show this fault."]
    return Sheet(f"Where {finding.code} was seen", columns, ~every_row, lambda row: lines, draw)
