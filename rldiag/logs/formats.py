"""Tell a file's format, from its contents where they say, and hand it to its reader."""

from collections.abc import Callable
from pathlib import Path

from rldiag.logs import cells, charts, evaluations, events, limits, monitor, progress, rllib, tables, text
from rldiag.logs.contents import Contents

LOOKED_FOR = (
    "TensorBoard event files (*tfevents*), progress.csv, progress.json, *monitor.csv, evaluations.npz, "
    "RLlib's result.json, and CSV exports of TensorBoard or Weights & Biases"
)
SB3_CSV, SB3_JSON, RLLIB_CSV, RLLIB_JSON = "progress CSV", "progress JSON", "RLlib CSV", "RLlib JSON"
# Where formats hold the same values, the earlier gives the step, and the later the digits.
BY_PRECEDENCE = (events.FORMAT, SB3_JSON, RLLIB_JSON, SB3_CSV, RLLIB_CSV, charts.TENSORBOARD, charts.WANDB)
_HEADERS = {
    monitor.FORMAT: monitor.recognises,
    RLLIB_CSV: rllib.recognises,
    charts.TENSORBOARD: charts.from_tensorboard,
    charts.WANDB: charts.from_wandb,
    SB3_CSV: progress.recognises,
}
_TEXT_TABLES = (".csv", ".tsv")
PEEK_BYTES = limits.MB


def may_be_a_log(path: Path) -> bool:
    return "tfevents" in path.name or path.suffix.lower() in (*_TEXT_TABLES, ".json", ".jsonl", ".npz")


def read(path: Path, advance: Callable[[int], object]) -> Contents | None:
    """None for a file that is no log."""
    name, suffix = path.name.lower(), path.suffix.lower()
    if suffix == ".npz":
        return evaluations.read(path) if name == "evaluations.npz" or evaluations.recognises(path) else None
    if suffix in (".json", ".jsonl"):
        return _read_json(path)
    if "tfevents" in name and suffix not in _TEXT_TABLES:
        return None if suffix == ".profile-empty" else events.read(path, advance)
    return _read_table(path)


def _read_json(path: Path) -> Contents | None:
    first = text.lines_of(path, PEEK_BYTES)[:5]
    one_a_line = any(line.startswith('{"') for line in first)
    keyed = any(f'"{key}"' in line for line in first for key in (rllib.ITERATION, *progress.STEP_KEYS[:2]))
    named = path.name.lower() in ("progress.json", "result.json") and (one_a_line or not any(first))
    if not (named or (one_a_line and keyed)):
        return None
    contents = Contents(SB3_JSON)
    columns = progress.columns_of(text.json_rows(path, contents))
    if rllib.recognises(list(columns)):
        contents.format = RLLIB_JSON
        rllib.read(columns, contents)
    elif columns and path.name.lower() == "result.json" and not progress.recognises(list(columns)):
        return None
    else:
        progress.read(columns, None, contents)
    return contents


def _read_table(path: Path) -> Contents | None:
    first, name = text.lines_of(path, PEEK_BYTES), path.name.lower()
    headers = ((kind, tables.find_header(first, recognises)) for kind, recognises in _HEADERS.items())
    kind, header = next(((kind, header) for kind, header in headers if header), ("", None))
    if kind == SB3_CSV and header and "progress" not in name and not any("/" in name for name in header.names):
        return None  # Someone's table of results, with a column for each run's budget.
    if header is None and name.endswith("monitor.csv"):
        kind, header = monitor.FORMAT, monitor.missing_header(first)
    elif header is None and name == "progress.csv":
        kind, header = (
            SB3_CSV,
            tables.find_header(first, lambda names: all(cells.number(name) is None for name in names)),
        )
    if header is None:
        if kind and any(line.strip() and not line.startswith("#") for line in first):
            raise limits.Unreadable(
                f"it has no header{' with the columns r, l and t' if kind == monitor.FORMAT else ''}"
            )
        return Contents(kind) if kind else None
    contents, lines = Contents(kind), text.lines_of(path)
    table = tables.read(lines, header, contents)
    if kind == monitor.FORMAT:
        monitor.read(table, lines[: max(0, header.line)], contents)
    elif kind == RLLIB_CSV:
        rllib.read(table.columns, contents)
    elif kind == SB3_CSV:
        progress.read(table.columns, table.lines, contents)
    else:
        (charts.read_wandb if kind == charts.WANDB else charts.read_tensorboard)(table, path.stem, contents)
    return contents
