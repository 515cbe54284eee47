"""Tell, from gradients, whether the rows that only reset an env trained a network."""

from collections import defaultdict
from typing import Any

import numpy as np

from rldiag.discover.history import StepRows
from rldiag.discover.holdings import NetworkOutput
from rldiag.discover.rows import keys_of
from rldiag.evidence.arrays import Array


def fates(steps: StepRows, outputs: list[NetworkOutput], one_rollout: bool) -> tuple[Array, Array]:
    """Two (R,) masks: the reset rows that got a gradient, and those that are known to have got none.

    With `one_rollout`, the update is over just these steps, so a row that it never met was dropped.
    """
    outputs = [output for output in outputs if output.trained is not None]
    resets, keys = steps.only_reset, keys_of(steps.acted_on)
    trained, met = np.zeros_like(resets), np.zeros_like(resets)
    by_env = np.argsort(steps.column, kind="stable")
    orders = [np.arange(len(steps)), by_env]
    next_observations = [keys_of(steps.next_observations[order]) for order in orders]
    telling = ~np.isin(keys, keys[~resets])
    unplaced: dict[Any, list[Array]] = defaultdict(list)
    for output in outputs:
        assert output.trained is not None
        batch = None if output.batch is None else output.batch.keys
        acting = np.flatnonzero(steps.clock == output.clock + 1)
        places = [rows for rows in (acting, *orders) if batch is not None and np.array_equal(keys[rows], batch)]
        if batch is None and len(acting) == output.rows:
            places = [acting]
        if places:
            met[places[0]], trained[places[0]] = True, trained[places[0]] | output.trained
            continue
        if batch is None or not any(np.array_equal(batch, keys_after) for keys_after in next_observations):
            unplaced[output.head].append(output.trained)
            if batch is not None:
                met |= np.isin(keys, batch) & (telling | ~resets)
                trained |= np.isin(keys, batch[output.trained]) & telling
    trained &= resets
    if not one_rollout:
        return trained, resets & met & ~trained
    if not trained.any() and (counted := _by_counting(unplaced, len(steps), int(resets.sum()))) is not None:
        return resets & counted, resets & (not counted)
    most_were_met = met[~resets].mean() > 0.5
    return trained, resets & ~trained & (met | (telling & most_were_met))


def _by_counting(batches: dict[Any, list[Array]], rows: int, resets: int) -> bool | None:
    """Whole epochs over all rows, in which more rows get a gradient than are real, must train the others too."""
    verdicts = []
    for some in batches.values():
        passed, moved = sum(map(len, some)), sum(int(mask.sum()) for mask in some)
        with_resets, without = passed % rows == 0, passed % (rows - resets) == 0
        if with_resets != without:
            verdicts.append(with_resets and moved > passed // rows * (rows - resets))
    return any(verdicts) if verdicts else None
