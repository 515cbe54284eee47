"""Put the taps on, route what they see to the learner that it belongs to, and take them off."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any

import wrapt

from rldiag.capture.envs.recorder import EnvRecorder
from rldiag.capture.envs.track import Track
from rldiag.capture.loop.tap import LoopTap
from rldiag.evidence.episodes import Cast, Episode, FinalObservation
from rldiag.evidence.feed import Feed
from rldiag.evidence.rollout import Rollout
from rldiag.evidence.steps import Step
from rldiag.evidence.transitions import Transitions

if TYPE_CHECKING:
    from rldiag.capture.sb3.adapter import Adapter

_open: list["Session"] = []


class Enough(BaseException):
    """Raised inside a script to stop it. Its own `except Exception` mustn't catch this."""


@cache
def _await(module: str) -> None:
    """Importing a framework ourselves would cost seconds, and might come before the program's own settings."""

    def imported(_: Any) -> None:
        for session in _open:
            session.attach(module)

    wrapt.register_post_import_hook(imported, module)


class Session:
    """It watches one SB3 model; or, given none, the program's own loop and every model that it uses."""

    def __init__(self, new_feed: Callable[[], Feed], model: Any = None, max_updates: int | None = None) -> None:
        self._new_feed, self._model, self._max_updates = new_feed, model, max_updates
        self.models: Adapter | None = None
        self.updates, self._updating = 0, False
        self._attached: set[str] = set()

    def __enter__(self) -> "Session":
        self._thread, self._undo = threading.get_ident(), ExitStack()
        self.recorder = EnvRecorder(self)
        self._undo.callback(self._safely, self.recorder.close)
        self._loop = LoopTap(self._new_feed, self.recorder) if self._model is None else None
        if self._loop is not None:
            self._undo.callback(self._safely, self._loop.close)
        _open.append(self)
        for module in ("torch", "stable_baselines3"):
            self.attach(module) if module in sys.modules else _await(module)
        return self

    def __exit__(self, *raised: object) -> None:
        _open.remove(self)
        self._undo.close()

    def attach(self, module: str) -> None:
        if module not in self._attached:
            self._attached.add(module)
            self._safely(self._attach_to_torch if module == "torch" else self._attach_to_sb3)

    def _attach_to_torch(self) -> None:
        from rldiag.capture.torch import optimisers

        self._undo.enter_context(optimisers.watching(self._optimiser_step))
        if self._loop is not None:
            self._loop.attach_to_torch()

    def _attach_to_sb3(self) -> None:
        from rldiag.capture.sb3.adapter import Adapter

        self.models = Adapter(self._new_feed, self.recorder, self._model, self._loop)
        self._undo.callback(self._safely, self.models.close)

    def _safely(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self.crashed(error)

    def crashed(self, error: Exception) -> None:
        tap = self.models and (self.models.running or (None if self._loop else self.models.latest))
        feed = tap.feed if tap else self._loop.feed if self._loop else self._new_feed()
        feed.crashed("recording the run", error, Rollout, Transitions, Episode, Cast, FinalObservation)

    @property
    def _own_loop(self) -> LoopTap | None:
        return None if self.models is not None and self.models.running is not None else self._loop

    def before_use(self, track: Track, env: Any, steps: bool) -> bool:
        if steps and self._updating:
            self._updating = False
            if self._max_updates is not None and self.updates >= self._max_updates:
                raise Enough
        wanted = self.models is not None and self.models.before_use(track, env, steps)
        if self._loop is None:
            return wanted
        return ((loop := self._own_loop) is not None and loop.before_use(track, env, steps)) or wanted

    def stepped(self, track: Track, step: Step, infos: Any) -> None:
        if self.models is not None:
            self.models.stepped(track, step, infos)
        if self._loop is not None and (loop := self._own_loop) is not None:
            loop.stepped(track, step)
        track.news.clear()

    def was_reset(self, track: Track, mask: Any) -> None:
        if self.models is not None:
            self.models.was_reset(track)
        if (loop := self._own_loop) is not None:
            loop.was_reset(track, mask)
        track.news.clear()

    def _optimiser_step(self, optimiser: Any, rate: float) -> None:
        if self.recorder.gate.busy or threading.get_ident() != self._thread or not self.recorder.calls:
            return
        self.updates += not self._updating
        self._updating = True
        try:
            if self.models is not None and self.models.running is not None:
                self.models.running.optimiser_stepped(rate)
            elif self._loop is not None:
                self._loop.optimiser_stepped(optimiser, rate)
        except Exception as error:
            self.crashed(error)
