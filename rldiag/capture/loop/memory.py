"""Find a hand-made replay memory by its content, and set its rows beside what the env did."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rldiag.capture.arrays import to_numpy
from rldiag.capture.loop.frames import MOST_ITEMS, Held, Holdings
from rldiag.capture.loop.rows import keys_of, reduced
from rldiag.capture.loop.tracks import Steps, Track
from rldiag.evidence.arrays import Array
from rldiag.evidence.transitions import Samples, Transitions

FEWEST_ROWS, MOST_ROWS = 8, 4096
MOST_OFFSETS = 64
MOST_NUMBERS = 2**25  # read from one array


@dataclass
class Memory:
    """R steps, and the columns of the rows that hold them. Each array is (R, ...)."""

    steps: Steps
    observations: tuple[str, Array]
    successors: tuple[str, Array] | None
    scalars: list[tuple[str, Array]]
    taken: dict[str, str] = field(default_factory=dict)  # role: name

    def column_like(self, truth: Array) -> str | None:
        """One that is `truth` (R,), or its opposite, perhaps times gamma."""
        for name, column in self.scalars:
            if len(np.unique(column[column != 0])) <= 1 and (
                np.array_equal(column != 0, truth) or (truth.any() and np.array_equal(column == 0, truth))
            ):
                return name
        return None


def find(holdings: Holdings, track: Track, before: int) -> Memory | None:
    """It must still hold steps from before the clock `before`, which a rollout buffer doesn't."""
    steps = Steps.joined(list(track.steps)[-max(2, MOST_ROWS // track.envs) :])
    for columns in _tables(holdings, track, steps.actions.shape[1]).values():
        wide = [(name, reduced(rows)) for name, rows in columns if rows.shape[1] == track.width]
        for chosen in (steps, steps[~steps.only_reset]) if steps.only_reset.any() else (steps,):
            # The newest step may not have been stored yet.
            for expected in (chosen, chosen[chosen.clock < chosen.clock[-1]]) if wide and len(columns) > 2 else ():
                expected = expected[-len(wide[0][1]) :]
                if len(expected) >= FEWEST_ROWS and expected.clock[0] < before:
                    for slots in _alignments(expected, wide, columns, track.reused):
                        if memory := _read(expected, slots, wide, columns, track.reused):
                            return memory
    return None


def _tables(holdings: Holdings, track: Track, action_width: int) -> dict[int, list[tuple[str, Array]]]:
    """By their number of rows, the arrays that could be columns, each as (rows, width)."""
    widths = dict.fromkeys((track.width, action_width, 1))
    lengths = {one.size // track.width for one in holdings.arrays if one.size % track.width == 0}
    tables: dict[int, list[tuple[str, Array]]] = defaultdict(list)
    for held in holdings.arrays:
        for width in widths:
            rows = held.size // width
            if rows >= FEWEST_ROWS and held.size % width == 0 and rows in lengths and rows % len(held.source) == 0:
                tables[rows].append((held.name, _recent(held, rows, track).reshape(-1, width)))
    return tables


def _recent(held: Held, rows: int, track: Track) -> Array:
    """Of a large ring, only the part around where the newest step should be."""
    most = min(MOST_ITEMS, MOST_NUMBERS // track.width)
    if rows <= most or isinstance(held.source, list):
        return held.numbers
    per_slot = rows // len(held.source)
    newest = track.calls * track.envs // per_slot
    return to_numpy(held.source[np.arange(max(0, newest - most // per_slot), newest) % len(held.source)])


def _alignments(
    steps: Steps, wide: list[tuple[str, Array]], columns: list[tuple[str, Array]], reused: bool
) -> Iterator[Array]:
    """(R,) slots. Where the env reuses its array the observations may be spoiled, so the actions lead."""
    actions = keys_of(reduced(steps.actions))
    acted = [keys_of(reduced(rows)) for _, rows in columns if rows.shape[1] == steps.actions.shape[1]]
    pairs = [(keys_of(rows), keys_of(steps.acted_on)) for _, rows in wide]
    if reused and len(steps) >= 4 * FEWEST_ROWS:
        pairs += [(stored, actions) for stored in acted]
    for stored, truth in pairs:
        starts = np.flatnonzero(stored == truth[0])
        for offset in np.unique(np.linspace(0, len(truth) - 1, 64).astype(int)):
            starts = starts[stored[(starts + offset) % len(stored)] == truth[offset]]
        fitting = [(start + np.arange(len(truth))) % len(stored) for start in starts[:: -(-len(starts) // 4096) or 1]]
        fitting = [slots for slots in fitting if np.array_equal(stored[slots], truth)]
        # An env that repeats itself fits at many offsets, and its actions at one.
        by_action = [slots for slots in fitting if any(np.array_equal(one[slots], actions) for one in acted)]
        yield from (by_action or (fitting if len(fitting) == 1 else []))[-MOST_OFFSETS:][::-1]


def _read(
    steps: Steps, slots: Array, wide: list[tuple[str, Array]], columns: list[tuple[str, Array]], reused: bool
) -> Memory | None:
    def share(rows: Array, truth: Array, among: Array) -> float:
        return float(np.mean((keys_of(rows) == keys_of(truth))[among])) if among.any() else 0.0

    held = [(name, rows[slots].astype(np.float32)) for name, rows in wide]
    inner = ~steps.ended & ~steps.only_reset
    observations = max(held, key=lambda one: share(one[1], steps.acted_on, inner))
    if not reused and share(observations[1], steps.acted_on, inner) < 1:
        return None
    others = (one for one in held if one is not observations and share(one[1], steps.successors, inner) == 1)
    # A script may keep the returned observation too, beside the true successor.
    successors = max(others, key=lambda one: share(one[1], steps.successors, steps.ended), default=None)
    scalars = [(name, rows[slots, 0]) for name, rows in columns if rows.shape[1] == 1]
    memory = Memory(steps, observations, successors, scalars, {"observations": observations[0]})
    if successors:
        memory.taken["next observations"] = successors[0]
    if paid := next((name for name, one in scalars if np.allclose(one, steps.rewards, rtol=1e-5, atol=1e-7)), None):
        memory.taken["rewards"] = paid
    memory.scalars = [one for one in scalars if one[0] not in memory.taken.values()]
    return memory if successors or paid else None


def terminal_flags(memory: Memory) -> tuple[Array | None, bool]:
    """(R,) the rows that the memory marks as terminal, and whether it could also tell the two endings apart."""
    steps, timed_out = memory.steps, memory.steps.timed_out
    merged, apart = memory.column_like(steps.ended), memory.column_like(steps.terminated)
    excuse = timed_out.any() and (memory.column_like(timed_out) or memory.column_like(steps.truncated))
    if merged is not None and timed_out.any() and not (apart and steps.terminated.any()):
        # With no termination yet, the flag of a time limit looks like the flag of either ending.
        twice = sum(np.array_equal(column != 0, steps.ended) for _, column in memory.scalars) > 1
        if not ((twice and not steps.terminated.any()) or apart or (excuse and excuse != merged)):
            memory.taken["terminal flags"] = merged
            return steps.ended, False
    if name := apart or (excuse and merged):
        memory.taken["terminal flags"] = name
        return steps.terminated, True
    return None, False


def transitions(memory: Memory, terminal: Array | None, since: int, reused: bool) -> Iterator[Transitions]:
    """One for each env, of the real steps after the clock `since`."""
    all_steps = memory.steps
    unread = ("action", "reward", *(["terminal"] if terminal is None else []))
    unread += () if memory.successors else ("next observation",)
    for column in np.unique(all_steps.column):
        rows = np.flatnonzero((all_steps.column == column) & (all_steps.clock > since) & ~all_steps.only_reset)
        if not len(rows):
            continue
        steps = all_steps[rows]
        successors = memory.successors[1][rows] if memory.successors else steps.successors
        flags = steps.terminated if terminal is None else terminal[rows]
        stored = Samples(
            observations={"": memory.observations[1][rows, None]},
            actions=steps.actions[:, None],
            rewards=steps.rewards[:, None],
            next_observations={"": successors[:, None]},
            terminal=flags[:, None],
            done=steps.ended[:, None],
        )
        yield Transitions(
            shown={"": np.concatenate([steps.acted_on, steps.following[-1:]])[:, None]},
            actions=stored.actions,
            rewards=stored.rewards,
            terminated=steps.terminated[:, None],
            truncated=steps.truncated[:, None],
            next_observations={"": steps.successors[:, None]},
            stored=stored,
            slots=rows,
            gamma=float("nan"),
            reused=reused,
            unread=unread,
            latest={"": np.concatenate([all_steps.following, all_steps.successors])} if reused else None,
        )


def ends_at_time_limits(holdings: Holdings, keys: Array, steps: Steps) -> str | None:
    """The name of a minibatch's targets, if they equal the bare reward wherever a time limit cut the episode."""
    by_key: dict[int, set[tuple[float, bool, bool]]] = defaultdict(set)
    for key, *facts in zip(keys_of(steps.acted_on).tolist(), steps.rewards, steps.ended, steps.terminated, strict=True):
        by_key[key].add(tuple(facts))
    rows = [row for row, key in enumerate(keys.tolist()) if len(by_key[key]) == 1]
    if not rows:
        return None
    rewards, ended, terminated = map(np.array, zip(*(next(iter(by_key[int(keys[row])])) for row in rows), strict=True))
    for held in holdings.arrays if (ended & ~terminated).any() and not ended.all() else ():
        varies = held.size == len(keys) and len(np.unique(held.numbers)) > 3
        if varies and np.array_equal(np.isclose(held.numbers[rows], rewards, rtol=1e-6, atol=1e-9), ended):
            return held.name
    return None
