"""A report as HTML."""

from rldiag.checks.ledger import Outcome
from rldiag.views import report_text
from rldiag.views.templating import fill


def render(outcome: Outcome, evidence_rows: int = 6, unfolded: bool = False) -> str:
    tables = [
        finding.evidence.head(evidence_rows).to_html(index=False, border=0, float_format="{:.5g}".format)
        for finding in outcome.findings
    ]
    return fill(
        "report.html",
        outcome=outcome,
        unfolded=unfolded,
        findings=zip(outcome.findings, tables, strict=True),
        summary=report_text.summary(outcome),
        amount=report_text.amount,
        skips=report_text.skips_by_reason(outcome),
    )
