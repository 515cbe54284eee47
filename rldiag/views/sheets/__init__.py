"""Each kind of evidence as rows that a stepper can show."""

from rldiag.recording import Recording
from rldiag.views.sheets import decisions, evaluations, rollouts
from rldiag.views.sheets.sheet import Binder


def sheets_of(recording: Recording) -> list[Binder]:
    binders = [
        rollouts.binder(recording.rollouts),
        evaluations.binder(recording.evaluations),
        decisions.binder(recording.decisions),
    ]
    found = [binder for binder in binders if binder.pages]
    if not found:
        raise ValueError(
            "subject holds no rollout, logged evaluation or recurrent prediction to step through; "
            "rldiag.check says why."
        )
    return found
