"""One learner of a hand-written loop: the steps of its envs, its audit, and the episodes that it learned from."""

import sys
import weakref
from bisect import bisect_left
from collections import deque
from types import FrameType
from typing import TYPE_CHECKING, Any

from rldiag.capture.envs.track import Track
from rldiag.capture.locations import running_line
from rldiag.discover.history import History, StepRows
from rldiag.evidence.decisions import Decision, StatefulCall
from rldiag.evidence.episodes import Cast, Episode, Resumption, WrapperChange
from rldiag.evidence.evaluation import ActionModes, EvalObservations, MaskUse, StatisticsCount
from rldiag.evidence.feed import Feed
from rldiag.evidence.logged import EvaluationLog, LoggedValue, Readings
from rldiag.evidence.rollout import LogProbs, Rollout
from rldiag.evidence.steps import Step
from rldiag.evidence.transitions import Transitions
from rldiag.evidence.updates import OptimiserStep, ResetRows

if TYPE_CHECKING:
    from rldiag.capture.loop.audit import Audit
    from rldiag.capture.torch.networks import NetworkTap

MAX_HISTORIES, MAX_WAITING = 64, 4096
CALL_TO_ADD = (
    ". Just before the update, add print(rldiag.check_rollout(rewards=..., terminated=..., truncated=..., values=..., "
    "next_values=..., advantages=..., gamma=..., gae_lambda=...))"
)
OF_EVALUATION = (ActionModes, EvalObservations, StatisticsCount, MaskUse, Decision, StatefulCall)


class LoopLearner:
    """Evaluation on fixed seeds is no fault, so an episode's evidence waits until it is known to be training's."""

    def __init__(self, feed: Feed, outside: FrameType | None) -> None:
        self._feed, self._outside = feed, outside
        self.histories: list[History] = []
        self.steps = self.updates = self._columns = 0
        self.listening = False  # to its networks
        self._by_track: weakref.WeakKeyDictionary[Track, History] = weakref.WeakKeyDictionary()
        self._audit: Audit | None = None
        self._update_clocks: list[int] = []
        self._episodes: dict[int, tuple[int, int, int]] = {}  # by column, the last one's first and last clock, and step
        self._began: dict[int, int] = {}  # by column
        self._waiting: deque[tuple[Any, int, int, int]] = deque(maxlen=MAX_WAITING)  # with its column and clocks
        self._changes: dict[WrapperChange, None] = {}
        if not feed.subject:
            self._expect()

    def _expect(self) -> None:
        feed = self._feed
        feed.subject, feed.idle, feed.required = "the program's own loop", True, ("targets", "storage")
        feed.expect(f"no torch optimiser was seen to step after a Gymnasium env did{CALL_TO_ADD}", Rollout)
        feed.expect("no replay memory was found", Transitions)
        feed.expect("no call of step only reset an env", ResetRows)
        feed.expect("no torch optimiser was seen to step after an env did", OptimiserStep)
        feed.expect("no whole episode was seen to be learned from, in an env that rldiag can look into", Episode)
        feed.expect("no vector env was seen to cast an observation", Cast)
        feed.expect("rldiag follows only an SB3 model's policy and learn", LogProbs, Resumption)
        feed.expect("rldiag follows only SB3's logger", LoggedValue, Readings, EvaluationLog)
        feed.expect("rldiag knows an evaluation only by an SB3 model's predict", *OF_EVALUATION)

    def attach(self, networks: "NetworkTap", clock: int) -> None:
        from rldiag.capture.loop import audit, frames

        self._audit = audit.Audit(
            self._feed, networks, self.histories, lambda: frames.search(sys._getframe(), self._outside)
        )
        self._audit.begin_afresh(clock)

    @property
    def saw_time_limit(self) -> bool:
        return self._audit is None or self._audit.saw_time_limit

    def was_reset(self, track: Track, mask: Any) -> None:
        if history := self._by_track.get(track):
            history.was_reset(track.shown, mask)
            self._take_news(track, history)

    def skip(self, track: Track) -> None:
        if history := self._by_track.get(track):
            history.calls, self.steps = history.calls + 1, self.steps + history.envs

    def stepped(self, track: Track, step: Step) -> tuple[int, StepRows] | None:
        """Returns the width of an observation, and the step's rows."""
        if (history := self._by_track.get(track)) is None:
            history = self._by_track[track] = History(self._columns, len(step.rewards))
            self._columns, self.histories[:] = self._columns + history.envs, [*self.histories[-MAX_HISTORIES:], history]
        self.steps += history.envs
        rows, first = history.add(step), int(history.columns[0])
        self._began |= {first + env: step.clock for env in step.first.nonzero()[0].tolist()}
        for env in step.endings:
            self._episodes[first + env] = (
                self._began.get(first + env, step.clock),
                step.clock,
                history.calls * history.envs,
            )
        if not self.updates and history.calls == 1 == len(self.histories):
            self._feed.subject = f"the program's own loop on {track.name}"
        self._take_news(track, history, step)
        return None if rows is None else (history.width, rows)

    def _take_news(self, track: Track, history: History, step: Step | None = None) -> None:
        self._changes |= dict.fromkeys(track.layers.all_changes())
        for item in track.news:
            column = int(history.columns[item.env])
            if isinstance(item, Cast):
                item.step = history.calls * history.envs
                self._feed.add(item)
            elif column in self._episodes and (
                isinstance(item, Episode) or (step and step.endings[item.env].timed_out)
            ):
                first, last, item.step = self._episodes[column]
                self._waiting.append((item, column, first, last))

    def before_optimiser_step(self, clock: int, first: bool) -> None:
        """At an update's first optimiser step, and at each other optimiser's first."""
        if not self.updates and self._feed.idle:
            self._feed.idle, self._feed.location = False, running_line()
            self._feed.expect(
                f"no array was recognised as advantages, returns or a replay memory{CALL_TO_ADD}", Rollout
            )
        self.updates += first
        self._update_clocks += [clock] * first
        with self._feed.guarded("auditing the loop", Rollout, Transitions):
            assert self._audit is not None
            self._audit.before_step(first)

    def after_update(self, clock: int) -> bool:
        """Returns whether enough has been seen."""
        assert self._audit is not None
        with self._feed.guarded("auditing the loop", Rollout, Transitions):
            self._audit.after_update(clock)
        return self._audit.has_seen_enough

    def wake(self, clock: int) -> None:
        assert self._audit is not None
        self._audit.begin_afresh(clock)

    def rest(self) -> None:
        trained = self._audit.trained_endings if self._audit else set()
        busiest = max(self.histories, key=lambda history: history.calls, default=None)
        for item, column, first, last in self._waiting:
            # With no rows recognised, an episode of the busiest env is training's if an update fell within it.
            later = self._update_clocks[bisect_left(self._update_clocks, first) :][:1]
            is_likely = not trained and busiest and column in busiest.columns and later and later[0] <= last
            if (last, column) in trained or is_likely:
                self._feed.add(item)
        for change in self._changes:
            self._feed.add(change)
        self._waiting.clear()
        self._changes, self._update_clocks, self.listening = {}, [], False
        for history in self.histories:
            history.forget()
        self._feed.catch_up()
