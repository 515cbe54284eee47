"""What the readers of torch's and JAX's updates share: how much of an update to trace, and when a window has enough."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from rldiag.evidence.feed import Feed
from rldiag.evidence.steps import Step
from rldiag.infer.loss_terms import LossTerm
from rldiag.sources.framework import Depth
from rldiag.sources.updates.schedule import Schedule
from rldiag.sources.updates.step_log import StepLog
from rldiag.sources.updates.targets import TargetReader

MIN_LOSSES = 8  # of an update that may be a replay learner's, before tracing pauses
LARGE_ROLLOUT = 2**15  # steps. No replay learner's first losses would have as many rows.
MAX_LOSSES_WITHOUT_ROWS = 64  # of an update, before tracing pauses though none could be read


class Tracing(Enum):
    """How far the tracing of one update has got."""

    ON = "it hasn't shown enough yet"
    ENOUGH = "it has; but pausing before the next loss might miss how the next action is chosen"
    PAUSED = "the rest of it isn't traced"


@dataclass(slots=True)
class Update:
    """What has happened since the last env step."""

    optimisers: set[int] = field(default_factory=set)  # the identities of those that have stepped
    losses: int = 0
    traced_losses: int = 0
    rows: dict[Hashable, int] = field(default_factory=dict)  # read for each term, since tracing last went on
    # Each term that weights log-probabilities, with the layers that a gradient through its weights enters.
    advantages: list[tuple[LossTerm, set[Any]]] = field(default_factory=list)
    tracing: Tracing = Tracing.ON


class WindowedReader(ABC):
    """Traces a learner's updates while a window is open.

    An update is the losses and optimiser steps between two env steps.
    """

    targets: TargetReader

    def __init__(self, feed: Feed, log: StepLog, schedule: Schedule, depth: Depth) -> None:
        self._feed, self._log, self._schedule, self._depth = feed, log, schedule, depth
        self.update, self.count = Update(), 0  # the one in progress; those that have ended
        self._steps_before = 0  # the learner's, at the last update

    @abstractmethod
    def set_tracing(self, wanted: bool) -> None:
        """Start tracing, if that is wanted and the schedule allows it, or else stop."""

    @abstractmethod
    def step_aside(self) -> None:
        """Stop tracing, while the learner is evaluated or another one runs."""

    @abstractmethod
    def end_update(self) -> bool:
        """Compare the update's terms with the recorded steps, if it was traced. Returns whether that ends a window."""

    @abstractmethod
    def close(self, finished: bool, interval_to_come: int | None) -> None:
        """Hand on what became of the weights. `finished` says that the program ended by itself."""

    def after_ending_between_windows(self, step: Step, traces_acting: Callable[[], bool]) -> None:
        """Ask for an extra window if this is a time limit, and no target at one has been read yet."""
        if self._depth >= Depth.TARGETS and not self.targets.saw_time_limit and _has_time_limit(step):
            self._schedule.time_limit_missed(self.targets.is_replay)
            self.set_tracing(traces_acting())

    def _has_shown_enough(self) -> bool:
        """Whether this update has shown a rollout's first epoch, or a window's share of batches."""
        update, schedule = self.update, self._schedule
        if schedule.kind == "samples" or self._depth < Depth.TARGETS:
            return schedule.has_enough_losses(self._wants_time_limit) and update.traced_losses > 1
        if not update.rows and update.traced_losses > MAX_LOSSES_WITHOUT_ROWS:
            return True
        return self._has_shown_an_epoch()

    def _has_shown_an_epoch(self) -> bool:
        update, schedule = self.update, self._schedule
        is_covered = min(update.rows.values(), default=0) >= self._log.steps - self._steps_before
        is_a_rollout = schedule.kind == "rollouts" or self._log.steps - self._steps_before >= LARGE_ROLLOUT
        return is_covered and update.traced_losses >= (2 if is_a_rollout else MIN_LOSSES)

    @property
    def _wants_time_limit(self) -> bool:
        """Whether a window should go on until a target at a time limit has been read."""
        targets = self.targets
        is_in_reach = targets.kind == "rollouts" or targets.samples.has_time_limit or self._schedule.seeks_time_limit
        return is_in_reach and not targets.saw_time_limit


def _has_time_limit(step: Step) -> bool:
    if step.endings:
        return any(ending.timed_out for ending in step.endings.values())
    return len(step.flags) == 2 and bool(step.flags[1].any())
