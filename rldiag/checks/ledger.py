"""Running totals for a learner's checks, so that a long run can be checked piece by piece."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import SupportsInt

import pandas as pd

from rldiag.evidence.equations import Equation
from rldiag.evidence.feed import Stage
from rldiag.evidence.games import Game
from rldiag.evidence.objectives import Choice
from rldiag.evidence.source_line import code_at
from rldiag.findings import SEVERITIES, Fault, Finding, Skipped, counted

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
    location: str | None = None  # if it is nearer to the cause than that of the evidence at hand


@dataclass
class Ledger:
    """What the checks have examined, found and skipped, by code."""

    seen: Counter[str] = field(default_factory=Counter)
    remarks: list[str] = field(default_factory=list)
    faults: dict[str, Fault] = field(default_factory=dict)
    skips: dict[str, Skipped] = field(default_factory=dict)
    chances: Counter[str] = field(default_factory=Counter)
    sightings: dict[str, Sighting] = field(default_factory=dict)
    recovered: dict[str, float] = field(default_factory=dict)  # the settings that the targets were last found to follow
    coefficients: dict[str, float] = field(default_factory=dict)  # the same, of the loss and the target network's blend
    equations: dict[tuple[str, str | None], Equation] = field(default_factory=dict)  # by name and line
    takes_least: bool = False  # its targets and its greedy actions both take the least value, so its rewards are costs
    unread: list[str] = field(default_factory=list)  # why a trained network can't be vouched for; any forbids an OK
    # A check's word on a whole stage, which overrides a source's: why it wasn't examined, or None if nothing is amiss.
    stage_rulings: dict[Stage, str | None] = field(default_factory=dict)
    needless: set[Stage] = field(default_factory=set)  # the learner has no such stage, so an OK doesn't wait for it
    absences: dict[type, tuple[bool, str]] = field(default_factory=dict)  # as from `Feed.expect`, which they override
    players: int = 1  # as `Feed.players`
    clock: str = "env step"  # as `Feed.clock`
    is_jax: bool = False  # as `Feed.is_jax`
    game: Game = field(default_factory=Game)  # what the env's steps show of two players
    next_choices: set[Choice | None] = field(default_factory=set)  # which of the next actions' values targets take
    is_midway: bool = False  # the run goes on, so what hasn't happened yet still may
    comparisons: int = 0  # by all checks together
    location: str | None = None  # of the evidence at hand

    def skip(self, faults: Iterable[Fault], reason: str, applies: bool = True) -> None:
        """Say why these checks are skipped, should they end with nothing examined. The last reason stands."""
        self.skips |= {fault.code: Skipped(fault.code, reason, applies) for fault in faults}

    def examined(self, fault: Fault, chances: SupportsInt) -> None:
        """Count chances that a fault had to show. A finding keeps the severity, unit and fix of its first sighting."""
        if fault.code not in self.sightings:
            self.faults[fault.code] = fault
        self.chances[fault.code] += int(chances)
        self.comparisons += int(chances)

    def found(self, fault: Fault, sighting: Sighting) -> None:
        """Report a fault. A later sighting adds its count and rows to the first."""
        self.examined(fault, 0)
        self.comparisons += 1
        sighting.location = sighting.location or self.location
        first = self.sightings.setdefault(fault.code, sighting)
        if first is not sighting:
            first.count += sighting.count
            first.alternatives = tuple(code for code in first.alternatives if code in sighting.alternatives)
            alike = first.evidence.columns.equals(sighting.evidence.columns)
            if alike and len(first.evidence) < EVIDENCE_ROWS:
                first.evidence = pd.concat([first.evidence, sighting.evidence], ignore_index=True)
        first.evidence = first.evidence.head(EVIDENCE_ROWS).copy()

    @property
    def codes_found(self) -> set[str]:
        """The codes with a finding so far, for a check whose wording depends on another module's verdict."""
        return set(self.sightings)

    @property
    def failing_codes(self) -> set[str]:
        """Those of them that are errors or warnings."""
        return {code for code in self.sightings if self.faults[code].severity != "note"}

    def remark(self, text: str, opening: str = "") -> None:
        """Tell the reader something that is no finding, unless a remark with the same `opening` words was made."""
        if not any(known.startswith(opening or text) for known in self.remarks):
            self.remarks.append(text)

    def state(self, equation: Equation) -> None:
        """Add an equation to the report's algorithm, in place of an earlier one of its name and line."""
        self.equations[equation.name, equation.location] = equation

    def has_stated(self, name: str, location: str | None) -> bool:
        return (name, location) in self.equations

    def count_together(self, unit: str, *parts: str) -> None:
        """Report the counts of `parts` that were seen as one count of `unit`."""
        if count := sum(self.seen.pop(part, 0) for part in parts):
            self.seen[unit] += count

    def void_chances(self, fault: Fault) -> None:
        """Forget the chances that were counted, so that the check is skipped and not passed. A finding stands."""
        self.chances[fault.code] = 0

    def name_cause(self, fault: Fault, cause: str, fix: str, location: str | None) -> None:
        """Give the finding on this fault, if there is one, a cause outside the learner, and the fix and line for it."""
        if (sighting := self.sightings.get(fault.code)) is None:
            return
        sighting.details["cause"], sighting.location = cause, location or sighting.location
        found = self.faults[fault.code]
        # An error's exception is about the learner's code, which isn't at fault here.
        self.faults[fault.code] = replace(found, fix=fix, unless=found.unless if found.severity == "warning" else "")

    def reword(self, code: str, change: Callable[[str], str], fix: str | None, notebook: str | None) -> None:
        """Put a finding in the words of another kind of learner. A fix for a cause outside the learner stays."""
        sighting, fault = self.sightings[code], self.faults[code]
        fix = fault.fix if fix is None or "cause" in sighting.details else fix
        sighting.summary = change(sighting.summary)
        sighting.details = {label: change(text) for label, text in sighting.details.items()}
        self.faults[code] = replace(fault, unit=change(fault.unit), fix=fix, notebook=notebook or fault.notebook)

    def explain_skips(self, reasons: dict[str, str]) -> None:
        """Give, by code, a better reason for another module's checks, should they end with nothing examined."""
        self.skips |= {code: Skipped(code, reason) for code, reason in reasons.items()}

    def has_found(self, fault: Fault) -> bool:
        return fault.code in self.sightings

    def withdraw(self, fault: Fault) -> None:
        """Forget what was examined and found, for a check that has a better explanation of the same cause."""
        self.sightings.pop(fault.code, None)
        self.chances[fault.code] = 0

    def withdraw_if(self, fault: Fault, summary: str) -> None:
        """Turn a finding with just this summary into a pass, for a check that has shown it to be legitimate."""
        if fault.code in self.sightings and self.sightings[fault.code].summary == summary:
            del self.sightings[fault.code]

    def found_first(self, fault: Fault, sighting: Sighting) -> None:
        """Report a fault, and let this sighting lead the finding even if another came before it."""
        if (earlier := self.sightings.pop(fault.code, None)) is not None:
            sighting.count += earlier.count
            sighting.details.setdefault("also", earlier.summary.rstrip(","))
        self.found(fault, sighting)

    def found_over_note(self, fault: Fault, sighting: Sighting) -> None:
        """Report a fault, in place of any note with the same code."""
        if fault.code not in self.failing_codes:
            self.sightings.pop(fault.code, None)
        self.found(fault, sighting)

    def count_if_well_known(self, fault: Fault, count: int) -> bool:
        """Only add to a finding's count if it has enough rows already, and return whether that was so.

        A fault may recur on every step, and a table for each would slow the run.
        """
        known = self.sightings.get(fault.code)
        if known is None or known.count < ENOUGH_ROWS:
            return False
        known.count += count
        return True

    def set_effects_aside(self) -> None:
        """Turn findings that are mere effects of another into skips, so that one cause gives one finding."""
        for cause in [self.faults[code] for code in self.sightings]:
            for code in cause.spoils:
                if self.sightings.pop(code, None) is not None:
                    self.chances[code], self.skips[code] = 0, Skipped(code, f"{cause.code} spoils the numbers for it")

    def findings(self) -> list[Finding]:
        """Word the findings: the gravest first, and then the commonest."""
        commonest = sorted(self.sightings.items(), key=lambda item: -item[1].count)
        findings = (self._finding(self.faults[code], sighting) for code, sighting in commonest)
        return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))

    def _finding(self, fault: Fault, sighting: Sighting) -> Finding:
        chances = max(self.chances[fault.code], sighting.count)
        message = f"{sighting.summary} {fault.within} {sighting.count:,} of {counted(chances, fault.unit)}"
        if sighting.alternatives:
            message += f"; this data can't tell that from {' or '.join(sighting.alternatives)}"
        details = {**({"line": sighting.location} if sighting.location else {}), **sighting.details}
        details["fix"] = (self.is_jax and fault.fix_in_jax) or fault.fix
        if fault.unless and fault.severity != "note":
            details["unless"] = fault.unless
        details["more"] = f"finding.evidence (DataFrame), notebooks/{fault.notebook}.ipynb"
        evidence, alternatives, location = sighting.evidence, sighting.alternatives, sighting.location
        return Finding(
            fault.code, fault.severity, message, evidence, details, alternatives, location, code_at(location)
        )
