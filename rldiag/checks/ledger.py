"""Running totals for a set of checks, so that a long run can be checked piece by piece."""

import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import SupportsInt

import pandas as pd

from rldiag.evidence.saved import saved
from rldiag.findings import SEVERITIES, Crashed, Fault, Finding, Passed, Skipped, counted

EVIDENCE_ROWS = 1000
ENOUGH_ROWS = 100


@dataclass
class Sighting:
    """A fault as first seen. Later sightings add to its count and, up to a limit, to its evidence."""

    summary: str  # completed by "at 3 of 4 episode ends"
    count: int
    details: dict[str, str]
    evidence: pd.DataFrame
    alternatives: tuple[str, ...] = ()


@saved("Outcome")
@dataclass
class Outcome:
    findings: list[Finding]
    passed: list[Passed]
    skipped: list[Skipped]
    crashed: list[Crashed]
    seen: dict[str, int]  # "steps": 9, "terminations": 3
    remarks: list[str]  # what the reader should know, though it is no finding


@dataclass(slots=True)
class Guard:
    """A class, because it is entered several times a step and a generator costs more."""

    ledger: "Ledger"
    part: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception):
            self.ledger.crashed(self.part, error)
        return isinstance(error, Exception)


@dataclass
class Ledger:
    faults: dict[str, Fault] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    chances: Counter[str] = field(default_factory=Counter)
    sightings: dict[str, Sighting] = field(default_factory=dict)
    crashes: dict[str, Crashed] = field(default_factory=dict)
    seen: Counter[str] = field(default_factory=Counter)
    remarks: list[str] = field(default_factory=list)

    def _enter(self, fault: Fault) -> None:
        """A finding keeps the severity and the unit of its first sighting."""
        if fault.code not in self.sightings:
            self.faults[fault.code] = fault

    def skip(self, faults: Iterable[Fault], reason: str) -> None:
        """Say why these checks are skipped, should they end with nothing examined. The last reason stands."""
        for fault in faults:
            self._enter(fault)
            self.reasons[fault.code] = reason

    def examined(self, fault: Fault, chances: SupportsInt) -> None:
        self._enter(fault)
        self.chances[fault.code] += int(chances)

    def found(self, fault: Fault, sighting: Sighting) -> None:
        self._enter(fault)
        first = self.sightings.setdefault(fault.code, sighting)
        if first is not sighting:
            first.count += sighting.count
            first.alternatives = tuple(code for code in first.alternatives if code in sighting.alternatives)
            alike = first.evidence.columns.equals(sighting.evidence.columns)
            if alike and len(first.evidence) < EVIDENCE_ROWS:
                first.evidence = pd.concat([first.evidence, sighting.evidence], ignore_index=True)
        first.evidence = first.evidence.head(EVIDENCE_ROWS).copy()

    def count_if_well_known(self, fault: Fault, count: int) -> bool:
        """A fault may recur on every step, and a table for each would slow the run."""
        known = self.sightings.get(fault.code)
        if known is None or known.count < ENOUGH_ROWS:
            return False
        known.count += count
        return True

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)

    def crashed(self, part: str, error: Exception) -> None:
        text = "".join(traceback.format_exception(error))
        self.crashes.setdefault(part, Crashed(part, f"{type(error).__name__}: {error}", text))

    def guarded(self, part: str) -> "Guard":
        """A fault inside rldiag goes to the report, never to the user's program."""
        return Guard(self, part)

    def outcome(self) -> Outcome:
        commonest = sorted(self.sightings.items(), key=lambda item: -item[1].count)
        findings = [self._finding(self.faults[code], sighting) for code, sighting in commonest]
        findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
        rivals = {code: finding.code for finding in findings for code in finding.alternatives}
        passed, skipped = [], []
        for code, fault in self.faults.items():
            if code in self.sightings or code in self.crashes:
                continue
            if code in rivals:
                skipped.append(Skipped(code, f"this data can't tell it from {rivals[code]}"))
            elif self.chances[code]:
                passed.append(Passed(code, self.chances[code], fault.unit))
            else:
                skipped.append(Skipped(code, self.reasons.get(code, f"there were no {fault.unit} to examine")))
        return Outcome(findings, passed, skipped, list(self.crashes.values()), dict(self.seen), list(self.remarks))

    def _finding(self, fault: Fault, sighting: Sighting) -> Finding:
        chances = max(self.chances[fault.code], sighting.count)
        message = f"{sighting.summary} {fault.within} {sighting.count:,} of {counted(chances, fault.unit)}"
        if sighting.alternatives:
            message += f"; this data can't tell that from {' or '.join(sighting.alternatives)}"
        details = {**sighting.details, "fix": fault.fix}
        if fault.unless and fault.severity != "note":
            details["unless"] = fault.unless
        details["more"] = f"finding.evidence (DataFrame), notebooks/{fault.notebook}.ipynb"
        return Finding(fault.code, fault.severity, message, sighting.evidence, details, sighting.alternatives)
