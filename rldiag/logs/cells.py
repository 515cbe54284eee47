"""Numbers as loggers and spreadsheets write them. A cell is matched against patterns, never evaluated."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

_WRAPPED = re.compile(r"(?:[\w.]{1,40}\(|[\[( ])+([^\[\](),]*)[\]) ]*(?:,\s*(?:dtype|device|grad_fn)=.*)?[,\])]")
_CALL = re.compile(r"np\.\w+\(|\)")
_ACCOUNTED = re.compile(r"\(([\d.]+)\)|([\d.]+)-")  # a spreadsheet's negatives; Python's tuple would have a comma
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}(?:[ \xa0\u202f]\d{3})+(?:[.,]\d*)?")
_WORDS = {"true": 1.0, "false": 0.0}
MISSING = {"", "none", "null", "n/a", "na", "#n/a", "-"}

_NUMERAL = re.compile(r"\[?[-+]?([\d.,]+)(?:[eE][-+]?\d+)?\]?")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_FORMS = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d*)?"),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?"),
}


def number(cell: Any) -> float | None:
    """The number in 1.5, "1.5", [1.5], "[1.5]", "tensor(1.5)" or "True". None for anything else."""
    if isinstance(cell, list):
        return number(cell[0]) if len(cell) == 1 and not isinstance(cell[0], list) else None
    try:
        return None if cell is None or (isinstance(cell, str) and "_" in cell and cell[-1] != ")") else float(cell)
    except OverflowError:
        return None
    except ValueError:
        text = cell.strip()
    if negative := _ACCOUNTED.fullmatch(text):
        return number(f"-{negative[1] or negative[2]}")
    if len(text) < 200 and (inner := _WRAPPED.fullmatch(text)):
        return number(inner[1])
    return number(text.replace("−", "-")) if text.startswith("−") else _WORDS.get(text.lower())


def numbers(cell: Any) -> list[float] | None:
    """The numbers in a list, or in its text, such as "[np.float64(1.0), 2]". None for anything else."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        cell = _CALL.sub("", cell[1:-1]).replace(",", " ").split()
    if not isinstance(cell, list):
        return None
    found = [value for value in map(number, cell) if value is not None]
    return found if len(found) == len(cell) else None


def typed(column: Sequence[Any]) -> Sequence[Any]:
    """As numbers, if it holds nothing else."""
    found = [number(cell) for cell in column]
    numeric = all(value is not None or str(cell).lower() in MISSING for value, cell in zip(found, column, strict=True))
    return [float("nan") if value is None else value for value in found] if numeric else column


def ungrouped(cell: str) -> str:
    """Without the spaces that some locales put between thousands."""
    return "".join(cell.split()) if _SPACED.fullmatch(cell) else cell


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell can only be read with. 1,234 is a witness for neither."""
    marks: set[str] = set()
    for cell in cells:
        if (numeral := _NUMERAL.fullmatch(cell)) and not _EITHER.fullmatch(numeral[1]):
            fitting = [mark for mark, form in _FORMS.items() if form.fullmatch(numeral[1])]
            marks.update(fitting if len(fitting) == 1 else ())
    return marks


def with_decimal_point(cell: str, marks: set[str]) -> str | None:
    """A numeral rewritten as Python reads it; other text as it is. None if it could be two numbers."""
    numeral = _NUMERAL.fullmatch(cell)
    fitting = {mark for mark, form in _FORMS.items() if numeral and form.fullmatch(numeral[1])}
    if not fitting or ("," not in cell and "." not in cell):
        return cell
    if len(fitting) == 2:
        fitting = marks or ({"."} if "." in cell else fitting)
    if len(fitting) == 2:
        return None
    return cell.replace(",", "") if fitting == {"."} else cell.replace(".", "").replace(",", ".")
