"""The CSV that TensorBoard, or Weights & Biases, gives for a chart."""

import re

import numpy as np

from rldiag.logs import cells, progress
from rldiag.logs.contents import Contents, Track
from rldiag.logs.tables import Table

TENSORBOARD, WANDB = "TensorBoard CSV export", "Weights & Biases CSV export"
_DOWNLOAD = re.compile(r"run[-_](.*?)[-_,]tag[-_](.+)")
_BOUNDS = ("__MIN", "__MAX")


def from_tensorboard(names: list[str]) -> bool:
    return {"wall time", "step", "value"} <= {name.replace("_", " ") for name in names}


def from_wandb(names: list[str]) -> bool:
    stepped = bool({"step", "_step"} & set(names)) and any(" - " in name for name in names)
    return stepped or any(name.endswith("__min") for name in names) or {"_step", "_runtime"} <= set(names)


def read_tensorboard(table: Table, stem: str, contents: Contents) -> None:
    """Only the file's name says which run and tag it is."""
    download = _DOWNLOAD.fullmatch(stem)
    run, tag = download.groups() if download else (stem, stem)
    times, steps, values = (
        table.columns[table.named(*names) or ""] for names in (("wall time", "wall_time"), ("step",), ("value",))
    )
    stamps = np.array([cells.number(cell) for cell in times], dtype=float)
    if 2 * len(untimed := np.flatnonzero(np.isnan(stamps))) < len(stamps):
        for row in untimed:  # Such as a spreadsheet's total.
            contents.damage.append((f"line {table.lines[row]:,}", f"{times[row][:40]!r} is no wall time"))
            values[row] = ""
    curves = progress.wide_curves({tag: values}, progress.steps_in([steps], len(steps)), table.lines, contents, stamps)
    contents.tracks = [Track(curves, name=run or stem)]


def read_wandb(table: Table, stem: str, contents: Contents) -> None:
    """A column is "run - metric". Its bounds are kept only where a group of runs makes them differ from it."""
    columns = dict(table.columns)
    axis = table.named("step", "_step") or next(iter(columns))
    steps = progress.steps_in([columns.pop(axis)], contents.records)
    by_run: dict[str, dict[str, list[str]]] = {}
    for name, column in columns.items():
        if not (name.endswith(_BOUNDS) and _same_numbers(column, columns.get(name[: -len(_BOUNDS[0])], []))):
            run, _, tag = name.rpartition(" - ")
            by_run.setdefault(run or stem, {})[tag] = column
    for run, own in by_run.items():
        contents.tracks.append(Track(progress.wide_curves(own, steps, table.lines, contents), name=run))


def _same_numbers(first: list[str], other: list[str]) -> bool:
    return first == other or list(map(cells.number, first)) == list(map(cells.number, other))
