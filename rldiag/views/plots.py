"""Figures that the notebooks share."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from rldiag.evidence.logged import LoggedEvaluation
from rldiag.views import style

MAX_PANELS, MAX_LINES = 3, 6


def by_row(title: str, ylabel: str, ended: ArrayLike | None = None, **lines: ArrayLike) -> style.Picture:
    """`truth`, `broken` and `fixed` lines, each (T,), with a rule after every row at which `ended` is true."""
    (axes,) = style.new_axes()
    for role, line in lines.items():
        axes.plot(np.ravel(line), label=role, **style.line(role, np.size(line)))
    if ended is not None:
        rules, span = np.flatnonzero(ended) + 0.5, axes.get_xaxis_transform()
        axes.vlines(rules, 0, 1, transform=span, color=style.FAINT, linewidth=0.6, label="ending")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return style.picture_of(style.finish(axes, title, "row", ylabel))


def timeline(title: str, **runs: Sequence[tuple[int, int | None]]) -> style.Picture:
    """For `broken` and `fixed`, a line from the step at which each value was computed to where it was logged."""
    row = style.new_axes(height=2.4, columns=len(runs))
    for axes, (role, pairs) in zip(row, runs.items(), strict=True):
        for computed, logged in pairs:
            if logged is not None:
                axes.plot([computed, logged], [1, 0], **style.line(role, marker="o", markersize=4, markevery=[1]))
        axes.plot(
            [step for step, _ in pairs],
            np.ones(len(pairs)),
            **style.line("truth", linestyle="", markersize=7),
        )
        if lost := [computed for computed, logged in pairs if logged is None]:
            axes.plot(lost, np.ones(len(lost)), **style.line("broken", linestyle=""))
        axes.set_yticks([0, 1], ["logged at", "ran at"])
        axes.set_ylim(-0.2, 1.2)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        style.finish(axes, f"{role}: {len(lost)} of {len(pairs)} lost" + (" (×)" if lost else ""), "training step")
    picture = style.picture_of(row[0])
    picture.suptitle(style.plain(title), x=0.01, ha="left", fontsize=12)
    return picture


def evaluation_timeline(evaluations: Sequence[LoggedEvaluation]) -> style.Picture:
    """Of the first run that has a fault, if one has."""
    run = next(
        (evaluation for evaluation in evaluations if evaluation.written_step != evaluation.step), evaluations[0]
    ).run
    pairs = [(evaluation.step, evaluation.written_step) for evaluation in evaluations if evaluation.run == run]
    role = "fixed" if all(ran == logged for ran, logged in pairs) else "broken"
    title = f"When each evaluation ran, and where it was logged{f', in {run}' if run else ''}"
    picture = timeline(title, **{role: pairs})
    picture.axes[0].set_title(picture.axes[0].get_title("left").removeprefix(f"{role}: "), loc="left", fontsize=11)
    return picture


def episodes(table: pd.DataFrame, value: str = "reward", window: int = 100) -> style.Picture:
    """A panel for each of the first runs."""
    runs = list(table.groupby("run", sort=False))
    row = style.new_axes(columns=min(len(runs), MAX_PANELS))
    for axes, (name, rows) in zip(row, runs, strict=False):
        values = rows[value].astype(float)
        dots = style.line("truth", linestyle="", markersize=4 if len(rows) < 1000 else 1, alpha=0.7)
        axes.plot(rows.episode, values, label="each episode", **dots)
        mean = values.rolling(window, min_periods=1).mean()
        axes.plot(rows.episode, mean, label=f"mean of the last {window}", **style.line("broken", marker=""))
        style.finish(axes, str(name), "episode", value if axes is row[0] else "", legend=axes is row[-1])
    picture = style.picture_of(row[0])
    more = f" (the first {len(row)} of {len(runs)} runs)" if len(runs) > len(row) else ""
    picture.suptitle(f"Single episodes, and the mean that hides them{more}", x=0.01, ha="left", fontsize=12)
    return picture


def curve(scalars: pd.DataFrame) -> style.Picture:
    """One tag's values, with a line for each of the first runs."""
    (axes,) = style.new_axes(height=2.4)
    for name, rows in list(scalars.groupby("run", sort=False))[:MAX_LINES]:
        dots = "." if len(rows) <= 64 else ""
        axes.plot(rows.step.astype(float), rows.value, label=style.plain(name), linewidth=1, marker=dots)
    return style.picture_of(style.finish(axes, scalars.tag.iloc[0], "step"))


def scores(title: str, xlabel: str, results: Mapping[str, ArrayLike], levels: Mapping[str, float]) -> style.Picture:
    """One row of points for each setting. A setting whose name begins with "fixed" has that look."""
    (axes,) = style.new_axes(height=1.2 + 0.4 * len(results))
    for place, (name, points) in enumerate(results.items()):
        values = np.ravel(points)
        spread = np.linspace(-0.15, 0.15, len(values)) if len(values) > 1 else 0
        role = "fixed" if name.startswith("fixed") else "broken"
        axes.plot(values, place + np.zeros(len(values)) + spread, **style.line(role, linestyle="", markersize=9))
    for name, level in levels.items():
        axes.axvline(level, **style.line("truth", marker="", linewidth=1))
        axes.annotate(f" {name}", (level, 1), xycoords=axes.get_xaxis_transform(), va="top", size=9)
    axes.set_yticks(range(len(results)), [style.plain(name) for name in results])
    axes.set_ylim(len(results) - 0.5, -0.9)
    axes.margins(x=0.1)
    return style.picture_of(style.finish(axes, title, xlabel))
