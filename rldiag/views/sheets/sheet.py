"""What a stepper needs to know of any evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from matplotlib.axes import Axes

from rldiag.evidence.arrays import Array
from rldiag.views.style import picture_of


@dataclass
class Column:
    """One column of a stepper's table."""

    group: str
    label: str
    text: Callable[[int], str]  # called only for the rows on show, so a long sheet costs no more
    differs: Array | None = None  # (rows,)
    inherits: Array | None = None  # (rows,) wrong, but only as an effect of another row

    def mark(self, row: int) -> str:
        if self.differs is not None and self.differs[row]:
            return "differs"
        return "inherits" if self.inherits is not None and self.inherits[row] else ""


@dataclass
class Sheet:
    """The rows that a stepper shows at a time, with their figure and their explanations."""

    title: str
    columns: list[Column]
    endings: Array  # (rows,)
    explain: Callable[[int], list[str]]
    draw: Callable[[Axes], None]  # with the row as x
    pictures: Callable[[int], list[tuple[str, str]]] = lambda row: []  # captions and base64 PNGs
    differences: Array = field(init=False)  # (rows,)

    def __post_init__(self) -> None:
        marked = [column.differs for column in self.columns if column.differs is not None]
        self.differences = np.logical_or.reduce([np.zeros_like(self.endings), *marked])

    @property
    def opening_row(self) -> int:
        return int(np.argmax(self.differences))

    def reworded(self, change: Callable[[str], str]) -> "Sheet":
        def column(original: Column) -> Column:
            return replace(original, label=change(original.label), text=lambda row: change(original.text(row)))

        def draw(axes: Axes) -> None:
            self.draw(axes)
            picture_of(axes).reworded(change)

        def explain(row: int) -> list[str]:
            return list(map(change, self.explain(row)))

        return replace(
            self, title=change(self.title), columns=list(map(column, self.columns)), explain=explain, draw=draw
        )


@dataclass
class Binder:
    """The sheets of one kind, such as one for each rollout and env."""

    name: str
    axes: tuple[str, ...]  # "rollout", "env"
    pages: list[tuple[int, ...]]
    sheet: Callable[..., Sheet]  # takes a page
    first_difference: tuple[int, ...] | None  # a page
    labels: Sequence[str] = ()  # of the pages, where there is one axis and it has names

    @property
    def opening_page(self) -> tuple[int, ...]:
        return self.pages[0] if self.first_difference is None else self.first_difference


def yes_no(flag: object) -> str:
    return "yes" if flag else "·"
