"""A CSV file as people really save it: find its header, and keep every row that is whole."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from rldiag.logs import cells, limits
from rldiag.logs.contents import Contents
from rldiag.logs.text import HALF_WRITTEN

DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20
_COMMA_IN_NUMERAL = re.compile(r"\[?[-+]?[\d.]*,[\d.,eE+-]*\]?")


@dataclass
class Header:
    """A table's line of column names."""

    line: int  # counted from 0; -1 if the file has none
    delimiter: str
    names: list[str]


@dataclass
class Table:
    """A delimited file's cells, as text."""

    columns: dict[str, list[str]]
    lines: list[int]  # each row's, counted from 1

    def named(self, *wanted: str) -> str | None:
        """The first of these columns that there is, in whatever case."""
        lowered = {name.lower(): name for name in self.columns}
        return next((lowered[name] for name in wanted if name in lowered), None)


@contextmanager
def _long_cells() -> Iterator[None]:
    usual = csv.field_size_limit(limits.LINE_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def find_header(lines: list[str], recognises: Callable[[list[str]], bool]) -> Header | None:
    """`recognises` is given a line's cells in lower case."""
    with _long_cells():
        for place, line in enumerate(lines[:LINES_ABOVE_HEADER]):
            ways = [Header(place, mark, _cells(next(_reader([line], mark), []))) for mark in DELIMITERS]
            known = [way for way in ways if any(way.names) and recognises([name.lower() for name in way.names])]
            if known:
                return max(known, key=lambda way: len(way.names))
    return None


def _reader(lines: Iterator[str] | list[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _cells(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row]


def read(lines: list[str], header: Header, contents: Contents) -> Table:
    names, width = header.names, len(header.names)
    needed = max(place for place, name in enumerate(names) if name) + 1
    rows: list[list[str]] = []
    numbers: list[int] = []
    with _long_cells():
        for number, row in _rows(lines, header):
            if row is not None and (not any(row) or row[:needed] == names[:needed] or _is_comment(row)):
                continue
            if row is not None and len(row) > width:
                row = _with_lists_rejoined(row)
            last = number == len(lines)
            if row is None or len(row) < needed or any(row[width:]):
                problem = "a quote is never closed" if row is None else f"it has {len(row)} cells, not {needed}"
                cut = last and (row is None or len(row) < needed)
                contents.damage.append((f"line {number:,}", HALF_WRITTEN if cut else problem))
            elif last and len(row) == needed and _looks_cut(row[-1], [earlier[needed - 1] for earlier in rows[-50:]]):
                contents.damage.append(
                    (f"line {number:,}", f"{HALF_WRITTEN}; if it is whole, end it with a line break")
                )
            else:
                rows.append(row)
                numbers.append(number)
    columns: dict[str, list[str]] = {}
    for place, name in enumerate(names):
        if name:
            columns[f"{name} ({place + 1})" if name in columns else name] = [
                cells.ungrouped(row[place]) for row in rows
            ]
    table = Table(columns, numbers)
    _use_decimal_points(table)
    contents.records = len(rows)
    return table


def _rows(lines: list[str], header: Header) -> Iterator[tuple[int, list[str] | None]]:
    """A quoted cell may span lines. If that gives no whole row, the quote was a stray, and costs one line."""
    place = header.line + 1
    while place < len(lines):
        line, span = lines[place], 1
        row: list[str] | None = line.split(header.delimiter)
        if '"' in line:
            reader = _reader((lines[at] + "\n" for at in range(place, len(lines))), header.delimiter, strict=True)
            try:
                row, span = next(reader), reader.line_num  # type: ignore[attr-defined]
            except csv.Error:
                row = next(_reader([line], header.delimiter)) if line.count('"') % 2 == 0 else None
            if span > 1 and row is not None and len(row) != len(header.names):
                row, span = None, 1
        yield place + 1, None if row is None else _cells(row)
        place += span


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and not row[0].startswith(("#N/A", "#DIV", "#NUM", "#VALUE", "##"))


def _with_lists_rejoined(row: list[str]) -> list[str]:
    """SB3 writes a list, a tuple or a dict with its commas and without quotes."""
    groups: list[list[str]] = []
    depth = 0
    for cell in row:
        if depth > 0:
            groups[-1].append(cell)
        else:
            groups.append([cell])
        depth = max(0, depth + sum(map(cell.count, "[({")) - sum(map(cell.count, "])}")))
    return [", ".join(group) for group in groups]


def _looks_cut(cell: str, above: list[str]) -> bool:
    """A last line with no line break may have been saved so. It was cut if its last cell is oddly short."""
    if not cell:
        return bool(above) and all(above)
    lengths = [len(cell) for cell in above if cell][-5:]
    numeric = bool(lengths) and all(cells.number(cell) is not None for cell in above if cell)
    return numeric and (cells.number(cell) is None or len(cell) + 2 <= min(lengths))


def _use_decimal_points(table: Table) -> None:
    every_cell = list(chain.from_iterable(table.columns.values()))
    if not any("," in cell and _COMMA_IN_NUMERAL.fullmatch(cell) for cell in every_cell):
        return
    marks = cells.decimal_marks(every_cell)
    for name, column in table.columns.items():
        for place, cell in enumerate(column):
            rewritten = cells.with_decimal_point(cell, marks)
            if rewritten is None:
                raise limits.Unreadable(
                    f"on line {table.lines[place]:,}, {cell} in column {name} may have a decimal mark or a thousands "
                    "separator; save the file with decimal points and no thousands separators"
                )
            column[place] = rewritten
