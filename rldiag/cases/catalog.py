"""Every case."""

from rldiag.cases import advantages, evaluation, metrics, replay, stock

CASES = [*advantages.CASES, *replay.CASES, *stock.CASES, *metrics.CASES, *evaluation.CASES]
