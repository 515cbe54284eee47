"""Write the table at the end of docs/findings.md from the checks."""

from pathlib import Path

from rldiag.checks.catalog import faults
from rldiag.views.explanations import as_markdown

PAGE = Path(__file__).resolve().parent.parent / "docs" / "findings.md"

if __name__ == "__main__":
    introduction = PAGE.read_text(encoding="utf-8").partition("| Code |")[0]
    PAGE.write_text(introduction + as_markdown(faults().values()), encoding="utf-8")
