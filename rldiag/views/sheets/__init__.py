"""Each kind of evidence as rows that a stepper can show."""

from rldiag.checks import evaluation_curves
from rldiag.evidence.run import Run
from rldiag.recording import Recording
from rldiag.views.sheets import decisions, evaluations, metrics, rollouts, transitions, viewings
from rldiag.views.sheets.sheet import Binder


def binders_of(evidence: Recording | Run) -> list[Binder]:
    if isinstance(evidence, Run):
        binders = [evaluations.binder(evaluation_curves.traced(evidence)[0])]
    else:
        binders = [
            rollouts.binder(evidence.rollouts),
            transitions.binder(evidence.transitions),
            evaluations.binder(evidence.evaluations),
            decisions.binder(evidence.decisions),
            viewings.binder(evidence.viewings),
            metrics.binder(evidence.values, evidence.readings),
        ]
    return [binder for binder in binders if binder.pages]
