"""Where did the first NaN or infinity enter?"""

from dataclasses import replace

import pandas as pd

from rldiag.checks import log_curves
from rldiag.checks.catalog import check
from rldiag.checks.env.exploration import recipe
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.experiments import EnvFiniteness
from rldiag.evidence.run import Run
from rldiag.evidence.updates import Finiteness
from rldiag.findings import Fault

NON_FINITE_VALUE = Fault(
    "non-finite-value",
    "error",
    "steps and losses",
    harm="One such number reaches every weight in a step or two, and the run learns nothing from then on.",
    fix="fix the place where it first appears: guard the division, logarithm or root, or skip a batch of one row",
    unless="",
    notebook="10_the_update",
    within="in",
    spoils=(
        *("unexplained-mismatch", "action-mismatch", "train-mode-mismatch"),
        *("gradients-not-cleared", "parameters-not-trained", "target-network-stale"),
    ),
)
NOT_FINITE = replace(
    NON_FINITE_VALUE,
    unit="runs",
    fix="run it again under `rldiag run`, which names the line where it enters",
    spoils=(),
)
FIXES = {
    "observation": "make the env return finite observations: guard its divisions, and bound a state that can diverge",
    "reward": "make the env return finite rewards: guard its divisions and logarithms",
    "action": "guard what turns the network's output into an action: clamp a log std, and keep a variance above zero",
    "loss": "guard that operation: add an epsilon, clamp its argument, and don't standardise a batch of one row",
    "gradient": "add an epsilon inside sqrt, log, pow and norm, also in the branch that where() doesn't take",
}


@check("env", EnvFiniteness, [NON_FINITE_VALUE])
@check("update", Finiteness, [NON_FINITE_VALUE])
def examine(seen: Finiteness, ledger: Ledger) -> None:
    """Report where the first NaN or infinity entered a run."""
    fault = replace(NON_FINITE_VALUE, unit="steps") if isinstance(seen, EnvFiniteness) else NON_FINITE_VALUE
    ledger.examined(fault, seen.looked_at)
    if seen.entered is None and seen.skipped:
        ledger.skip(
            [fault],
            f"the last {seen.skipped} losses weren't finite, which is too few to tell a fault from a gradient scaler's "
            "warm-up",
        )
    if seen.entered is not None:
        details = {"first at": f"{ledger.clock} {seen.step:,}", "entered": f"in the {seen.entered}: {seen.what}"}
        evidence = pd.DataFrame([{"step": seen.step, "entered": seen.entered, "what": seen.what}])
        summary = f"the first NaN or infinity is in the {seen.entered}, at step {seen.step:,},"
        if seen.skipped:
            details["effect"] = (
                f"the last {seen.skipped:,} such losses moved no weight, as a gradient scaler skips them"
            )
        if isinstance(seen, EnvFiniteness) and seen.actions is not None:
            details |= {
                "repeat": recipe(seen.seed, seen.actions, seen.reset),
                **({"layer": str(seen.layer)} if seen.layer else {}),
            }
            evidence = evidence.assign(seed=seen.seed, actions=[seen.actions])
        ledger.found(replace(fault, fix=FIXES[seen.entered]), Sighting(summary, 1, details, evidence))


@check("logging", Run, {NOT_FINITE: "no loss was logged"})
def examine_curves(run: Run, ledger: Ledger) -> None:
    """Report logged curves that stop being finite, and stay so."""
    for name, curves in run._curves.items():
        spoiled = [
            (curve, place) for curve in curves.values() if (place := log_curves.not_finite_from(curve)) is not None
        ]
        ledger.examined(NOT_FINITE, bool(spoiled) or any(map(log_curves.LOSS.search, curves)))
        if spoiled:
            rows = [(name, curve.tag, curve.steps[place], curve.values[place]) for curve, place in spoiled]
            evidence = pd.DataFrame(rows, columns=["run", "tag", "step", "value"]).sort_values("step", kind="stable")
            first = evidence.iloc[0]
            details = {
                "first at": f"{log_curves.step_in_words(first.step)} of {name}, where {first.tag} is {first.value}"
            }
            summary = "a curve turns NaN or infinite, and stays so,"
            ledger.found(NOT_FINITE, Sighting(summary, 1, details, evidence.astype({"step": "Int64"})))
