"""Find each saved evaluation on the curves: at which step, if at all."""

from itertools import takewhile

import numpy as np
import pandas as pd

from rldiag.evidence.arrays import Array
from rldiag.evidence.logged import Fate, LoggedEvaluation
from rldiag.evidence.run import Run


def traced(run: Run) -> tuple[list[LoggedEvaluation], str]:
    """The evaluations whose fate the files show, and why there would be none."""
    if run.evaluations.empty:
        return [], "there is no evaluations.npz to say when each evaluation ran"
    found: list[LoggedEvaluation] = []
    curves = dict(list(run.scalars.groupby("run", sort=False)))
    evaluated = {run._folders[name] for name in run.evaluations.run.unique()}
    for name, rows in run.evaluations.groupby("run", sort=False):
        folder = run._folders[name]
        means = rows.groupby("evaluation").agg(step=("step", "first"), mean=("reward", "mean"), size=("reward", _size))
        shared = {other: _shared_depth(folder, run._folders[other]) for other in curves}
        # In a folder of runs, only the nearest curves can be these evaluations', and none with their own.
        nearest = [other for other in curves if shared[other] == max(shared.values())]
        owners = {
            other: max(
                (parent for parent in evaluated if run._folders[other][: len(parent)] == parent),
                key=len,
                default=folder,
            )
            for other in nearest
        }
        options = [
            (other, option)
            for other in nearest
            if owners[other] == folder
            for option in _options(str(name), means, curves[other], beside=run._folders[other] == folder)
        ]
        if options:
            other, best = max(
                options, key=lambda option: (_on_time(option[1]), sum(e.fate == "written" for e in option[1]))
            )
            damaged = run.damage.file.isin(run._sources[other]).any()
            found += _judged(best, curves[other].step.min(), damaged)
    reason = (
        "no curve here holds the results of these evaluations"
        if curves
        else "there are evaluations, but no curves (event or progress files) to compare them with"
    )
    return found, reason


def _shared_depth(folder: tuple[str, ...], other: tuple[str, ...]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(folder, other, strict=False))))


def _size(rewards: pd.Series) -> float:
    return rewards.abs().mean()


def _on_time(evaluations: list[LoggedEvaluation]) -> int:
    return sum(evaluation.written_step == evaluation.step for evaluation in evaluations)


def _options(run: str, means: pd.DataFrame, scalars: pd.DataFrame, beside: bool) -> list[list[LoggedEvaluation]]:
    """One account for each curve that these evaluations could have been written to."""
    alike = scalars.tag[scalars.value.astype(np.float32).isin(means["mean"].astype(np.float32))].unique()
    options = []
    for tag, curve in scalars[scalars.tag.isin(alike)].groupby("tag", sort=False):
        points = _points(means, curve)
        written = means["mean"][points >= 0]
        account = _account(run, str(tag), means, [curve.step.iloc[at] if at >= 0 else None for at in points])
        in_range = curve.step.fillna(means.step.min()).between(means.step.min(), means.step.max()).sum()
        # Varied values show that a curve is the evaluations'. One value does if every point is an evaluation's.
        is_theirs = written.nunique() > 1 or _on_time(account) == in_range > 0 or len(written) == len(curve) > 1
        if 2 * len(written) >= max(1, in_range) and is_theirs:
            options.append(account)
    # A logger wrote here, up to these steps, and has neither their values nor a curve of its own at their steps.
    at_their_steps = scalars.groupby("tag").step.agg(lambda steps: steps.isin(means.step).all()).any()
    if beside and not (len(alike) or at_their_steps) and means.step.max() <= 2 * scalars.step.fillna(0).max():
        options.append(_account(run, "the mean reward", means, [None] * len(means)))
    return options


def _points(means: pd.DataFrame, curve: pd.DataFrame) -> Array:
    """(evaluations,) the row of the curve that holds each, or -1."""
    steps, values, size = means.step.to_numpy(), means["mean"].to_numpy(), means["size"].to_numpy()
    logged = list(enumerate(zip(curve.step.astype(float), curve.value, strict=True)))
    points, used = np.full(len(steps), -1), set()
    # A dump writes the newest evaluation, so equal scores are told apart by which came last before it.
    for way in ("on time", "late", "elsewhere"):
        for row, (step, value) in [point for point in logged if point[0] not in used]:
            last = int(np.searchsorted(steps, step, side="right")) - 1
            near = np.arange(len(steps)) if way == "elsewhere" else np.arange(max(last - 1, 0), last + 1)[::-1]
            near = near[steps[near] == step] if way == "on time" else near[: 1 if way == "late" else None]
            equal = (np.abs(values[near] - value) <= 1e-5 * size[near] + 1e-9) | (
                np.isnan(values[near]) & np.isnan(value)
            )
            free = near[equal & (points[near] < 0)]
            if len(free) and not (way == "late" and np.isnan(step)):
                points[free[0]] = row
                used.add(row)
    return points


def _account(run: str, key: str, means: pd.DataFrame, written: list) -> list[LoggedEvaluation]:
    last = max((place for place, step in enumerate(written) if step is not None), default=-1)
    account = []
    for place, (row, step) in enumerate(zip(means.itertuples(), written, strict=True)):
        fate: Fate = "written" if step is not None else "overwritten" if place < last else "never written"
        account.append(
            LoggedEvaluation(row.Index, key, row.mean, row.step, fate, None if pd.isna(step) else int(step), run)
        )
    return account


def _judged(account: list[LoggedEvaluation], first_step: int, damaged: bool) -> list[LoggedEvaluation]:
    """Leave out the evaluations that the file lost, and not the logger."""
    if any(evaluation.written_step not in (None, evaluation.step) for evaluation in account):
        return account
    if damaged:
        return [evaluation for evaluation in account if evaluation.fate == "written"]
    # A resumed run replaces progress.csv, which then starts after the first evaluations.
    covered = [evaluation for evaluation in account if pd.isna(first_step) or evaluation.step >= first_step]
    return covered if covered and all(evaluation.fate == "written" for evaluation in covered) else account
