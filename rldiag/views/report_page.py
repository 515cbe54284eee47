"""A report as HTML."""

import pandas as pd

from rldiag.checks.catalog import faults
from rldiag.findings import Finding
from rldiag.verdicts import Verdicts
from rldiag.views import report_text
from rldiag.views.templating import fill

EVIDENCE_ROWS = 6


def render(verdicts: Verdicts, preface: str, stands_alone: bool = False) -> str:
    """A page that `stands_alone` is for a reader who has neither the run nor the notebooks."""

    def details(finding: Finding) -> dict[str, str]:
        if not stands_alone:
            return finding.details
        harm = {"harm": faults()[finding.code].harm} if finding.code in faults() else {}
        own = {label: words for label, words in finding.details.items() if label != "more"}
        return {label: words for label, words in own.items() if label not in ("fix", "unless")} | harm | own

    values = {"whole": verdicts.whole(), "parts": verdicts.several(), "preface": preface, "unfolded": stands_alone}
    return fill("report.html", text=report_text, table=_table, rows_shown=_rows_shown, details=details, **values)


def _table(evidence: pd.DataFrame) -> str:
    return evidence.head(EVIDENCE_ROWS).to_html(index=False, border=0, float_format="{:.5g}".format)


def _rows_shown(evidence: pd.DataFrame) -> str:
    return f": the first {EVIDENCE_ROWS} rows" if len(evidence) > EVIDENCE_ROWS else ""
