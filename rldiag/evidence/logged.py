"""Values handed to a logger, and what became of each."""

from dataclasses import dataclass, field
from typing import Literal

from rldiag.evidence.saved import saved

Fate = Literal["written", "overwritten", "never written"]


@saved("LoggedValue", keep_first=2048)
@dataclass(slots=True)
class LoggedValue:
    """One call of a logger's `record`."""

    key: str
    value: float
    step: int  # the training step at which it was recorded
    by_algorithm: bool  # recorded by the learner's own loop, and not by a callback or the user's script
    evaluation: int | None  # which evaluation it reports, counted from 0
    fate: Fate = "never written"
    written_step: int | None = None  # the step that the dump stamped on it
    users: bool = False  # a metric of the user's own, and no part of an evaluation
    location: str | None = None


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
    location: str | None = None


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
    location: str | None = None


@saved("Readings", keep_first=1)
@dataclass
class Readings:
    """It grows as the run goes on. A key has readings only while every value of it follows from a reset env."""

    by_key: dict[str, list[Reading]] = field(default_factory=dict)
    chances: int = 0  # the values that were logged right after an ending


@saved("EvaluationLog", keep_first=1)
@dataclass
class EvaluationLog:
    """The values that report evaluations. It grows, and their fates change, as the run goes on."""

    values: list[LoggedValue] = field(default_factory=list)

    def evaluations(self) -> list[LoggedEvaluation]:
        worst: dict[int, LoggedValue] = {}
        for value in self.values:
            if value.evaluation is not None:
                worst[value.evaluation] = max(worst.get(value.evaluation, value), value, key=_harm)
        return [
            LoggedEvaluation(
                index, value.key, value.value, value.step, value.fate, value.written_step, "", value.location
            )
            for index, value in enumerate(worst.values())
        ]


def _harm(value: LoggedValue) -> tuple[bool, bool]:
    return value.fate != "written", value.written_step != value.step
