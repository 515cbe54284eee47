"""Successive calls of a vector env's `step`, as a script sees them."""

from collections.abc import Callable

import pandas as pd
from matplotlib.axes import Axes

from rldiag.evidence.arrays import brief
from rldiag.views import style
from rldiag.views.sheets.sheet import Binder, Column, Sheet, yes_no

GIVEN, RETURNED = "before the call", "what step returned"


def binder(name: str, calls: pd.DataFrame) -> Binder:
    """A row for each call, with a one-number `before` and `after`, `reward`, `ended`, `final` and `only_reset`."""
    ended, only_reset = calls.ended.to_numpy(bool), calls.only_reset.to_numpy(bool)

    def of(column: str) -> Callable[[int], str]:
        return lambda row: "·" if pd.isna(value := calls[column].iloc[row]) else brief(value)

    def draw(axes: Axes) -> None:
        rows = range(len(calls))
        axes.plot(rows, calls.before, label="acted on", **style.line("fixed"))
        if only_reset.any():
            marks = style.line("broken", linestyle="", markersize=11)
            axes.plot(only_reset.nonzero()[0], calls.before[only_reset], label="no step", **marks)
        axes.set_ylabel("observation")

    def explain(row: int) -> list[str]:
        before, after, final = (of(column)(row) for column in ("before", "after", "final"))
        if only_reset[row]:
            return [f"Row {row} never happened: the env ignored the action, and only reset from {before} to {after}."]
        if not ended[row]:
            return [f"Row {row} is a step from {before} to {after}."]
        if final != "·":
            return [f"Row {row} ends its episode at {final}, which is in info; {after} begins the next one."]
        return [f"Row {row} ends its episode at {after}. The env hasn't been reset yet."]

    columns = [
        Column(GIVEN, "obs", of("before"), only_reset),
        Column(RETURNED, "obs", of("after"), only_reset),
        Column(RETURNED, "reward", of("reward"), only_reset),
        Column(RETURNED, "terminated", lambda row: yes_no(ended[row])),
        Column(RETURNED, "final obs in info", of("final")),
    ]
    sheet = Sheet(f"Calls of step in {name} mode", columns, ended, explain, draw)
    return Binder(name, (), [()], lambda: sheet, () if only_reset.any() else None)
