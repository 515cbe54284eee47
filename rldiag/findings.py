"""The four things that a check can come to: a finding, a pass, a skip or a crash."""

import re
import textwrap
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from rldiag.evidence.saved import saved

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


@saved("Finding")
@dataclass(frozen=True, eq=False)
class Finding:
    code: str
    severity: Severity
    message: str  # one line that stands alone
    evidence: pd.DataFrame = field(repr=False)
    details: dict[str, str] = field(repr=False)  # label: sentence, in reading order
    alternatives: tuple[str, ...] = ()  # codes of other causes that give the same numbers

    def __str__(self) -> str:
        lines = [f"{self.severity.upper()} {self.code}: {self.message}"]
        lines += [labelled(label, text) for label, text in self.details.items()]
        return "\n".join(lines)


@saved("Passed")
@dataclass(frozen=True)
class Passed:
    code: str
    examined: int  # how many times the fault would have shown, had it been there
    unit: str


@saved("Skipped")
@dataclass(frozen=True)
class Skipped:
    code: str
    reason: str


@saved("Crashed")
@dataclass(frozen=True)
class Crashed:
    code: str  # the check, or the part of the recorder, that raised
    error: str
    traceback: str = field(repr=False)


def labelled(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        width=110,
        initial_indent=f"  {label:<9} ",
        subsequent_indent=" " * 12,
        break_on_hyphens=False,
        break_long_words=False,
    )


def counted(number: int, plural: str) -> str:
    return f"{number:,} {re.sub(r's(?= with|$)', '', plural, count=1) if number == 1 else plural}"
