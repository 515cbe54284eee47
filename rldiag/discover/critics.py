"""Each network output that could be a critic's, as values of the steps since the last update."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

import numpy as np

from rldiag.discover.history import StepRows
from rldiag.discover.holdings import Batch, NetworkOutput, widened
from rldiag.discover.rows import keys_of
from rldiag.evidence.arrays import Array

Ask = Callable[[tuple[Any, int], Batch, Array], Array | None]  # (B,) what a head says of (B, D) observations
MAX_HEADS = 6
# Two batch sizes round a small network's output differently by about a tenth of this.
MIN_NOISE = 1e-6
MAX_NOISE = 2e-3  # of the values' size; more than this is memory or dropout


@dataclass(eq=False)
class Critic:
    """Arrays are (R,) like the steps, and NaN where the value isn't known."""

    head: tuple[Any, int] | None  # None stands for having no critic
    values: Array
    next_observations: Array
    following: Array
    noise: float = 0.0
    loose: Array = field(default_factory=lambda: np.empty(0))  # what it said of inputs that we can't place
    batch: Batch | None = None

    def ask_about_the_rest(self, steps: StepRows, whole: dict[int, Array], ask: Ask) -> None:
        """The script may never have valued a final observation. A known one proves that we ask as it would."""
        keys = keys_of(steps.next_observations).tolist()
        askable = np.array([key in whole for key in keys])
        wanted = np.flatnonzero(askable & np.isnan(self.next_observations))
        if self.head is None or self.batch is None or not len(wanted):
            return
        if steps.acted_on.shape[1] == len(whole[keys[wanted[0]]]):
            known = int(np.isfinite(self.values).argmax())
            probe, expected = steps.acted_on[known], self.values[known]
        elif (valued := np.flatnonzero(askable & np.isfinite(self.next_observations))).size:
            probe, expected = whole[keys[valued[0]]], self.next_observations[valued[0]]
        else:
            return
        said = ask(self.head, self.batch, np.stack([probe, *(whole[keys[row]] for row in wanted)]))
        if said is not None and abs(said[0] - expected) <= self.noise + 1e-5 * abs(expected):
            self.next_observations[wanted] = said[1:]


def critics(steps: StepRows, outputs: list[NetworkOutput], groups: list[Array]) -> Iterator[Critic]:
    """Each of `groups` is the places in `steps` of one env, or of several."""
    by_head: dict[tuple[Any, int, int], list[NetworkOutput]] = defaultdict(list)
    for output in outputs:
        if output.values is not None:
            by_head[*output.head, output.version].append(output)
    keys = [keys_of(part) for part in (steps.acted_on, steps.next_observations, steps.following)]
    found: list[Critic] = []
    for said in sorted(by_head.values(), key=lambda some: -sum(output.rows for output in some))[: 4 * MAX_HEADS]:
        placed = _critic(steps, keys, said, np.full(len(steps), np.nan))
        guesses = () if np.isfinite(placed.values).all() else islice(_in_step_order(steps, said, groups), 2)
        for critic in (placed, *(_critic(steps, keys, said, values) for values in guesses)):
            enough = np.isfinite(critic.values).sum() >= min(len(steps) / 2, 8)
            if enough and not any(np.array_equal(critic.values, other.values, equal_nan=True) for other in found):
                found.append(critic)
    yield from found[:MAX_HEADS]
    yield Critic(None, *np.zeros((3, len(steps))))


def _in_step_order(steps: StepRows, said: list[NetworkOutput], groups: list[Array]) -> Iterator[Array]:
    """(R,) from each call on a whole rollout that the script has changed. The advantages must bear a guess out."""
    for output, group in product(said, groups):
        envs = len(np.unique(steps.column[group]))
        if output.batch is None and output.values is not None and output.rows in (len(group), len(group) + envs):
            values = np.full(len(steps), np.nan)
            values[group] = widened(output.values[: len(group)])
            yield values


def _critic(steps: StepRows, keys: list[Array], said: list[NetworkOutput], values: Array) -> Critic:
    """`values` (R,) has those that are known already."""
    numbers = [widened(output.values) for output in said if output.values is not None]
    starts = np.flatnonzero(np.diff(steps.clock, prepend=-1))
    by_clock = {int(steps.clock[a]): slice(a, b) for a, b in zip(starts, [*starts[1:], len(steps)], strict=True)}
    gaps, loose = [0.0], []
    table: dict[int, float] = {}
    for output, row in zip(said, numbers, strict=True):
        # The last call before a step is the one that acted, even if the script changed the observation for it.
        acting = by_clock.get(output.clock + 1)
        fits = acting is not None and len(values[acting]) == len(row)
        if fits and (output.batch is None or np.array_equal(output.batch.keys, keys[0][acting])):
            values[acting] = row
        if output.batch is None:
            loose.append(row)
            continue
        for key, value in zip(output.batch.keys.tolist(), row.tolist(), strict=True):
            gaps.append(abs(table.setdefault(key, value) - value))
    for key, value in zip(keys[0].tolist(), values.tolist(), strict=True):
        if value == value:
            gaps.append(abs(table.setdefault(key, value) - value))
    noise = float(np.nanmax(gaps))
    if noise > MAX_NOISE * np.abs(np.concatenate(numbers)).max():
        table, loose, noise = {}, numbers, 0.0
    looked_up = [np.array([table.get(key, np.nan) for key in part.tolist()]) for part in keys]
    return Critic(
        head=said[0].head,
        values=np.where(np.isnan(values), looked_up[0], values),
        next_observations=looked_up[1],
        following=looked_up[2],
        noise=4 * noise + MIN_NOISE,
        loose=np.concatenate(loose) if loose else np.empty(0),
        batch=next((output.batch for output in said if output.batch), None) if table else None,
    )
