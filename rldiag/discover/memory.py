"""Find a hand-made replay memory by its content, and set its rows beside what the env did."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rldiag.discover.history import History, StepRows
from rldiag.discover.holdings import Held, Holdings
from rldiag.discover.rows import keys_of, reduced
from rldiag.evidence.arrays import Array, to_numpy
from rldiag.evidence.transitions import Samples, Transitions

MIN_ROWS, MAX_ROWS = 8, 4096
MAX_OFFSETS, MAX_ITEMS = 64, 2**15
MAX_NUMBERS = 2**25  # read from one array


@dataclass
class Memory:
    """R steps, and the columns of the rows that hold them. Each array is (R, ...)."""

    steps: StepRows
    indices: Array  # in the memory
    observations: tuple[str, Array]
    next_observations: tuple[str, Array] | None
    scalars: list[tuple[str, Array]]
    taken: dict[str, str] = field(default_factory=dict)  # role: name
    rewards: Array | None = None
    reward_scale: float = 1.0
    actions: Array | None = None

    def column_like(self, truth: Array) -> str | None:
        """One that is `truth` (R,), or its opposite, perhaps times gamma."""
        for name, column in self.scalars:
            if len(np.unique(column[column != 0])) <= 1 and (
                np.array_equal(column != 0, truth) or (truth.any() and np.array_equal(column == 0, truth))
            ):
                return name
        return None


def find(holdings: Holdings, history: History, before: int) -> Memory | None:
    """It must still hold steps from before the clock `before`, which a rollout buffer doesn't."""
    steps = StepRows.joined(list(history.steps)[-max(2, MAX_ROWS // history.envs) :])
    for columns in _tables(holdings, history, steps.actions.shape[1]).values():
        wide = [(name, reduced(rows)) for name, rows in columns if rows.shape[1] == history.width]
        for chosen in (steps, steps[~steps.only_reset]) if steps.only_reset.any() else (steps,):
            # The newest step may not have been stored yet.
            for expected in (chosen, chosen[chosen.clock < chosen.clock[-1]]) if wide and len(columns) > 2 else ():
                expected = expected[-len(wide[0][1]) :]
                if len(expected) >= MIN_ROWS and expected.clock[0] < before:
                    for indices in _alignments(expected, wide, columns, history.reused):
                        if memory := _read(expected, indices, wide, columns, history.reused):
                            return memory
    return None


def _tables(holdings: Holdings, history: History, action_width: int) -> dict[int, list[tuple[str, Array]]]:
    """By their number of rows, the arrays that could be columns, each as (rows, width)."""
    widths = dict.fromkeys((history.width, action_width, 1))
    lengths = {held.size // history.width for held in holdings.arrays if held.size % history.width == 0}
    tables: dict[int, list[tuple[str, Array]]] = defaultdict(list)
    for held in holdings.arrays:
        for width in widths:
            rows = held.size // width
            if rows >= MIN_ROWS and held.size % width == 0 and rows in lengths and rows % len(held.source) == 0:
                tables[rows].append((held.name, _recent(held, rows, history).reshape(-1, width)))
    return tables


def _recent(held: Held, rows: int, history: History) -> Array:
    """Of a large ring, only the part around where the newest step should be."""
    most = min(MAX_ITEMS, MAX_NUMBERS // history.width)
    if rows <= most or isinstance(held.source, list):
        return held.numbers
    per_index = rows // len(held.source)
    newest = history.calls * history.envs // per_index
    return to_numpy(held.source[np.arange(max(0, newest - most // per_index), newest) % len(held.source)])


def _alignments(
    steps: StepRows, wide: list[tuple[str, Array]], columns: list[tuple[str, Array]], reused: bool
) -> Iterator[Array]:
    """(R,) indices. Where the env reuses its array the observations may be spoiled, so the actions lead."""
    actions = keys_of(reduced(steps.actions))
    acted = [keys_of(reduced(rows)) for _, rows in columns if rows.shape[1] == steps.actions.shape[1]]
    pairs = [(keys_of(rows), keys_of(steps.acted_on)) for _, rows in wide]
    if reused and len(steps) >= 4 * MIN_ROWS:
        pairs += [(stored, actions) for stored in acted]
    for stored, truth in pairs:
        starts = np.flatnonzero(stored == truth[0])
        for offset in np.unique(np.linspace(0, len(truth) - 1, 64).astype(int)):
            starts = starts[stored[(starts + offset) % len(stored)] == truth[offset]]
        fitting = [(start + np.arange(len(truth))) % len(stored) for start in starts[:: -(-len(starts) // 4096) or 1]]
        fitting = [indices for indices in fitting if np.array_equal(stored[indices], truth)]
        # An env that repeats itself fits at many offsets, and its actions at one.
        by_action = [indices for indices in fitting if any(np.array_equal(keys[indices], actions) for keys in acted)]
        yield from (by_action or (fitting if len(fitting) == 1 else []))[-MAX_OFFSETS:][::-1]


def _read(
    steps: StepRows, indices: Array, wide: list[tuple[str, Array]], columns: list[tuple[str, Array]], reused: bool
) -> Memory | None:
    def share(rows: Array, truth: Array, among: Array) -> float:
        return float(np.mean((keys_of(rows) == keys_of(truth))[among])) if among.any() else 0.0

    held = [(name, rows[indices].astype(np.float32)) for name, rows in wide]
    inner = ~steps.ended & ~steps.only_reset
    observations = max(held, key=lambda column: share(column[1], steps.acted_on, inner))
    if not reused and share(observations[1], steps.acted_on, inner) < 1:
        return None
    others = (
        column
        for column in held
        if column is not observations and share(column[1], steps.next_observations, inner) == 1
    )
    # A script may keep the returned observation too, beside the true next one.
    next_observations = max(
        others, key=lambda column: share(column[1], steps.next_observations, steps.ended), default=None
    )
    scalars = [(name, rows[indices, 0]) for name, rows in columns if rows.shape[1] == 1]
    memory = Memory(steps, indices, observations, next_observations, scalars, {"observations": observations[0]})
    if next_observations:
        memory.taken["next observations"] = next_observations[0]
    actions = (rows[indices] for _, rows in columns if rows.shape[1] == steps.actions.shape[1])
    memory.actions = next((rows for rows in actions if np.allclose(rows, steps.actions)), None)
    if rewards := _rewards_among(scalars, steps):
        memory.taken["rewards"], memory.rewards, memory.reward_scale = rewards
    memory.scalars = [column for column in scalars if column[0] not in memory.taken.values()]
    return memory if next_observations or (rewards and memory.reward_scale == 1) else None


def _rewards_among(columns: list[tuple[str, Array]], steps: StepRows) -> tuple[str, Array, float] | None:
    """The name, the (R,) column and the scale. A script may scale its rewards, and change them at endings."""
    inner, found = ~steps.ended & ~steps.only_reset, []
    for name, column in columns:
        scale = float(
            f"{column[inner] @ steps.rewards[inner] / (steps.rewards[inner] @ steps.rewards[inner] or np.nan):.5g}"
        )
        scale = 1.0 if np.isnan(scale) else scale
        right = np.isclose(column, scale * steps.rewards, rtol=1e-4, atol=1e-7)
        # Where every step has the same reward, a mask of the endings looks like rewards that are 0 there.
        is_mask = (~right).any() and not column[~right].any() and np.ptp(steps.rewards) == 0
        is_flag = not steps.rewards[inner].any() and not right.all()
        if scale > 0 and right[inner].all() and not (is_mask or is_flag):
            found.append(((scale != 1, np.count_nonzero(~right)), (name, column, scale)))
    return min(found, key=lambda option: option[0])[1] if found else None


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
    read = {"action": memory.actions, "reward": memory.rewards, "next observation": memory.next_observations}
    unread = tuple(name for name, column in {**read, "terminal": terminal}.items() if column is None)
    for column in np.unique(all_steps.column):
        rows = np.flatnonzero((all_steps.column == column) & (all_steps.clock > since) & ~all_steps.only_reset)
        if not len(rows):
            continue
        steps = all_steps[rows]
        next_observations = memory.next_observations[1][rows] if memory.next_observations else steps.next_observations
        flags = steps.terminated if terminal is None else terminal[rows]
        stored = Samples(
            observations={"": memory.observations[1][rows, None]},
            actions=steps.actions[:, None],
            rewards=(steps.rewards if memory.rewards is None else memory.rewards[rows])[:, None],
            next_observations={"": next_observations[:, None]},
            terminal=flags[:, None],
            done=steps.ended[:, None],
        )
        yield Transitions(
            shown={"": np.concatenate([steps.acted_on, steps.following[-1:]])[:, None]},
            actions=stored.actions,
            rewards=steps.rewards[:, None],
            terminated=steps.terminated[:, None],
            truncated=steps.truncated[:, None],
            next_observations={"": steps.next_observations[:, None]},
            stored=stored,
            buffer_indices=memory.indices[rows],
            gamma=float("nan"),
            reused=reused,
            unread=unread,
            by_content=True,
            reward_scale=memory.reward_scale,
            latest={"": np.concatenate([all_steps.following, all_steps.next_observations])} if reused else None,
        )


def ends_at_time_limits(holdings: Holdings, keys: Array, steps: StepRows) -> str | None:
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
