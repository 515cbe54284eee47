"""Sweep a policy's loss over the probability ratio, and sum that up: where does each row's push stop?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.evidence.objectives import PolicyGradient

# Off the round numbers at which people put a clip's edge, where the gradient is shared between the branches.
RATIOS = (0.403, 0.553, 0.703, 0.853, 1.0, 1.147, 1.297, 1.447, 1.747, 2.497)
EDGE_WIDTH, MAX_RATIOS = 4e-4, 64  # an edge is narrowed down to this, in at most so many replays
MAX_ROWS = 128  # that are handed on
SMALL_SHIFT = 0.05  # of a log-probability, to measure a slope
EDGE_DECIMALS = 3


@dataclass
class Sweep:
    """The rows of a sweep, as those that the step makes more likely and those that it makes less."""

    reading: PolicyGradient

    @cached_property
    def factor_sign(self) -> int:
        """1 if going down the loss raises the log-probabilities that have a positive factor, -1 if it lowers them."""
        return int(np.sign(np.nansum(self.reading.pushes * self.reading.factors)))

    @property
    def direction(self) -> int:
        """1 if the step makes better actions more likely, -1 if less, and 0 if that isn't known."""
        return self.factor_sign * self.reading.advantage_sign * self.reading.step_sign

    @cached_property
    def advantages(self) -> Array:
        """(B,) the factors, with the sign of the advantages; or, if that isn't known, with that of the step."""
        reading = self.reading
        return np.nan_to_num(reading.factors) * (reading.advantage_sign or self.factor_sign * (reading.step_sign or 1))

    def flows(self, sign: int) -> Array:
        """(K,) the share of the rows with this sign of advantage that are pushed; NaN if there is none to try.

        Rows that are masked are left out. A push against the row's usual one counts as none.
        """
        pushes = self.reading.pushes * self.factor_sign * self.reading.factors
        is_counted = (np.nan_to_num(pushes) != 0).any(axis=0) if self.reading.counted is None else self.reading.counted
        rows = (np.sign(self.advantages) == sign) & is_counted
        tried = np.isfinite(pushes[:, rows]).sum(axis=1)
        return np.where(tried > 0, (pushes[:, rows] > 0).sum(axis=1) / np.maximum(tried, 1), np.nan)

    def span(self, sign: int) -> tuple[float | None, float | None]:
        """The ratios from which, and up to which, most such rows are pushed. None for no limit."""
        flows = self.flows(sign)
        ratios, is_on = self.reading.ratios[np.isfinite(flows)], flows[np.isfinite(flows)] > 0.5
        if not is_on.any():
            return None, None
        first, last = np.flatnonzero(is_on)[[0, -1]]
        low = None if first == 0 else round(float(ratios[first - 1 : first + 1].mean()), EDGE_DECIMALS)
        high = None if last == len(ratios) - 1 else round(float(ratios[last : last + 2].mean()), EDGE_DECIMALS)
        return low, high

    def curve(self, sign: int, ratios: Array) -> Array | None:
        """What the step climbs at these ascending ratios, less what it is at 1, for an advantage of 1 or -1.

        It is the integral of the pushes. None if the batch had no such row.
        """
        reading = self.reading
        rows = (np.sign(self.advantages) == sign) & (np.nan_to_num(reading.pushes) != 0).any(axis=0)
        if not rows.any():
            return None
        pushes = np.ma.median(np.ma.masked_invalid(reading.pushes[:, rows] / np.abs(self.advantages[rows])), axis=1)
        slopes = np.interp(ratios, reading.ratios[~np.ma.getmaskarray(pushes)], pushes.compressed()) / ratios
        heights = np.concatenate([[0.0], np.cumsum(np.diff(ratios) * (slopes[1:] + slopes[:-1]) / 2)])
        return (heights - np.interp(1.0, ratios, heights)) * (reading.step_sign or 1) / self.scale

    @cached_property
    def scale(self) -> float:
        """The size of the push on a row whose factor is 1, at a ratio of 1: 1 / B for a mean, and 1 for a sum."""
        reading = self.reading
        sizes = np.abs(reading.pushes) / np.where(reading.factors == 0, np.nan, np.abs(reading.factors))
        for place in np.argsort(np.abs(reading.ratios - 1)):
            if (flowing := sizes[place][sizes[place] > 0]).size:
                return float(np.median(flowing)) / (abs(reading.ratio_slope) or 1.0)
        return np.nan


def swept(pushes_at: Callable[[float], Array]) -> dict[float, Array]:
    """The pushes at ascending ratios: a few if they never change, and otherwise enough to show each edge."""
    by_ratio = {ratio: pushes_at(ratio) for ratio in (RATIOS[0], 1.0, RATIOS[-1])}
    if not all(np.allclose(one, by_ratio[1.0], rtol=1e-3, atol=0) or np.isnan(one).all() for one in by_ratio.values()):
        by_ratio |= {ratio: pushes_at(ratio) for ratio in RATIOS if ratio not in by_ratio}
        while len(by_ratio) < MAX_RATIOS and (ratio := next(_edges(by_ratio), None)) is not None:
            by_ratio[ratio] = pushes_at(ratio)
    return dict(sorted(by_ratio.items()))


def _edges(by_ratio: dict[float, Array]) -> Iterator[float]:
    """Yield the middle of each gap, wider than EDGE_WIDTH, across which some row's push stops, starts or turns."""
    ratios = sorted(by_ratio)
    for low, high in pairwise(ratios):
        below, above = by_ratio[low], by_ratio[high]
        changes = (np.sign(below) != np.sign(above)) & np.isfinite(below + above)
        if high - low > EDGE_WIDTH and changes.any():
            yield (low + high) / 2
