"""Follow the loop of a program that we know nothing about, and get out of its way once enough is seen."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from rldiag.capture.envs.recorder import MAX_FOLLOWED_TRACKS, EnvRecorder
from rldiag.capture.envs.track import Track
from rldiag.capture.hooks import Hooks
from rldiag.capture.locations import running_line
from rldiag.capture.loop.learner import LoopLearner
from rldiag.discover.rows import flat, keys_of, reduced
from rldiag.evidence.episodes import Cast, Episode
from rldiag.evidence.feed import Feed
from rldiag.evidence.rollout import Rollout
from rldiag.evidence.steps import Step
from rldiag.evidence.transitions import Transitions
from rldiag.evidence.updates import OptimiserStep

if TYPE_CHECKING:
    from rldiag.capture.torch.networks import NetworkTap

MAX_KEYS = 2**20
# A first time limit may come late in a run. The audit wakes for one, and each time waits for twice as many.
MAX_WAKINGS = 6


def _outside_the_block() -> FrameType | None:
    """The caller of the code that began to watch. From there out, frames are a test runner's or a kernel's."""
    frame, ours = sys._getframe(1), ("rldiag.capture.", "rldiag.api", "contextlib")
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(ours):
        frame = frame.f_back
    return frame.f_back


class LoopTap:
    """An optimiser that is made after an update, for weights that none has held, begins another learner."""

    def __init__(self, new_feed: Callable[[], Feed], recorder: EnvRecorder) -> None:
        self._new_feed, self._recorder, self._outside, self._hooks = new_feed, recorder, _outside_the_block(), Hooks()
        self._networks: NetworkTap | None = None
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._feeds: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()  # by optimiser
        self._stepped: set[int] = set()  # the optimisers that have, since the last env step
        self._begin(new_feed())

    def _begin(self, feed: Feed) -> None:
        self.feed, self._learner = feed, LoopLearner(feed, self._outside)
        self._followed: deque[Track] = deque()
        self._resting, self._wakings, self._cuts = False, 0, 0
        if self._networks is not None:
            self._learner.attach(self._networks, self._recorder.clock)

    def attach_to_torch(self) -> None:
        import torch

        from rldiag.capture.torch.networks import NetworkTap

        self._networks = NetworkTap(lambda: self.feed.guarded("recording a network", Rollout, Transitions))
        self._learner.attach(self._networks, self._recorder.clock)
        self._hooks.on_class_of(object.__new__(torch.optim.Optimizer), "add_param_group", self._add_weights, bool)

    def close(self) -> None:
        self._hooks.remove()
        try:
            self._end_update()
        finally:
            self._rest()
            self._outside = None
            if self._networks is not None:
                self._networks.close()

    def step_aside(self) -> None:
        """While an SB3 model learns, hooks on every module would only slow it."""
        self._end_update()
        if self._networks is not None:
            self._networks.listen(False)
        self._learner.listening = False

    def _add_weights(self, optimiser: Any, add: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = add(*args, **kwargs)
        with self.feed.guarded("recording an optimiser"):
            weights = {id(weight): weight for weight in optimiser.param_groups[-1]["params"]}
            if len(optimiser.param_groups) == 1 and self._learner.updates and weights.keys().isdisjoint(self._weights):
                self._switch(self._new_feed())
            self._weights.update(weights)
        return result

    def _switch(self, feed: Feed) -> None:
        self._end_update()
        self._rest()
        self._begin(feed)

    def before_use(self, track: Track, env: Any, steps: bool) -> bool:
        self._end_update()
        if self._resting:
            return not self._learner.saw_time_limit and self._wakings < MAX_WAKINGS
        if track.sub_envs is None and not (track.used_at and steps) and len(self._followed) < MAX_FOLLOWED_TRACKS:
            self._followed.append(track)
            with self.feed.guarded("looking inside the env", Episode, Cast):
                self._recorder.follow(track, env)
        if self._networks is not None and not (steps and self._learner.listening):
            space = getattr(env, "single_action_space", None) if track.is_vector else None
            space = space or getattr(env, "action_space", None)
            actions = gym.spaces.flatdim(space) if isinstance(space, gym.Space) and space.is_np_flattenable else 16
            self._networks.widest_output = max(self._networks.widest_output, 2 * actions + 1)
            if not self._learner.listening:
                self._networks.listen(True)
                self._learner.listening = True
        return True

    def was_reset(self, track: Track, mask: Any) -> None:
        if not self._resting:
            self._learner.was_reset(track, mask)
            whole = flat(track.shown, len(next(iter(track.shown.values()), "-")))
            self._know(whole.shape[1], reduced(whole))

    def _know(self, width: int, *observations: Any) -> None:
        if self._networks is not None:
            if len(self._networks.known) > MAX_KEYS:
                self._networks.known.clear()
            self._networks.widths.add(width)
            for rows in observations:
                self._networks.known.update(keys_of(rows).tolist())

    def stepped(self, track: Track, step: Step) -> None:
        if self._resting:
            self._learner.skip(track)
            self._cuts += any(ending.timed_out for ending in step.endings.values())
            if not self._learner.saw_time_limit and self._cuts >= 2**self._wakings and self._wakings < MAX_WAKINGS:
                self._resting, self._wakings = False, self._wakings + 1
                self._learner.wake(step.clock)
                self.was_reset(track, None)
                self.before_use(track, track.env(), steps=False)
        elif added := self._learner.stepped(track, step):
            width, rows = added
            self._know(width, rows.following, *([rows.next_observations] if step.endings else []))
            if len(self._learner.histories[-1].steps) == 1:
                self._know(width, rows.acted_on)
        if self._networks is not None:
            self._networks.stepped(step.clock)

    def optimiser_stepped(self, optimiser: Any, rate: float) -> None:
        if not self._learner.updates and self._feeds.get(optimiser, self.feed) is not self.feed:
            self._switch(self._feeds[optimiser])  # The new optimiser was no new learner's.
        if not self._learner.steps or self._networks is None:
            return
        first, is_new = not self._stepped, id(optimiser) not in self._stepped
        self._stepped.add(id(optimiser))
        self.feed.add(OptimiserStep(self._learner.steps, rate, running_line() if is_new and rate < 0 else None))
        if not self._resting:
            self._feeds[optimiser] = self.feed
            if is_new:
                self._learner.before_optimiser_step(self._recorder.clock, first)
            self._networks.version += 1

    def _end_update(self) -> None:
        if self._stepped:
            self._stepped = set()
            if not self._resting and self._learner.after_update(self._recorder.clock):
                self.feed.remark("Having examined enough, rldiag let the rest of the run go by")
                self._rest()

    def _rest(self) -> None:
        self._resting, self._cuts = True, 0
        if self._networks is not None:
            self._networks.detach()
        self._learner.rest()
        while self._followed:
            self._recorder.unfollow(self._followed.pop())
