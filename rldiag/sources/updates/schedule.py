"""When to record the env's steps, and when to trace the learner. It counts and never times, so a verdict repeats.

Tracing is slow, so it comes in windows, at widening intervals. Time is counted in calls of `step`; or, in a program
that steps no env, in updates.
"""

import sys
from dataclasses import dataclass
from typing import Literal

# What a learner's updates use: the steps since the last one, or samples of any earlier steps.
Kind = Literal["rollouts", "samples"]


@dataclass(frozen=True)
class Quota:
    """A window lasts until it has seen this much."""

    steps: int  # of a learner from rollouts
    losses: int  # of any other
    most_losses: int  # while recorded time limits have yet to turn up in a batch


FIRST, LATER = Quota(384, 64, 384), Quota(32, 12, 48)
# Of a learner that declares its buffers, so that only the form of its losses is news.
BRIEF_FIRST, BRIEF_LATER = Quota(1, 8, 8), Quota(1, 2, 2)
EARLY_GROWTH, GROWTH, BRIEF_GROWTH = 1.3, 1.6, 2.0  # of the count of calls, from a window's end to the next one's start
# A rollout of so many envs is much evidence, and slow to read. So windows are rarer, and the second waits longer.
MANY_ENVS, MANY_ENVS_GROWTH, MANY_ENVS_FIRST_GAP = 1024, 4, 1024
MIN_GAP = 64  # calls between two windows
TAIL = 64  # calls: of a long rollout, a later window takes only the end
ALWAYS_RECORDED, LEAD = 4096, 256  # calls: at the start of a run that samples, and at least before each window
MAX_RECORDED_STEPS = 2**17  # With many envs, both of those are cut to so many steps.
# Calls before the first update. The first allows for the usual rollout of 2,048, and a few calls around it.
MAX_TRACED_WAIT, MAX_RECORDED_WAIT = 2064, 16384
STUDIED, STUDIED_LATER = 96, 8  # calls of a window at which the choice of actions is traced too
MAX_EXTRA_WINDOWS, EXTRA_WINDOW_CALLS = 5, 1024  # those that are opened to see a time limit
LIMIT_SLACK = 2  # calls: an env may end an episode at its limit, or one step past it
MIN_ROLLOUT = 32  # steps for each update; with fewer, a learner of unknown kind is taken to sample
NEVER = sys.maxsize


class Schedule:
    """Says whether a window is open, and whether steps are recorded. The learner counts its `calls`."""

    def __init__(self, brief: bool) -> None:
        self._brief = brief
        self.kind: Kind | None = None
        self.calls = self.windows = 0  # calls so far; windows that have ended
        self.wake_at = 0  # until this call, nothing is recorded or traced, and `wake` needn't be called
        self.is_open = True
        self.sees_every_update = True  # If not, it must ask to see one when the next window is overdue.
        self._is_for_one_update = False  # this window
        self.losses = self.optimiser_steps = self._steps = self._updates = 0  # in this window
        self._opens_at = self._records_from = self._opened_at = self._updated_at = 0  # calls
        self._last_gap = self._longest_gap = 0  # calls between two updates
        self._awaits_rollout = True  # the next window can't be placed until an update shows where a rollout begins
        self._extra_windows = self._missed_time_limits = self._seeks_until = 0

    @property
    def quota(self) -> Quota:
        first, later = (BRIEF_FIRST, BRIEF_LATER) if self._brief else (FIRST, LATER)
        return later if self.windows else first

    @property
    def records(self) -> bool:
        """Whether steps go into the learner's log."""
        if self.is_open:
            return self._waited < (self._patience if self._longest_gap else MAX_RECORDED_WAIT)
        return self.kind != "rollouts" and (self.calls >= self._records_from or self.calls < self._seeks_until)

    @property
    def traces(self) -> bool:
        """Whether the learner's operations go onto the tape."""
        return self.is_open and self._waited < self._patience

    @property
    def is_inside_a_rollout(self) -> bool:
        """Whether several steps have come since the last update, or since the window opened."""
        return self._waited > 4

    @property
    def is_deep_in_a_rollout(self) -> bool:
        """Whether the choice of actions has been studied, so that only the values still matter."""
        return self.is_inside_a_rollout and self.calls - self._opened_at > (STUDIED_LATER if self.windows else STUDIED)

    @property
    def seeks_time_limit(self) -> bool:
        """Whether this window was opened to see a time limit."""
        return self._opened_at < self._seeks_until

    @property
    def is_overdue(self) -> bool:
        """Whether the next window waits only for an update to show where a rollout begins."""
        return not self.is_open and self.calls >= self._opens_at

    def opens_within(self, calls: int) -> bool:
        """Whether a window is open, or one may be after so many more calls."""
        return self.is_open or self.calls + calls >= self._opens_at

    @property
    def _waited(self) -> int:
        return self.calls - max(self._updated_at, self._opened_at)

    @property
    def _patience(self) -> int:
        """How many calls to wait for an update. An evaluation may take any number, and no update follows it."""
        if not self._longest_gap:
            return MAX_TRACED_WAIT
        return min(max(2 * self._longest_gap, MAX_TRACED_WAIT // 2), MAX_RECORDED_WAIT)

    def wake(self) -> None:
        """Open a window if one is due at this call, and set `wake_at`."""
        is_placed = self.kind != "rollouts" or not self._awaits_rollout
        if not self.is_open and self.calls >= self._opens_at and is_placed:
            self._open()
        if self.is_open or self.records:
            self.wake_at = self.calls + 1
        elif self.kind == "rollouts":
            self.wake_at = self._opens_at if is_placed or not (self.sees_every_update or self.is_overdue) else NEVER
        else:
            self.wake_at = min(self._records_from, self._opens_at)

    def stop(self) -> None:
        """Open no window again."""
        self.is_open, self._extra_windows = False, MAX_EXTRA_WINDOWS
        self._opens_at = self._records_from = NEVER

    def open_for_one_update(self) -> None:
        """Open a window now, that the next update ends."""
        self._open()
        self._is_for_one_update = True

    def _open(self) -> None:
        self._is_for_one_update = False
        self.is_open, self._awaits_rollout, self._opened_at = True, True, self.calls
        self.losses = self.optimiser_steps = self._steps = self._updates = 0

    def time_limit_missed(self, is_replayed: bool) -> None:
        """Open an extra window, since a time limit came between windows and none has been checked yet.

        Each extra window waits for twice as many missed time limits as the last.
        """
        self._missed_time_limits += 1
        is_due = self._missed_time_limits >= 2**self._extra_windows and self._extra_windows < MAX_EXTRA_WINDOWS
        if not is_due or self.calls < self._seeks_until:
            return
        must_wait = is_replayed and not self.records  # for another, which will be recorded
        self._extra_windows, self._missed_time_limits = self._extra_windows + 1, 0
        self._seeks_until, self.wake_at = self.calls + EXTRA_WINDOW_CALLS, 0
        self._opens_at = min(self._opens_at, self._seeks_until - 1 if must_wait else self.calls)
        if self.kind == "samples" and not is_replayed:  # The update that follows at once is its only use.
            self._open()

    def time_limit_is_due(self, calls: int) -> None:
        """Bring the next window forward to a time limit that is expected after so many more calls."""
        due = self.calls + calls
        if due < self._opens_at < NEVER and self._extra_windows < MAX_EXTRA_WINDOWS:
            self._extra_windows, self._seeks_until = self._extra_windows + 1, due + LIMIT_SLACK
            self._opens_at, self._records_from = due, min(self._records_from, due - LIMIT_SLACK)
            if self.kind == "rollouts" and calls <= self._last_gap:  # It is in the rollout that begins now.
                self._awaits_rollout, self._opens_at, self.wake_at = False, self.calls, 0

    def has_enough_losses(self, wants_time_limit: bool) -> bool:
        return self.losses >= (self.quota.most_losses if wants_time_limit else self.quota.losses)

    def after_untraced_update(self, wants_time_limit: bool) -> None:
        """If the next rollout will reach the next window, place that window in it."""
        gap, self._updated_at = self.calls - self._updated_at, self.calls
        is_regular, self._last_gap = gap == self._last_gap, gap
        self._longest_gap = 1 if self.kind == "samples" else max(self._longest_gap, gap)
        if self.kind == "rollouts" and self.calls + gap >= self._opens_at:
            is_seeking = wants_time_limit and self.calls < self._seeks_until
            wait = max(0, gap - TAIL) if is_regular and not is_seeking else 0
            self._awaits_rollout, self._opens_at, self.wake_at = False, self.calls + wait, 0

    def after_traced_update(self, steps: int, envs: int, wants_time_limit: bool) -> bool:
        """Count an update, for which `steps` steps of `envs` envs were recorded. Returns whether the window ends."""
        self._last_gap, self._updated_at = self.calls - self._updated_at, self.calls
        self._longest_gap = 1 if self.kind == "samples" else max(self._longest_gap, self._last_gap)
        self._steps, self._updates = self._steps + steps, self._updates + 1
        is_over = self._is_for_one_update or self._updates >= self.quota.most_losses
        if not (is_over or self._has_seen_enough(wants_time_limit)):
            return False
        self._close(max(MIN_GAP, MAX_RECORDED_STEPS // max(envs, 1)))
        if envs >= MANY_ENVS and self.kind == "rollouts":
            self._opens_at = max(self.calls * MANY_ENVS_GROWTH, MANY_ENVS_FIRST_GAP)
        return True

    def _has_seen_enough(self, wants_time_limit: bool) -> bool:
        if self.kind == "samples" or (self.kind is None and self._steps < MIN_ROLLOUT * self._updates):
            return self.has_enough_losses(wants_time_limit)
        # After a long warm-up, only the second update tells a replay learner from one that uses rollouts.
        is_known = self.kind is not None or self._brief
        is_repeated = self._updates > 1 or (is_known and self.optimiser_steps > 1)
        is_seeking = wants_time_limit and self.calls < self._seeks_until
        return self._steps >= self.quota.steps and is_repeated and not is_seeking

    def _close(self, most_recorded: int) -> None:
        """End a window and plan the next, with at most so many calls recorded before it."""
        self.is_open, self.windows = False, self.windows + 1
        always_recorded = 0 if self._brief else min(ALWAYS_RECORDED, most_recorded)
        if self._brief:
            growth, lead = BRIEF_GROWTH, LEAD
        else:
            growth = EARLY_GROWTH if self.kind == "samples" and self.calls < ALWAYS_RECORDED else GROWTH
            lead = max(LEAD, self.calls // 32)
        self._opens_at = max(int(self.calls * growth), self.calls + MIN_GAP)
        self._records_from = 0 if self._opens_at < always_recorded else self._opens_at - min(lead, most_recorded)
