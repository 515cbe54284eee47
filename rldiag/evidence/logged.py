"""Values handed to a logger, and what became of each."""

from dataclasses import dataclass
from typing import Literal

Fate = Literal["written", "overwritten", "never written"]


@dataclass(slots=True)
class LoggedValue:
    key: str
    value: float
    step: int  # the training step at which it was recorded
    by_algorithm: bool  # recorded by the learner's own loop, and not by a callback or the user's script
    evaluation: int | None  # which evaluation it reports, counted from 0
    fate: Fate = "never written"
    written_step: int | None = None  # the step that the dump stamped on it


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
