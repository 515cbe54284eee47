"""Does the run write over its own logs, or over its best model?"""

from dataclasses import replace

import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import brief_pair
from rldiag.evidence.resuming import BestScore, LogFile
from rldiag.findings import Fault, counted

LOG_OVERWRITTEN = Fault(
    "log-overwritten",
    "warning",
    "files",
    harm="Rows, or the best weights, are gone for good, and what is left looks like the whole run.",
    fix="give each monitor a file of its own, and each resumed stretch a folder of its own",
    unless="",
    notebook="12_resuming",
    within="in",
)
SHARED = replace(LOG_OVERWRITTEN, fix="give each monitor a file of its own, as make_vec_env(monitor_dir=folder) does")
ERASING_FIXES = {
    "monitor": "when you resume, pass override_existing=False to Monitor, or give it a new file",
    "progress": "when you resume, give configure a new folder; rldiag.load(first, second) reads both as one run",
    "evaluations": "when you resume, give EvalCallback a new log_path; rldiag.load(first, second) reads both",
}
WORSE = replace(
    LOG_OVERWRITTEN,
    fix="a new EvalCallback knows no best score: before you resume, set its best_mean_reward to the best so far, or "
    "give it a new best_model_save_path",
)


@check("logging", LogFile, [LOG_OVERWRITTEN])
def examine_file(file: LogFile, ledger: Ledger) -> None:
    fault = SHARED if file.writers > 1 else replace(LOG_OVERWRITTEN, fix=ERASING_FIXES[file.kind])
    ledger.examined(fault, 1)
    if file.writers > 1 or file.erased:
        summary = f"the resumed run erases its own {counted(file.erased, 'rows')} from {file.name},"
        summary = f"{file.writers} monitors write over each other in {file.name}," if file.writers > 1 else summary
        evidence = pd.DataFrame([{"file": file.name, "writers": file.writers, "erased": file.erased}])
        ledger.found(fault, Sighting(summary, 1, {}, evidence))


@check("logging", BestScore, [LOG_OVERWRITTEN])
def examine_best(best: BestScore, ledger: Ledger) -> None:
    ledger.examined(WORSE, 1)
    if not best.now < best.before - 1e-5 * abs(best.before):
        return
    before, now = brief_pair(best.before, best.now)
    summary = f"{best.file} was replaced by a worse model, which scored {now} against {before},"
    steps = {"better": best.step_before, "worse": best.step_now}
    details = {which: f"is of step {step:,}" for which, step in steps.items() if step is not None}
    evidence = pd.DataFrame([{"file": best.file, "was": best.before, "is": best.now}])
    # Of all that a resume overwrites, this is the loss to name first.
    ledger.found_first(WORSE, Sighting(summary, 1, details, evidence))
