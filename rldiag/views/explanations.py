"""What each code means, for the terminal and for the manual."""

from collections.abc import Iterable

from rldiag.findings import Fault, labelled

NEVER = "no legitimate use is known"


def as_text(fault: Fault) -> str:
    notebook = f"notebooks/{fault.notebook}.ipynb; `rldiag lab` opens the notebooks"
    lines = {"harm": fault.harm, "fix": fault.fix, "unless": fault.unless or NEVER, "more": notebook}
    return "\n".join([f"{fault.severity.upper()} {fault.code}", *(labelled(*line) for line in lines.items())])


def as_markdown(faults: Iterable[Fault]) -> str:
    """A table for a page in docs/."""
    rows = [["Code", "Severity", "Harm", "Fix", "Legitimate when", "Notebook"], ["---"] * 6]
    for fault in faults:
        link = f"[{fault.notebook[:2]}](../notebooks/{fault.notebook}.ipynb)"
        rows.append([f"`{fault.code}`", fault.severity, fault.harm, fault.fix, fault.unless or NEVER, link])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
