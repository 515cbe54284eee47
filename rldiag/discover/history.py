"""The steps of a program's envs as rows of numbers, among which its own arrays can be looked for."""

from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from rldiag.discover.rows import flat, keys_of, reduced
from rldiag.evidence.arrays import Array, Parts
from rldiag.evidence.steps import EndFlags, Step, flags_of

MAX_BYTES = 32 * 2**20  # for each env
ROW_OVERHEAD_BYTES = 64


@dataclass
class StepRows(EndFlags):
    """R steps of any envs. Observations are (R, d), and the rest (R,) unless it says otherwise."""

    clock: Array  # counts the calls of step, over all envs
    column: Array  # one number for each env, or place in a vector env
    acted_on: Array
    next_observations: Array  # what the step produced, before any reset
    following: Array  # what the column's next call acts on
    actions: Array  # (R, A)
    rewards: Array
    terminated: Array
    truncated: Array
    only_reset: Array  # the call did nothing but begin the next episode
    abandoned: Array  # the script reset the env after this step, in mid-episode
    first: Array  # of its episode

    def __len__(self) -> int:
        return len(self.clock)

    def __getitem__(self, rows: Any) -> "StepRows":
        return StepRows(*(getattr(self, name)[rows] for name in self.__dataclass_fields__))

    @classmethod
    def joined(cls, pieces: list["StepRows"]) -> "StepRows":
        return cls(*(np.concatenate([getattr(piece, name) for piece in pieces]) for name in cls.__dataclass_fields__))


class History:
    """The latest steps of one env or vector env."""

    def __init__(self, first_column: int, envs: int) -> None:
        self.columns, self.envs = np.arange(first_column, first_column + envs), envs
        self.steps: deque[StepRows] = deque()
        self.width = self.calls = 0
        self.reused = False  # it returned the same array twice
        self.whole: dict[int, Array] = {}  # by key, recent next observations that a critic may have to be asked about
        self._last_whole: Array | None = None

    def forget(self) -> None:
        self.steps, self.whole, self._last_whole = deque(), {}, None

    def was_reset(self, shown: Parts, mask: Any) -> None:
        self.remember_latest()
        if self.steps:
            last = self.steps[-1]
            last.following = reduced(flat(shown, self.envs)).copy()
            last.abandoned |= (True if mask is None else np.asarray(mask, dtype=bool)) & ~last.ended & ~last.only_reset

    def add(self, step: Step) -> StepRows | None:
        self.calls, self.reused = self.calls + 1, self.reused or step.reused
        whole, (terminated, truncated) = flat(step.observations, self.envs), flags_of([step])
        following = produced = reduced(whole).copy()
        for env, ending in step.endings.items():
            if ending.final is not None:
                whole[env] = flat({key: ending.final[key] for key in step.observations}, 1)[0]
        if ended := list(step.endings):
            produced = reduced(whole).copy()
            self.whole.update(zip(keys_of(produced[ended]).tolist(), whole[ended], strict=True))
        self.width, self._last_whole = whole.shape[1], whole
        if not step.acted_on:
            return None
        rows = StepRows(
            clock=np.full(self.envs, step.clock),
            column=self.columns,
            acted_on=self.steps[-1].following if self.steps else reduced(flat(step.acted_on, self.envs)).copy(),
            next_observations=produced,
            following=following,
            actions=flat({"": step.actions}, self.envs),
            rewards=step.rewards.astype(np.float64),
            terminated=terminated[0],
            truncated=truncated[0],
            only_reset=step.only_reset,
            abandoned=np.zeros(self.envs, dtype=bool),
            first=step.first,
        )
        self.steps.append(rows)
        if len(self.steps) * (following.nbytes + self.envs * ROW_OVERHEAD_BYTES) > MAX_BYTES:
            self.steps.popleft()
        return rows

    def remember_latest(self) -> None:
        if self._last_whole is not None:
            self.whole.update(zip(keys_of(reduced(self._last_whole)).tolist(), self._last_whole, strict=True))

    def after(self, clock: int) -> list[StepRows]:
        """The newest first."""
        return list(takewhile(lambda step: step.clock[0] > clock, reversed(self.steps)))


def steps_since(histories: list[History], clock: int) -> StepRows | None:
    """In order of time, those of the commonest shape."""
    pieces = [step for history in histories for step in history.after(clock)]
    shapes = [(piece.acted_on.shape[1], piece.actions.shape[1]) for piece in pieces]
    commonest = max(set(shapes), key=shapes.count, default=None)
    alike = [piece for piece, shape in zip(pieces, shapes, strict=True) if shape == commonest]
    return StepRows.joined(sorted(alike, key=lambda piece: piece.clock[0])) if alike else None
