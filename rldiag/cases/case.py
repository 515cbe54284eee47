"""The one shape that every broken and fixed pair has."""

from collections.abc import Callable
from dataclasses import dataclass

from rldiag.recording import Recording


@dataclass(frozen=True)
class Case:
    name: str
    codes: frozenset[str]  # exactly what the broken run must be told; the fixed run must pass these checks
    record: Callable[[bool], Recording]  # takes `broken`
    steps: bool  # whether the stepper has rows on which to show the fault


def case(name: str, codes: str, record: Callable[[bool], Recording], steps: bool = True) -> Case:
    return Case(name, frozenset(codes.split()), record, steps)
