"""The result of every check, as text, HTML, JSON or a table."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import pandas as pd

from rldiag.checks.ledger import Outcome
from rldiag.evidence.run import Run
from rldiag.findings import Crashed, Finding, Passed, Skipped
from rldiag.recording import Recording
from rldiag.views import report_page, report_text


class Report:
    """What was found, and just as plainly what passed, what couldn't be examined and what crashed."""

    def __init__(self, outcome: Outcome, evidence: Recording | Run) -> None:
        self._outcome, self._evidence = outcome, evidence
        self.findings: list[Finding] = outcome.findings
        self.passed: list[Passed] = outcome.passed
        self.skipped: list[Skipped] = outcome.skipped
        self.crashed: list[Crashed] = outcome.crashed

    @property
    def codes(self) -> set[str]:
        """The codes of the errors and warnings. Notes are left out."""
        return {finding.code for finding in self.findings if finding.severity != "note"}

    @property
    def ok(self) -> bool:
        """Whether something was examined, with no error, warning or crash."""
        return bool(self.passed) and not self.codes and not self.crashed

    def raise_if_failed(self) -> None:
        """For use in a test: raise AssertionError, with the report as its message, unless `ok`."""
        if not self.ok:
            raise AssertionError(str(self))

    def to_text(self) -> str:
        return report_text.render(self._outcome)

    def to_html(self) -> str:
        return self._preface(lambda same: same) + report_page.render(self._outcome)

    def to_page(self) -> str:
        """A whole HTML file with plots and versions, and with no absolute path or host name."""
        from rldiag.views import shared_page

        return shared_page.render(self._outcome, self._evidence, self._preface)

    def _preface(self, reword: Callable[[Any], Any]) -> str:
        return ""

    def to_json(self) -> str:
        return json.dumps(self._document(), indent=2)

    def _document(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "seen": self._outcome.seen,
            "remarks": self._outcome.remarks,
            "findings": [_plain(finding) for finding in self.findings],
            "passed": [asdict(one) for one in self.passed],
            "skipped": [asdict(one) for one in self.skipped],
            "crashed": [asdict(one) for one in self.crashed],
        }

    def to_dataframe(self) -> pd.DataFrame:
        """One row for each check."""
        rows: list[tuple[str, str, str | None, str]] = [
            *((one.code, "found", one.severity, one.message) for one in self.findings),
            *((one.code, "crashed", None, one.error) for one in self.crashed),
            *((one.code, "passed", None, report_text.amount(one)) for one in self.passed),
            *((one.code, "skipped", None, one.reason) for one in self.skipped),
        ]
        return pd.DataFrame(rows, columns=["code", "status", "severity", "message"])

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()


def _plain(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "severity": finding.severity,
        "message": finding.message,
        "details": finding.details,
        "alternatives": finding.alternatives,
        "evidence": json.loads(finding.evidence.to_json(orient="records", double_precision=15)),
    }
