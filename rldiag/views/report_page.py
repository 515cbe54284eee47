"""A report as HTML."""

import pandas as pd

from rldiag.verdicts import Verdicts
from rldiag.views import report_text
from rldiag.views.templating import fill


def render(verdicts: Verdicts, preface: str, evidence_rows: int = 6, unfolded: bool = False) -> str:
    def table(evidence: pd.DataFrame) -> str:
        return evidence.head(evidence_rows).to_html(index=False, border=0, float_format="{:.5g}".format)

    values = {"whole": verdicts.whole(), "parts": verdicts.several(), "preface": preface, "unfolded": unfolded}
    return fill("report.html", text=report_text, table=table, **values)
