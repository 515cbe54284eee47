"""What each env of a script did, as the script saw it, in any autoreset mode."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from rldiag.capture.loop.rows import flat, keys_of, reduced
from rldiag.evidence.arrays import Array

MOST_BYTES = 32 * 2**20  # for each env
ROW_OVERHEAD_BYTES = 64
FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


@dataclass(slots=True)
class Steps:
    """R steps of any envs. Observations are (R, d), and the rest (R,) unless it says otherwise."""

    clock: Array  # counts the calls of step, over all envs
    column: Array  # one number for each env, or place in a vector env
    acted_on: Array
    successors: Array  # what the step produced, before any reset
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

    def __getitem__(self, rows: Any) -> "Steps":
        return Steps(*(getattr(self, name)[rows] for name in self.__slots__))

    @classmethod
    def joined(cls, pieces: list["Steps"]) -> "Steps":
        return cls(*(np.concatenate([getattr(piece, name) for piece in pieces]) for name in cls.__slots__))

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated

    @property
    def timed_out(self) -> Array:
        return self.truncated & ~self.terminated


class Track:
    def __init__(self, first_column: int, envs: int, is_vector: bool, mode: object) -> None:
        self.columns, self.envs = np.arange(first_column, first_column + envs), envs
        self.is_vector, self._resets_in_step = is_vector, mode == "SameStep"
        self.steps: deque[Steps] = deque()
        self.width = self.calls = 0
        self.reused = False  # it returned the same array twice
        self.shown: Array | None = None  # (N, d)
        self.whole: dict[int, Array] = {}  # by key, recent successors that a critic may have to be asked about
        self._last_whole: Array | None = None
        self._returned: Any = None
        self._awaits_reset, self._first = np.zeros(envs, dtype=bool), np.zeros(envs, dtype=bool)

    def forget(self) -> None:
        self.steps, self.whole, self.shown = deque(), {}, None

    def was_reset(self, observations: Any, mask: Any) -> Array:
        """Returns the (N, d) observations."""
        mask = np.ones(self.envs, dtype=bool) if mask is None else np.asarray(mask, dtype=bool)
        self.remember_latest()
        self.shown = self._read(observations)[1]
        if self.steps:
            last = self.steps[-1]
            last.following = self.shown
            last.abandoned = last.abandoned | (mask & ~last.ended & ~last.only_reset)
        self._awaits_reset, self._first = self._awaits_reset & ~mask, self._first | mask
        return self.shown

    def _read(self, observations: Any) -> tuple[Array, Array]:
        if isinstance(observations, np.ndarray):
            self.reused |= isinstance(self._returned, np.ndarray) and np.may_share_memory(observations, self._returned)
        self._returned, whole = observations, flat(observations, self.envs)
        self.width = whole.shape[1]
        return whole, reduced(whole).copy()

    def stepped(self, clock: int, actions: Array, result: tuple[Any, ...]) -> Steps | None:
        self.calls += 1
        whole, returned = self._read(result[0])
        rewards = flat(result[1], self.envs)[:, 0] if hasattr(result[1], "detach") else np.ravel(result[1])
        terminated, truncated = flags_of(result, self.envs)
        ended, successors, awaits = terminated | truncated, returned, terminated | truncated
        if ended.any():
            finals = {
                env: final
                for env in np.flatnonzero(ended).tolist()
                if (final := self._final(result[-1], env)) is not None
            }
            for env, final in finals.items():
                whole[env], awaits[env] = flat(final, 1)[0], False
            successors = reduced(whole).copy() if finals else returned
            self.whole.update(zip(keys_of(successors[ended]).tolist(), whole[ended], strict=True))
        # A single env that is stepped on after its end only resets itself if a wrapper makes it.
        only_reset = self._awaits_reset & (self.is_vector or (rewards == 0) & ~ended)
        step = None
        if self.shown is not None:
            step = Steps(
                clock=np.full(self.envs, clock),
                column=self.columns,
                acted_on=self.shown,
                successors=successors,
                following=returned,
                actions=actions,
                rewards=rewards.astype(np.float64),
                terminated=terminated,
                truncated=truncated,
                only_reset=only_reset,
                abandoned=np.zeros(self.envs, dtype=bool),
                first=self._first,
            )
            self.steps.append(step)
            if len(self.steps) * (returned.nbytes + self.envs * ROW_OVERHEAD_BYTES) > MOST_BYTES:
                self.steps.popleft()
        self._awaits_reset = awaits & (not self._resets_in_step)
        self._first = only_reset | (ended & ~self._awaits_reset)
        self.shown, self._last_whole = returned, whole
        return step

    def remember_latest(self) -> None:
        if self._last_whole is not None:
            self.whole.update(zip(keys_of(reduced(self._last_whole)).tolist(), self._last_whole, strict=True))

    def _final(self, infos: Any, env: int) -> Any:
        if isinstance(infos, list | tuple):
            return infos[env].get(FINAL_KEYS[-1])
        held = next((infos[key] for key in FINAL_KEYS if key in infos), None)
        if isinstance(held, dict) and self.is_vector:
            return {key: part[env] for key, part in held.items() if not key.startswith("_")}
        return held[env] if self.is_vector and held is not None else held


def flags_of(result: tuple[Any, ...], envs: int) -> tuple[Array, Array]:
    """Terminated and truncated, each (N,), from a Gymnasium step or an SB3 vector env's."""
    first = flat(result[2], envs)[:, 0] != 0
    if len(result) == 5:
        return first, flat(result[3], envs)[:, 0] != 0
    infos = result[3] if isinstance(result[3], list | tuple) else [result[3]] * envs
    cut = np.array([bool(np.all(info.get("TimeLimit.truncated", False))) for info in infos]) & first
    return first & ~cut, cut
