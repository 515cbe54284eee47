"""Every case."""

from rldiag.cases import advantages, conditions, evaluation, metrics, replay, stock

CASES = [*advantages.CASES, *replay.CASES, *stock.CASES, *metrics.CASES, *evaluation.CASES, *conditions.CASES]
