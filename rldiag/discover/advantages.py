"""Find the array that holds a script's advantages or returns, and set it beside what the env did."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from rldiag.discover.critics import Critic
from rldiag.discover.history import StepRows
from rldiag.discover.holdings import Held, Holdings
from rldiag.discover.layouts import Layout, layout_like, layouts_for
from rldiag.discover.relations import Grid, Relation, relations
from rldiag.discover.rows import keys_of, reduced
from rldiag.evidence.arrays import FLOAT32_EPS, Array
from rldiag.evidence.rollout import Rollout
from rldiag.returns import shifted

CountMistakes = Callable[[Rollout, bool], int | None]  # as `Feed.count_mistakes`
MAX_ARRAYS, MAX_JUDGED = 64, 6
UNEXPLAINED = 99  # as a count of mistakes


@dataclass(eq=False)
class Candidate:
    """An array that follows a discounted recursion in mid-episode."""

    held: Held
    layout: Layout
    critic: Critic
    relation: Relation
    holds_returns: bool
    stored: Array  # (T, N) as advantages

    @property
    def shows_critic(self) -> bool:
        """Plain returns follow their recursion whichever output is taken for the critic's."""
        is_plain = self.relation.gae_lambda == 1 and (self.holds_returns or self.relation.standardised)
        return self.critic.head is not None and not is_plain


@dataclass
class Identified:
    """A candidate as a rollout, and how many known mistakes it takes to reproduce it."""

    candidate: Candidate
    rollout: Rollout
    mistakes: int
    guessed_values: bool
    own_rewards: Held | None = None


def candidates(
    holdings: Holdings, steps: StepRows, groups: list[Array], critics: list[Critic], width: int, known: list[float]
) -> list[Candidate]:
    fractions = list(
        dict.fromkeys(
            [*known, *sorted(holdings.fractions, key=lambda fraction: (fraction != round(fraction, 4), -fraction))]
        )
    )
    acted_on = keys_of(steps.acted_on)

    @cache
    def layouts(size: int) -> list[Layout]:
        usual = list(layouts_for(size, steps, groups))
        like = (held for held in holdings.arrays if held.size == size * width and size <= len(steps))
        orders = (layout_like(keys_of(reduced(held.numbers.reshape(size, width))), steps, acted_on) for held in like)
        new = (
            order for order in orders if order and not any(np.array_equal(order.rows, other.rows) for other in usual)
        )
        return [*usual, *([first] if (first := next(new, None)) else [])]

    distinct: dict[bytes, Held] = {}
    for held in holdings.arrays:
        if held.size <= 2 * len(steps) and layouts(held.size) and _varies(held.numbers):
            distinct.setdefault(held.numbers.astype(np.float32).tobytes(), held)
    found: list[Candidate] = []
    for held in sorted(distinct.values(), key=lambda array: -min(array.size, len(steps)))[:MAX_ARRAYS]:
        sums = (candidate for candidate in found if candidate.relation.proven and candidate.relation.gae_lambda > 0)
        if any(len(candidate.layout.rows) >= 2 * held.size for candidate in sums):
            break  # `identify` would pass over the rest, as mere parts.
        for layout, critic in product(layouts(held.size), critics):
            numbers, grid = layout.of_array(held.numbers), _grid(layout, critic)
            if np.isnan(grid.values[~grid.unreal]).any() or _agree_in_mid_episode(numbers, grid.rewards, grid.ended):
                continue
            for holds_returns in (False, True) if grid.has_critic else (True,):
                stored = numbers - np.nan_to_num(grid.values) * holds_returns
                for relation in relations(stored, grid, fractions, not (holds_returns and grid.has_critic)):
                    # Numbers that stand still within an episode follow an undiscounted sum of zeros, whatever they are.
                    if _agree_in_mid_episode(numbers, shifted(numbers, 1, np.nan), grid.ended | grid.unreal):
                        relation = replace(relation, proven=False)
                    if relation.proven or layout.whole:
                        found.append(Candidate(held, layout, critic, relation, holds_returns, stored))
    return found


def _varies(numbers: Array) -> bool:
    """As flags, counts and constants don't."""
    return numbers.dtype.kind == "f" and len(np.unique(numbers)) > 1 and not np.isin(numbers, (0, 1)).all()


def _agree_in_mid_episode(numbers: Array, rewards: Array, ended: Array) -> bool:
    inner = ~ended & np.isfinite(rewards)
    return bool(inner.any()) and np.allclose(numbers[inner], rewards[inner], rtol=2 * FLOAT32_EPS, atol=0)


def _grid(layout: Layout, critic: Critic) -> Grid:
    steps = layout.steps
    return Grid(
        rewards=np.where(layout.padding, np.nan, layout.of_steps(steps.rewards)),
        values=layout.of_steps(critic.values),
        ended=layout.of_steps(steps.ended | steps.abandoned),
        unreal=layout.padding | layout.of_steps(steps.only_reset),
        has_critic=critic.head is not None,
        noise=critic.noise,
    )


def identify(found: list[Candidate], holdings: Holdings, count: CountMistakes, may_search: bool) -> Identified | None:
    """One-step errors are only a stage on the way where a longer sum exists, and a part where the whole does."""
    longest = max(len(candidate.layout.rows) for candidate in found)
    for better in (
        lambda candidate: candidate.relation.proven,
        lambda candidate: candidate.relation.gae_lambda > 0,
        lambda candidate: len(candidate.layout.rows) * 2 > longest,
        lambda candidate: candidate.shows_critic,
        lambda candidate: not candidate.relation.standardised,
    ):
        found = [candidate for candidate in found if better(candidate)] or found
    found.sort(
        key=lambda candidate: (candidate.critic.head is not None, not candidate.layout.whole, candidate.holds_returns)
    )
    best: dict[float, Identified] = {}  # by lambda
    # Looking for mistakes is slow, so it waits until no reading of the arrays is simply right.
    for searches, candidate in product((False, True), found[:MAX_JUDGED]):
        key = candidate.relation.gae_lambda if candidate.relation.proven else -1
        if key not in best or best[key].mistakes > searches:
            judged = _judge(candidate, holdings, count, searches and may_search)
            if key not in best or judged.mistakes < best[key].mistakes:
                best[key] = judged
    explained = [option for option in best.values() if option.mistakes < UNEXPLAINED]
    sure = [option for option in best.values() if _can_be_blamed(option)]
    return max(explained or sure, key=lambda option: option.mistakes, default=None)


def _can_be_blamed(identified: Identified) -> bool:
    """Numbers that nothing explains are the script's fault only if every term of them is known to us."""
    candidate = identified.candidate
    if identified.guessed_values:
        return False
    no_value_needed = (
        candidate.critic.head is None and identified.rollout.ended[-1].all() and not identified.rollout.timed_out.any()
    )
    if candidate.relation.reward_scale != round(candidate.relation.reward_scale, 3):
        return False
    known = (candidate.shows_critic and not len(candidate.critic.loose)) or no_value_needed
    return known and candidate.relation.proven and candidate.layout.whole and not candidate.relation.standardised


def _judge(candidate: Candidate, holdings: Holdings, count: CountMistakes, searches: bool) -> Identified:
    rollout, guessed = _rollout(candidate)
    versions = list(_versions(rollout, candidate.layout))
    for version in versions:
        if count(version, False) == 0:
            return Identified(candidate, version, 0, guessed)
    # Scripts often pay a bonus or a penalty of their own at an ending. Unlike a bootstrap, it is a round number.
    own = list(_own_rewards(candidate, rollout, holdings))
    chosen = next((held for held, rewards in own if _is_round_change(rollout.rewards, rewards)), None)
    changed = (
        [_with_rewards(version, candidate.layout.of_array(chosen.numbers)) for version in versions] if chosen else []
    )
    if healthy := next((version for version in changed if count(version, False) == 0), None):
        return Identified(candidate, healthy, 0, guessed, chosen)
    best = Identified(candidate, versions[min(1, len(versions) - 1)], UNEXPLAINED, guessed)
    if not searches:
        return best
    # Where rewards are sparse, flags or actions can pass for such a change, so it must save a mistake.
    for version, own_rewards in [
        *((version, None) for version in versions),
        *((version, chosen) for version in changed),
    ]:
        if (mistakes := count(version, True)) is not None and mistakes < best.mistakes:
            best = Identified(candidate, version, mistakes, guessed, own_rewards)
        if best.mistakes == 1:
            break
    for (held, rewards), version in product(own, versions) if best.mistakes == UNEXPLAINED else ():
        if count(rewarded := _with_rewards(version, rewards), False) == 0:
            return Identified(candidate, rewarded, 0, guessed, held)
    return best


def _own_rewards(candidate: Candidate, rollout: Rollout, holdings: Holdings) -> Iterator[tuple[Held, Array]]:
    for held in holdings.arrays:
        if held.size == candidate.held.size:
            rewards = candidate.layout.of_array(held.numbers)
            if _agree_in_mid_episode(rewards, rollout.rewards, rollout.ended):
                yield held, rewards


def _is_round_change(given: Array, own: Array) -> bool:
    changed = np.abs(own - given) > 1e-6 * np.abs(given)
    options = (own[changed], (own - given)[changed])
    is_round = any(np.allclose(numbers, numbers.round(2), rtol=0, atol=2e-6) for numbers in options)
    # float32 makes every large number look round.
    return bool(changed.any()) and is_round and np.abs(given[changed]).max() < 1e3


def _with_rewards(rollout: Rollout, rewards: Array) -> Rollout:
    return replace(rollout, rewards=np.where(np.isnan(rollout.rewards), np.nan, rewards))


def _versions(rollout: Rollout, layout: Layout) -> Iterator[Rollout]:
    """A row that only reset the env may follow the recursion or hold anything. The last row may be taken for cut."""
    versions = [rollout]
    if (resets := layout.of_steps(layout.steps.only_reset)).any():
        rewards = np.where(resets, np.nan, rollout.rewards)
        versions.append(replace(rollout, rewards=rewards, unreal=resets | layout.padding))
    yield from versions
    # An env that resets itself may keep its final observations back. The value before one is then the best there is.
    withheld = (
        layout.of_steps((layout.steps.next_observations == layout.steps.following).all(axis=1)) & rollout.timed_out
    )
    if withheld.any() and not layout.steps.only_reset.any():
        yield replace(rollout, next_values=np.where(withheld, rollout.values, rollout.next_values))
    open_ended = ~rollout.ended[-1] & ~resets[-1]
    unvalued = np.isclose(rollout.advantages[-1], rollout.rewards[-1] - rollout.values[-1], rtol=1e-5, atol=1e-6)
    if open_ended.any() and unvalued[open_ended].all():
        truncated = np.concatenate([rollout.truncated[:-1], [rollout.truncated[-1] | open_ended]])
        yield replace(versions[-1], truncated=truncated)


def _rollout(candidate: Candidate) -> tuple[Rollout, bool]:
    """And whether it needed a stand-in for a value that matters."""
    layout, critic, relation = candidate.layout, candidate.critic, candidate.relation
    steps, grid = layout.steps, _grid(layout, critic)
    terminated, truncated = layout.of_steps(steps.terminated), layout.of_steps(steps.truncated)
    truncated[:-1] |= layout.of_steps(steps.abandoned)[:-1]
    # The row above a column's first tells whether that one begins an episode.
    terminated |= layout.padding & shifted(layout.of_steps(steps.first), 1, False)
    ended, rewards = terminated | truncated, grid.rewards * relation.reward_scale
    values, after = np.nan_to_num(grid.values), layout.of_steps(critic.following)[-1]
    edges = ended.copy()
    edges[-1] = True
    next_values = np.where(edges, layout.of_steps(critic.next_observations), shifted(values, 1, 0.0))
    # A script that changes its observations values some that we can't place. One of those may fit.
    carried = relation.gamma * relation.gae_lambda * shifted(candidate.stored, 1, 0.0)
    rests = (
        shifted(rewards, -1, np.nan),
        shifted(rewards, 1, np.nan),
        rewards + carried,
        rewards,
    )  # the right one last
    others = (shifted(values, 1, np.nan), values)
    tolerance = 8 * (critic.noise + 2e-7 * np.nan_to_num(np.abs(candidate.stored) + np.abs(rewards) + np.abs(values)))
    unplaced = map(tuple, np.argwhere(np.isnan(next_values))) if len(critic.loose) else ()
    for implied, place in product(((candidate.stored - rest + values) / relation.gamma for rest in rests), unplaced):
        nearest = critic.loose[np.abs(critic.loose - implied[place]).argmin()]
        is_new = not any(abs(nearest - neighbour[place]) <= critic.noise for neighbour in others)
        if abs(nearest - implied[place]) <= tolerance[place] and is_new:
            next_values[place] = nearest
    unknown = np.isnan(next_values)
    next_values[unknown] = (values + values.std() + 0.05 * np.abs(values).max() + 1e-3)[unknown]
    rollout = Rollout(
        rewards=rewards,
        terminated=terminated,
        truncated=truncated,
        values=values,
        next_values=next_values,
        advantages=candidate.stored,
        gamma=relation.gamma,
        gae_lambda=relation.gae_lambda,
        values_after=np.where(ended[-1], after, next_values[-1]),
        integer_rewards=np.zeros_like(ended),
        critic_noise=critic.noise,
        unreal=layout.padding if layout.padding.any() else None,
        fitted=True,
        standardised=relation.standardised,
    )
    return rollout, bool((unknown & ~terminated & ~grid.unreal).any())
