"""Did the learner keep, and act on, the observations that the env gave?"""

import numpy as np
import pandas as pd

from rldiag.checks.advantages.mistakes import UNEXPLAINED_MISMATCH
from rldiag.checks.catalog import check
from rldiag.checks.cells import Cells
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import Array, Parts, brief_apart, cast_like, identical, pick, rows_differ, same
from rldiag.evidence.episodes import Cast, FinalObservation, Resumption
from rldiag.findings import Fault

OBS_ALIASED = Fault(
    "obs-aliased",
    "error",
    "kept observations",
    harm="An observation that the learner holds turns into a later one, so it learns from a step that never happened.",
    fix="return a new array from the env's step and reset: return self.state.copy()",
    unless="",
    notebook="07_silent_today",
    within="in",
)
OBS_CAST_LOSSY = Fault(
    "obs-cast-lossy",
    "error",
    "observations",
    harm="Fractions are cut off, or large numbers wrap round, before the learner sees them.",
    fix="give observation_space the dtype that the env really returns",
    unless="",
    notebook="07_silent_today",
    within="in",
    spoils=("obs-out-of-space",),
)
TRANSITION_DROPPED = Fault(
    "transition-dropped",
    "warning",
    "resumptions",
    harm="One row joins an old observation to another step's outcome, and an ending in between is lost.",
    fix="let learn end by its budget, since the step on which a callback stops it is never stored: call it for short "
    "stretches with reset_num_timesteps=False, and test your condition between them. Leave the env alone meanwhile",
    unless="one wrong row for each resumption is a price that you accept",
    notebook="07_silent_today",
)
EVAL_SHARES_TRAIN_ENV = Fault(
    "eval-shares-train-env",
    "error",
    "evaluations during training",
    harm="Each evaluation abandons the episodes in progress, and the learner goes on as if it hadn't.",
    fix="make a second env for evaluation",
    unless="",
    notebook="08_eval_vs_training",
    within="in",
    spoils=("obs-stale",),
)
_LOSSY = "the observation loses information in the cast to its space's dtype"


def examine_rows(cells: Cells, wrong: Array, truth: Parts, stored: Parts, later: Parts | None, name: str) -> None:
    """Explain the `wrong` (T, N) cells. `later` (T, N, ...) is what a reused array held by the time of storing."""
    if not wrong.any():
        return
    lossy = wrong & ~rows_differ(cast_like(truth, stored), stored, axes=2)
    aliased = np.zeros_like(wrong) if later is None else wrong & ~lossy & ~rows_differ(later, stored, axes=2)
    cells.enter(OBS_CAST_LOSSY, _LOSSY, lossy, truth, stored, dtypes=_dtypes(truth, stored))
    cells.enter(OBS_ALIASED, "the env reuses its array, and the next step overwrites it,", aliased, truth, stored)
    summary = f"the stored {name} isn't the one of that step"
    cells.enter(UNEXPLAINED_MISMATCH, summary, wrong & ~lossy & ~aliased, truth, stored)


@check("env", FinalObservation, [OBS_ALIASED])
def examine_final(final: FinalObservation, ledger: Ledger) -> None:
    ledger.examined(OBS_ALIASED, 1)
    if not (identical(final.given, final.kept) or ledger.count_if_well_known(OBS_ALIASED, 1)):
        summary = "the env reuses its array, so the reset overwrites an episode's final observation,"
        ledger.found(OBS_ALIASED, _sighting(summary, final.step, final.env, final.given, final.kept))


@check("env", Cast, [OBS_CAST_LOSSY])
def examine_cast(cast: Cast, ledger: Ledger) -> None:
    # Every lossy cast is handed in, but few of the others, so the buffer's rows give the number of chances.
    ledger.examined(OBS_CAST_LOSSY, lossless := same(cast.given, cast.kept))
    if not (lossless or ledger.count_if_well_known(OBS_CAST_LOSSY, 1)):
        sighting = _sighting(_LOSSY, cast.step, cast.env, cast.given, cast.kept)
        sighting.details["dtypes"] = _dtypes(cast.given, cast.kept)
        ledger.found(OBS_CAST_LOSSY, sighting)


@check("storage", Resumption, {TRANSITION_DROPPED: "training didn't go on from an earlier call of learn"})
def examine_resumption(resumption: Resumption, ledger: Ledger) -> None:
    if not _is_about_evaluation(resumption):
        _enter_resumption(resumption, TRANSITION_DROPPED, ledger)


@check("evaluation", Resumption, {EVAL_SHARES_TRAIN_ENV: "no evaluation ran between two training steps"})
def examine_interruption(resumption: Resumption, ledger: Ledger) -> None:
    if _is_about_evaluation(resumption):
        _enter_resumption(resumption, EVAL_SHARES_TRAIN_ENV, ledger)


def _is_about_evaluation(resumption: Resumption) -> bool:
    return resumption.evaluated and (resumption.shared or same(resumption.shown, resumption.believed))


def _enter_resumption(resumption: Resumption, fault: Fault, ledger: Ledger) -> None:
    stale = rows_differ(resumption.shown, resumption.believed, axes=1)
    ledger.examined(fault, 1)
    if not (resumption.shared or stale.any()):
        return
    summary = "training goes on from a stale observation, after a step or reset that the learner never stored,"
    if resumption.shared:
        summary = "the training env is stepped between two training steps"
    env = int(stale.argmax())
    sighting = _sighting(summary, resumption.step, env, pick(resumption.shown, env), pick(resumption.believed, env))
    if not stale.any():
        sighting.details = {"first at": f"step {resumption.step:,}"}
    ledger.found(fault, sighting)


def _dtypes(given: Parts, kept: Parts) -> str:
    changed = {f"{given[key].dtype} to {kept[key].dtype}" for key in given if given[key].dtype != kept[key].dtype}
    return ", ".join(sorted(changed))


def _sighting(summary: str, step: int, env: int, given: Parts, kept: Parts) -> Sighting:
    gave, got = brief_apart(given, kept)
    details = {"first at": f"step {step:,}, env {env}", "env gave": gave, "learner": f"got {got}"}
    return Sighting(summary, 1, details, pd.DataFrame([{"step": step, "env": env, "given": gave, "kept": got}]))
