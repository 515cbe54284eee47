"""Values handed to a logger, and what became of each."""

from dataclasses import dataclass
from typing import Literal

from rldiag.evidence.saved import saved

Fate = Literal["written", "overwritten", "never written"]


@saved("LoggedValue")
@dataclass(slots=True)
class LoggedValue:
    key: str
    value: float
    step: int  # the training step at which it was recorded
    by_algorithm: bool  # recorded by the learner's own loop, and not by a callback or the user's script
    evaluation: int | None  # which evaluation it reports, counted from 0
    fate: Fate = "never written"
    written_step: int | None = None  # the step that the dump stamped on it
    users: bool = False  # a metric of the user's own, and no part of an evaluation


@dataclass(slots=True)
class LoggedEvaluation:
    """One evaluation, through whichever of its values fared worst."""

    index: int
    key: str
    value: float
    step: int
    fate: Fate
    written_step: int | None  # None also where it was written to a row that has no step
    run: str = ""  # where it comes from a folder of runs


@saved("Reading")
@dataclass(slots=True)
class Reading:
    """A value that a callback logged after it had looked at an env that had just reset itself."""

    key: str
    value: float
    step: int
    source: str  # what it looked at
    at_end: float  # what that held as the episode ended
    after_reset: float
