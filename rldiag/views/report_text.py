"""A report as plain text, and the sentences that its HTML form shares."""

from rldiag.checks.ledger import Outcome
from rldiag.findings import Passed, counted, labelled


def render(outcome: Outcome) -> str:
    lines = [summary(outcome)]
    lines += [labelled("crashed", f"{crash.code}: {crash.error}") for crash in outcome.crashed]
    lines += [labelled("also", f"{remark}.") for remark in outcome.remarks]
    if outcome.passed:
        lines.append(labelled("passed", ", ".join(f"{one.code} ({amount(one)})" for one in outcome.passed)))
    lines += [labelled("skipped", f"{codes}: {reason}") for reason, codes in skips_by_reason(outcome).items()]
    return "\n\n".join([*map(str, outcome.findings), "\n".join(lines)])


def amount(passed: Passed) -> str:
    return counted(passed.examined, passed.unit)


def summary(outcome: Outcome) -> str:
    notes = sum(finding.severity == "note" for finding in outcome.findings)
    tallies = [f"{len(outcome.findings) - notes} failed"]
    tallies += [counted(notes, "notes")] if notes else []
    tallies += [f"{len(outcome.passed)} passed", f"{len(outcome.skipped)} skipped"]
    tallies += [f"{len(outcome.crashed)} crashed"] if outcome.crashed else []
    seen = ", ".join(counted(number, unit) for unit, number in outcome.seen.items())
    if not outcome.findings and not outcome.passed:
        return f"Nothing could be examined{f' in {seen}' if seen else ''}: {', '.join(tallies)}."
    return f"Checked{f' {seen}' if seen else ''}: {', '.join(tallies)}."


def skips_by_reason(outcome: Outcome) -> dict[str, str]:
    codes: dict[str, list[str]] = {}
    for skip in outcome.skipped:
        codes.setdefault(skip.reason, []).append(skip.code)
    return {reason: ", ".join(names) for reason, names in codes.items()}
