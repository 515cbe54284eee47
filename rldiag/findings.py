"""The four things that a check can come to, a finding, a pass, a skip or a crash, and a learner's verdict."""

import re
import textwrap
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from rldiag.evidence.equations import Equation
from rldiag.evidence.feed import STAGES, Stage
from rldiag.evidence.health import Standout, empty_table
from rldiag.evidence.saved import saved
from rldiag.evidence.text import printable

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Fault:
    """What is true of a finding's code in every run. Each stands beside the check that looks for it."""

    code: str
    severity: Severity
    unit: str  # what the check counts, in the plural
    harm: str
    fix: str
    unless: str  # when the behaviour is legitimate
    notebook: str
    within: str = "at"  # "at 3 of 4 episode ends", "in 1 of 2 files"
    spoils: tuple[str, ...] = ()  # the codes that would be its mere effects, and can't be judged beside it
    fix_in_jax: str = ""  # where `fix` names torch's functions

    def __post_init__(self) -> None:
        AS_FIRST_DECLARED.setdefault(self.code, self)


# By code. A check may report a variation, with a fix that suits its own evidence.
AS_FIRST_DECLARED: dict[str, Fault] = {}


@saved("Finding")
@dataclass(frozen=True, eq=False)
class Finding:
    """A fault that was found."""

    code: str
    severity: Severity
    message: str  # one line that stands alone
    evidence: pd.DataFrame = field(repr=False)
    details: dict[str, str] = field(repr=False)  # label: sentence, in reading order
    alternatives: tuple[str, ...] = ()  # codes of other causes that give the same numbers
    location: str | None = None  # "train.py:212", the user's own line nearest to the cause
    source: str | None = None  # the code on that line

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, labels: Container[str] | None = None) -> str:
        """The message, and under it the details: all, or those with these labels."""
        lines = [printable(f"{self.severity.upper()} {self.code}: {self.message}")]
        for label, text in self.details.items():
            if labels is None or label in labels:
                lines.append(labelled(label, text))
                if label == "line" and self.source:
                    lines.append(f"{'|':>11} {printable(self.source)}")
        return "\n".join(lines)


@saved("Passed")
@dataclass(frozen=True)
class Passed:
    """A fault that had chances to show, and didn't."""

    code: str
    examined: int  # how many times the fault would have shown, had it been there
    unit: str


@saved("Skipped")
@dataclass(frozen=True)
class Skipped:
    """A fault that had no chance to show."""

    code: str
    reason: str
    applies: bool = True  # not a recurrent check on a feed-forward policy, say


@saved("Crashed")
@dataclass(frozen=True)
class Crashed:
    """A fault in rldiag itself."""

    code: str  # the check, or the part of the recorder, that raised
    error: str
    traceback: str = field(repr=False)


@saved("Outcome")
@dataclass
class Outcome:
    """The verdict on one learner, or on one folder of logs."""

    findings: list[Finding] = field(default_factory=list)
    passed: list[Passed] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    crashed: list[Crashed] = field(default_factory=list)
    seen: dict[str, int] = field(default_factory=dict)  # "steps": 9, "terminations": 3
    remarks: list[str] = field(default_factory=list)  # what the reader should know, though it is no finding
    subject: str = "an empty recording"
    not_examined: dict[Stage, str] = field(default_factory=lambda: dict.fromkeys(STAGES, "nothing was recorded"))
    unverified: str = ""  # why what had to be compared never was
    idle: bool = False
    recovered: dict[str, float] = field(default_factory=dict)  # gamma, clip_range and the like: those found
    ignored: list[Finding] = field(default_factory=list)  # at the user's wish
    equations: list[Equation] = field(default_factory=list)  # that the learner was found to follow
    health: pd.DataFrame = field(default_factory=empty_table, repr=False, compare=False)  # measurements, by env step
    standouts: list[Standout] = field(default_factory=list)  # among those: at most two, the gravest first

    @property
    def examined(self) -> list[Stage]:
        return [stage for stage in STAGES if stage not in self.not_examined]

    @property
    def codes(self) -> set[str]:
        return {finding.code for finding in self.findings if finding.severity != "note"}

    @property
    def is_verified(self) -> bool:
        """What had to be compared was, whatever came of it."""
        return bool(self.passed or self.ignored or self.codes) and not (self.crashed or self.unverified)

    @property
    def ok(self) -> bool:
        return self.is_verified and not self.codes


def labelled(label: str, text: str) -> str:
    return textwrap.fill(
        printable(text),
        width=110,
        initial_indent=f"  {label:<9} ",
        subsequent_indent=" " * 12,
        break_on_hyphens=False,
        break_long_words=False,
    )


def counted(number: int, plural: str) -> str:
    if number != 1:
        return f"{number:,} {plural}"
    either = plural if " of " in plural else plural.replace("s and ", " or ")
    return "1 " + re.sub(r"((?<=ss)e)?s(?= (with|of|during|logged) |$)", "", either, count=1)
