"""Read the terms of an on-policy update as rollouts: each must follow from the env's steps, or from another term."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from rldiag import returns
from rldiag.discover import advantages
from rldiag.discover.advantages import UNEXPLAINED, Candidate, CountMistakes, Identified, varies
from rldiag.discover.critics import Critic
from rldiag.discover.history import StepRows
from rldiag.discover.holdings import Held, Holdings
from rldiag.discover.layouts import Layout, layout_of
from rldiag.discover.placing import Series
from rldiag.evidence.arrays import Array
from rldiag.evidence.targets import Misordered

Arrays = list[tuple[Held, Layout]]
MAX_REWARD_ARRAYS, MIN_PAIRS = 24, 8


@dataclass
class Reading:
    """What one update came to."""

    rollouts: list[Identified] = field(default_factory=list)
    explained: list[Series] = field(default_factory=list)
    unexplained: list[Series] = field(default_factory=list)
    misordered: list[Misordered] = field(default_factory=list)
    needed_frames: bool = False


@dataclass
class Reader:
    """`holdings` serve where repeated or changed observations hide a row's step, and for rewards of a script's own."""

    steps: StepRows
    groups: list[Array]  # the places in `steps` of each env, and of all
    critics: list[Critic]
    fractions: list[float]
    holdings: Holdings
    count: CountMistakes
    may_search: bool

    def read(self, terms: list[Series]) -> Reading:
        self._terms = terms = [series for series in terms if _is_worth_reading(series)]
        reading, left = Reading(), [series for series in terms if series.is_placed]
        found = self._first(left, reading)
        while found is not None and len(reading.rollouts) < 3:
            reading.rollouts.append(found)
            reading.explained += [series for series in terms if self._follows_from(series, found)]
            left = [series for series in left if series not in reading.explained]
            found = self._identify(self._arrays(left))
        for series in left:
            if misordered := self._misordered(series, reading.rollouts):
                reading.misordered.append(misordered)
            else:
                reading.unexplained.append(series)
        return reading

    def _first(self, placed: list[Series], reading: Reading) -> Identified | None:
        arrays = self._arrays(placed)
        found = self._identify(arrays) or self._identify(
            [(Held(a.name, -a.numbers, a.is_target), way) for a, way in arrays]
        )
        if found is not None and found.mistakes < UNEXPLAINED and (found.candidate.layout.whole or not found.mistakes):
            reading.needed_frames = bool(found.own_rewards) or len(placed) < len(self._terms)
            return found
        reading.needed_frames = True
        is_covered = any(
            2 * sum(len(places) for _, places in series.batches) >= len(self.steps) for series in self._terms
        )
        if is_covered and not (placed and all(layout.whole for _, layout in arrays)):
            held = advantages.held_layouts(self.holdings, self.steps, self.groups)
            used = [pair for pair in held if any(_are_among(series, pair[0]) for series in self._terms)]
            if other := self._identify(used):
                return other if found is None or other.mistakes <= found.mistakes else found
            arrays = arrays or used
        return found or self._with_given_rewards(arrays)

    def _arrays(self, terms: list[Series]) -> Arrays:
        found: dict[bytes, tuple[Held, Layout]] = {}
        for series in terms:
            name = f"the {'targets' if series.first.role == 'target' else 'weights'} of the loss"
            for numbers in filter(varies, [series.numbers, *series.earlier]):
                if layout := layout_of(numbers, self.steps):
                    found.setdefault(
                        numbers.tobytes(), (Held(name, numbers[layout.rows], series.first.role == "target"), layout)
                    )
        return list(found.values())

    def _identify(self, arrays: Arrays, critics: list[Critic] | None = None) -> Identified | None:
        found = advantages.candidates(arrays, critics or self.critics, self.fractions)

        def own(candidate: Candidate) -> Iterator[Array]:
            return map(candidate.layout.of_steps, self._possible_rewards(candidate.layout))

        return advantages.identify(found, own, self.count, self.may_search) if found else None

    def _possible_rewards(self, layout: Layout) -> Iterator[Array]:
        """Each (R,) like the steps."""
        for series in self._terms:
            yield from series.columns.values() if series.is_placed else ()
        by_env = layout.rows[np.argsort(self.steps.column[layout.rows], kind="stable")]
        for held in self.holdings.arrays:
            everything = [np.arange(len(self.steps))] if held.size == len(self.steps) != len(layout.rows) else []
            for order in everything or ([layout.rows, by_env] if held.size == len(layout.rows) else []):
                rewards = np.full(len(self.steps), np.nan)
                rewards[order] = held.numbers
                yield rewards

    def _with_given_rewards(self, arrays: Arrays) -> Identified | None:
        """One-step errors would pass for rewards where no critic is asked to show itself."""
        fits_values = any(series.first.role == "target" for series in self._terms)
        critics = [critic for critic in self.critics if (critic.head is not None) == fits_values]
        options = {
            array.astype(np.float32).tobytes(): array for _, way in arrays[:1] for array in self._possible_rewards(way)
        }
        likely = [rewards for rewards in options.values() if varies(rewards) and not self._are_the_envs(rewards)]
        likely.sort(key=lambda rewards: np.nanstd(rewards - self.steps.rewards))
        for rewards in likely[:MAX_REWARD_ARRAYS] if critics else ():
            given = replace(self.steps, rewards=rewards)
            found = self._identify([(held, Layout(given, way.rows, False)) for held, way in arrays], critics)
            if found is not None and found.candidate.relation.is_plain:
                return self._without_folded_bootstraps(replace(found, own_rewards="the rewards"))
        return None

    def _are_the_envs(self, rewards: Array) -> bool:
        """In any order. That is no shaping, and mustn't be taken as given."""
        known = rewards[np.isfinite(rewards)].astype(np.float32)
        return bool(np.isin(known, self.steps.rewards.astype(np.float32)).all())

    def _without_folded_bootstraps(self, found: Identified) -> Identified:
        """A final observation that was valued as its episode ended may be in the given reward."""
        rollout, at_once = found.rollout, found.candidate.critic.valued_at_once
        if not found.mistakes or at_once is None:
            return found
        rewards = np.where(found.candidate.layout.of_steps(at_once) & rollout.timed_out, np.nan, rollout.rewards)
        return replace(found, rollout=replace(rollout, rewards=rewards, unreal=np.isnan(rewards)))

    def _by_step(self, found: Identified, cells: Array) -> Array:
        """(R,) of a rollout's (T, N) cells."""
        layout, numbers = found.candidate.layout, np.full(len(self.steps), np.nan)
        numbers[layout.of_steps(np.arange(len(self.steps)))[~layout.padding]] = cells[~layout.padding]
        return numbers

    def _follows_from(self, series: Series, found: Identified) -> bool:
        """In each minibatch it is linear in the advantages and the values, as returns and standardised forms are."""
        stored, values = self._by_step(found, found.candidate.stored), found.candidate.critic.values
        if not series.is_placed:
            forms = (stored, stored + values)
            return any(_are_among(series, Held("", numbers)) for numbers in forms)
        fitted = [other for other in self._terms if other.first.role == "target"]
        current = np.full(len(stored), np.nan)
        for used, places in (batch for other in fitted for batch in other.batches[::-1]):
            current[places[places >= 0]] = used.predictions[places >= 0]
        options = [[stored, values], [stored, values, current]]
        if series.first.role == "target" and not found.candidate.relation.standardised:
            options = [[stored + values]]  # A critic that is fitted to any other mix of them is wrong.
        for numbers, columns in ((one, two) for one in [series.numbers, *series.earlier] for two in options):
            table = np.stack([numbers, *columns, np.ones_like(stored)], axis=1)
            table[self.steps.only_reset] = np.nan
            parts = [table[places[places >= 0]] for _, places in series.batches if len(places) > 2 * table.shape[1]]
            if _is_linear(table) or (parts and all(map(_is_linear, parts[:4]))):
                return True
        return False

    def _misordered(self, series: Series, found: list[Identified]) -> Misordered | None:
        used, steps = series.first, self.steps
        for identified in found:
            deltas = self._by_step(identified, returns.deltas(identified.rollout))
            ways = [(series.numbers, np.arange(len(steps)))]
            ways += [(one.numbers.reshape(one.shape), rows.reshape(one.shape)) for one, rows in series.batches[:1]]
            for numbers, places in ways:
                for axis in range(numbers.ndim):
                    along = np.moveaxis(numbers, axis, 0), np.moveaxis(places, axis, 0)
                    if rows := _recursion_between_strangers(*along, deltas, steps):
                        return Misordered("across rows", *rows, used.location)
        if len(np.unique(steps.column)) == 1 and not found:
            backwards = [(Held("", held.numbers[::-1]), way) for held, way in self._arrays([series]) if way.whole]
            if (right := self._identify(backwards)) and not right.mistakes and right.candidate.relation.proven:
                moved = np.flatnonzero(series.numbers != series.numbers[::-1])
                pair = series.numbers[moved], series.numbers[::-1][moved]
                return Misordered("backwards", steps.call[moved], steps.column[moved], *pair, used.location)
        return None


def _is_worth_reading(series: Series) -> bool:
    return varies(np.concatenate([used.numbers for used, _ in series.batches]))


def _are_among(series: Series, held: Held) -> bool:
    """Whether the loss used this array's numbers, in whatever order, as they are or standardised."""
    numbers = np.sort(held.numbers[np.isfinite(held.numbers)].astype(np.float64))
    if len(numbers) < 2 or not numbers.std():
        return False
    forms = [numbers, *((numbers - numbers.mean()) / (numbers.std(ddof=ddof) + 1e-8) for ddof in (0, 1))]
    for used, form in ((one, two) for one in [series.first.numbers, *series.first.earlier] for two in forms):
        right = np.clip(np.searchsorted(form, used), 1, len(form) - 1)
        gaps = np.minimum(np.abs(form[right] - used), np.abs(form[right - 1] - used))
        if np.mean(gaps <= 4e-6 * np.abs(form).max()) > 0.75:
            return True
    return False


def _is_linear(table: Array) -> bool:
    """The first column in the others, wherever all are known."""
    table = table[np.isfinite(table).all(axis=1)]
    if not len(table):
        return False
    weights = np.linalg.lstsq(table[:, 1:], table[:, 0], rcond=None)[0]
    return bool(np.abs(table[:, 1:] @ weights - table[:, 0]).max() <= 1e-4 * np.abs(table[:, 0]).max())


def _recursion_between_strangers(
    numbers: Array, places: Array, deltas: Array, steps: StepRows
) -> tuple[Array, Array, Array, Array] | None:
    """The rows at which numbers[i] = delta[i] + k * numbers[i + 1], though row i + 1 isn't the next step of row i."""
    here, there, carried = places[:-1].ravel(), places[1:].ravel(), numbers[1:].ravel()
    rest = numbers[:-1].ravel() - deltas[here]
    rows = np.flatnonzero((here >= 0) & (steps.neighbours[1][here] != there) & (np.abs(rest * carried) > 0))
    weights = np.round(rest[rows] / carried[rows], 3)
    kinds, counts = np.unique(weights, return_counts=True)
    if not len(rows) or not 0.05 < (weight := kinds[counts.argmax()]) <= 1:
        return None
    rows = rows[weights == weight]
    if len(np.unique(carried[rows])) < max(MIN_PAIRS, len(weights) / 8) or steps.ended[here[rows]].all():
        return None
    return steps.call[here[rows]], steps.column[here[rows]], numbers[:-1].ravel()[rows], np.full(len(rows), np.nan)
