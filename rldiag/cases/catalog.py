"""Every case."""

from rldiag.cases import advantages, evaluation

CASES = [*advantages.CASES, *evaluation.CASES]
