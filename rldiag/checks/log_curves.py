"""What a log's curves show of the run: a loss that blew up, a schedule that began again, no return at all.

A file doesn't say what a curve measures, except by its tag. So tags are read here, and the numbers then decide.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.episodes import EPISODES_NOT_LOGGED
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.checks.non_finite import NON_FINITE_VALUE
from rldiag.checks.schedules import LEAST_JUMP, SCHEDULE_RESTARTS
from rldiag.evidence.arrays import Array, brief
from rldiag.evidence.run import Curve, Run

LOSS = re.compile(r"loss(es)?(\b|_)|\bloss", re.I)
SCHEDULED = re.compile(r"(^|[/_])(learning_?rate|lr|exploration_rate|epsilon)$", re.I)
OF_A_LEARNER = re.compile(r"value|policy|critic|actor|td_|qf|q_|entropy|kl|clip|explained_var", re.I)
OF_THE_MACHINE = re.compile(
    r"^time/|^train/(std|n_updates|ent_coef)$|(^|/)(sps|fps|alpha|grad_norm|global_step)$", re.I
)
RETURN = re.compile(r"rew|return|epret|score", re.I)
OF_ONE_CALL = ("time/iterations", "time/time_elapsed")  # SB3 counts these from each call of learn
STEPS_TO_END_AN_EPISODE = 1000

NOT_FINITE = replace(
    NON_FINITE_VALUE,
    unit="runs",
    fix="run it again under `rldiag run`, which names the line where it enters",
    spoils=(),
)
NO_RETURNS = replace(
    EPISODES_NOT_LOGGED,
    unit="runs",
    fix="log each episode's return. With SB3, wrap each env in Monitor. On Gymnasium 1 a vector env has no final_info: "
    "read infos['episode']['r'] where infos['_episode']",
    unless="no episode had ended yet, or the returns are logged elsewhere",
)
SAW_TOOTH = replace(SCHEDULE_RESTARTS, unit="curves of a rate", within="in")


@check("logging", Run, {NOT_FINITE: "no curve is of a loss"})
def examine_finiteness(run: Run, ledger: Ledger) -> None:
    for name, curves in run._curves.items():
        spoiled = [(curve, place) for curve in curves.values() if (place := _lost_from(curve)) is not None]
        ledger.examined(NOT_FINITE, bool(spoiled) or any(map(LOSS.search, curves)))
        if spoiled:
            rows = [(name, curve.tag, curve.steps[place], curve.values[place]) for curve, place in spoiled]
            evidence = pd.DataFrame(rows, columns=["run", "tag", "step", "value"]).sort_values("step", kind="stable")
            first = evidence.iloc[0]
            details = {"first at": f"{_step(first.step)} of {name}, where {first.tag} is {first.value}"}
            summary = "a curve stops being finite, and stays so,"
            ledger.found(NOT_FINITE, Sighting(summary, 1, details, evidence.astype({"step": "Int64"})))


def _lost_from(curve: Curve) -> int | None:
    """A mean of nothing is NaN too, but comes and goes, and follows no infinity."""
    finite = np.isfinite(curve.values)
    if finite[-1]:
        return None
    place = int(np.flatnonzero(finite).max(initial=-1)) + 1
    tail, first = curve.values[place:], int(finite.argmax())
    overflowed = bool(np.isinf(tail[0]) and place and np.isnan(tail).any())
    if not LOSS.search(curve.tag):
        return place if overflowed else None
    return place if np.isinf(tail).any() or (place and finite[first:place].all()) else None


def _step(step: float) -> str:
    return "a row with no step" if np.isnan(step) else f"step {step:,.0f}"


@check("logging", Run, {NO_RETURNS: "no curve is known to be of returns, and none is known not to be"})
def examine_returns(run: Run, ledger: Ledger) -> None:
    # A run's returns may be in a subfolder, as add_scalars puts them, or in a monitor above its event files.
    telling = {name for name, curves in run._curves.items() if not all(map(_is_no_return, curves))}
    folders = {run._folders[name] for name in {*telling, *run.episodes.run.unique(), *run.evaluations.run.unique()}}
    above = {folder[:depth] for folder in folders for depth in range(len(folder) + 1)}
    has_monitors = len(run.episodes) > 0
    for name, curves in run._curves.items():
        if name in telling or name in run._exports:
            ledger.examined(NO_RETURNS, any(map(RETURN.search, curves)))
            continue
        last = max(np.nanmax(curve.steps, initial=0) for curve in curves.values())
        is_alone = run._folders[name] not in above and not has_monitors
        is_of_a_learner = any(OF_A_LEARNER.search(tag) or tag.startswith(("train/", "rollout/")) for tag in curves)
        if is_alone and is_of_a_learner and last > STEPS_TO_END_AN_EPISODE:
            ledger.examined(NO_RETURNS, 1)
            details = {"first at": f"{name}, which reaches step {last:,.0f}", "logged": ", ".join(curves)}
            evidence = pd.DataFrame({"run": name, "tag": list(curves)})
            ledger.found(NO_RETURNS, Sighting("no return was ever logged", 1, details, evidence))


def _is_no_return(tag: str) -> bool:
    return not RETURN.search(tag) and any(
        pattern.search(tag) for pattern in (LOSS, SCHEDULED, OF_A_LEARNER, OF_THE_MACHINE)
    )


@check("logging", Run, {SAW_TOOTH: "no curve is of a learning or exploration rate that falls"})
def examine_rates(run: Run, ledger: Ledger) -> None:
    for name, curves in run._curves.items():
        counters = [curves[tag] for tag in OF_ONE_CALL if tag in curves]
        calls = [counter.steps[1:][np.diff(counter.values) < 0] for counter in counters]
        resumed = np.concatenate([run._resumed_at.get(name, []), *calls])
        for curve in (curve for tag, curve in curves.items() if SCHEDULED.search(tag)):
            steps, rates = curve.steps, curve.values
            changes = np.diff(rates)
            ledger.examined(SAW_TOOTH, (changes < 0).any())
            jumps = np.flatnonzero(changes > LEAST_JUMP * np.maximum.accumulate(np.abs(rates))[1:]) + 1
            teeth = [at for at in jumps.tolist() if _starts_again(steps, rates, at, resumed)]
            if teeth:
                places = np.array(teeth)
                columns = {"step": steps[places], "before": rates[places - 1], "after": rates[places]}
                at = teeth[0]
                first = f"{_step(steps[at])} of {name}, from {brief(rates[at - 1])} to {brief(rates[at])}"
                evidence = pd.DataFrame({"run": name, "tag": curve.tag, **columns}).astype({"step": "Int64"})
                summary = f"{curve.tag} jumps back up where training was resumed"
                ledger.found(SAW_TOOTH, Sighting(summary, 1, {"first at": first}, evidence))


def _starts_again(steps: Array, rates: Array, at: int, resumed: Array) -> bool:
    """A cycle within one call rises too, and so does a constant rate that the user changed."""
    earlier, later = rates[:at], rates[at : at + 3]
    if earlier[-1] >= earlier.max() or not (np.diff(later) < 0).any() or later[1] > later[0]:
        return False
    # SB3 writes an update's rate with the next rollout, so the jump may be a point late.
    if ((steps[at - 1] <= resumed) & (resumed <= steps[at])).any():
        return True
    # SB3 stretches a linear schedule over the new total, so each tooth points back at the same rate for step 0.
    pairs = np.array([[0, 1], [at, at + 1]])
    with np.errstate(all="ignore"):
        slopes = np.diff(rates[pairs]).ravel() / np.diff(steps[pairs]).ravel()
    starts = (rates[pairs[:, 0]] - slopes * (steps[pairs[:, 0]] - lag) for lag in (0, steps[1] - steps[0]))
    return bool(slopes[0] < slopes[1] < 0 and any(np.isclose(old, new, rtol=1e-3, atol=0) for old, new in starts))
