"""Every case."""

from rldiag.cases import advantages, conditions, evaluation, loops, metrics, replay, stock

CASES = [one for family in (advantages, replay, stock, metrics, evaluation, conditions, loops) for one in family.CASES]
