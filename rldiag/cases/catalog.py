"""Every case."""

from rldiag.cases import advantages, conditions, evaluation, loops, metrics, replay, stock

CASES = [
    case for family in (advantages, replay, stock, metrics, evaluation, conditions, loops) for case in family.CASES
]
