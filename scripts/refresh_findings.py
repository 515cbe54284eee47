"""Write the tables of docs/findings.md and docs/ways.md from the checks."""

from pathlib import Path

import ways

from rldiag.checks.catalog import faults
from rldiag.views.explanations import as_markdown

DOCS = Path(__file__).resolve().parent.parent / "docs"

if __name__ == "__main__":
    for name, table in {"findings.md": as_markdown(faults().values()), "ways.md": ways.as_markdown()}.items():
        introduction = (DOCS / name).read_text(encoding="utf-8").partition("| Code |")[0]
        (DOCS / name).write_text(introduction + table, encoding="utf-8")
