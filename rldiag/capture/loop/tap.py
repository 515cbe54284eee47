"""See the envs and optimisers of a program that we know nothing about, and get out of its way once that is done."""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from rldiag.capture.hooks import Gate, Hooks
from rldiag.capture.loop.rows import flat, keys_of
from rldiag.capture.loop.tracks import Track, flags_of
from rldiag.recording import Recording

if TYPE_CHECKING:
    from rldiag.capture.loop.audit import Audit
    from rldiag.capture.loop.networks import NetworkTap

MOST_TRACKS = 64
MOST_KEYS = 2**20
# A first time limit may come late in a run. The audit wakes for one, and each time waits for twice as many.
MOST_WAKINGS = 6


class Enough(BaseException):
    """Raised inside the script to stop it. Its own `except Exception` mustn't catch this."""


def _outside_the_block() -> FrameType | None:
    """The caller of the code that began to watch. From there out, frames are a test runner's or a kernel's."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
        ("rldiag.capture.", "rldiag.api", "contextlib")
    ):
        frame = frame.f_back
    return frame.f_back


class LoopTap:
    def __init__(self, recording: Recording, most_updates: int | None) -> None:
        self._recording, self._ledger, self._most_updates = recording, recording.ledger, most_updates
        self.paused = False  # another tap has the run, so only count its updates
        self.families: list[type] = [gym.Env, gym.vector.VectorEnv]
        self._tracks: dict[int, Track] = {}
        self._listed: list[Track] = []
        self._audit: Audit | None = None
        self._networks: NetworkTap | None = None
        self._clock = self._columns = self._updates = self._wakings = self._cuts = 0
        self._gate, self._resting = Gate(), False
        self._optimisers: set[int] = set()  # those that have stepped since the last env step
        self._envs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __enter__(self) -> "LoopTap":
        self._hooks, self._optimiser_hook, self._thread = Hooks(), ExitStack(), threading.get_ident()
        self._outside = _outside_the_block()
        self._recording.expect_a_loop("no torch optimiser took a step after a Gymnasium env did")
        for family in self.families:
            self.follow(family)
        return self

    def __exit__(self, *raised: object) -> None:
        with self._ledger.guarded("auditing the loop"):
            self._end_update()
        self._detach()
        self._audit = self._outside = None
        self._optimiser_hook.close()
        self._recording.catch_up()

    def follow(self, family: type) -> None:
        if family not in self.families:
            self.families.append(family)
        self._hooks.on_family(family, "step", self._step, self._gate.is_open, and_later=True)
        self._hooks.on_family(family, "reset", self._reset, self._gate.is_open, and_later=True)

    def _detach(self) -> None:
        self._hooks.remove()
        if self._networks:
            self._networks.detach()
        for track in self._listed:
            track.forget()

    def pause(self) -> None:
        if not self.paused:
            self.paused = True
            if self._networks:
                self._networks.detach()

    def _track(self, env: Any) -> Track:
        if self._envs.get(id(env)) is not env:
            is_vector = not isinstance(env, gym.Env) or isinstance(env.unwrapped, gym.vector.VectorEnv)
            mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
            track = Track(self._columns, env.num_envs if is_vector else 1, is_vector, getattr(mode, "value", mode))
            self._columns += track.envs
            self._envs[id(env)], self._tracks[id(env)] = env, track
            self._listed[:] = [*self._listed[-MOST_TRACKS:], track]
            self._hook_torch(env)
        return self._tracks[id(env)]

    def _hook_torch(self, env: Any) -> None:
        """Only once the script has imported it, since that may follow settings of its own."""
        if "torch" not in sys.modules:
            return
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        from rldiag.capture.loop.audit import Audit
        from rldiag.capture.loop.networks import NetworkTap

        if self._networks is None:
            self._optimiser_hook.enter_context(register_optimizer_step_pre_hook(self._optimiser_step))
            self._networks = NetworkTap(self._ledger)
            self._audit = Audit(self._recording, self._networks, self._listed, self._outside)
            if not self.paused:
                self._networks.listen(True)
        space = getattr(env, "single_action_space", None) if self._tracks[id(env)].is_vector else None
        space = space or getattr(env, "action_space", None)
        actions = gym.spaces.flatdim(space) if isinstance(space, gym.Space) and space.is_np_flattenable else 16
        self._networks.widest_output = max(self._networks.widest_output, 2 * actions + 1)

    def _reset(self, env: Any, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mask = options.get("reset_mask") if isinstance(options := kwargs.get("options"), dict) else None
        result = self._gate.call(reset, args, kwargs)
        with self._ledger.guarded("recording an env reset"):
            track = self._track(env)
            if not self.paused:
                has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
                self._learn_of(track, track.was_reset(result[0] if has_info else result, mask))
        return result

    def _learn_of(self, track: Track, *observations: np.ndarray) -> None:
        if self._networks is not None:
            if len(self._networks.known) > MOST_KEYS:
                self._networks.known.clear()
            self._networks.widths.add(track.width)
            for rows in observations:
                self._networks.known.update(keys_of(rows).tolist())

    def _step(self, env: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._optimisers:
            with self._ledger.guarded("auditing the loop"):
                self._end_update()
            if self._most_updates is not None and self._updates >= self._most_updates:
                raise Enough
        if self._resting or self.paused:
            result = self._gate.call(step, args, kwargs)
            if self._resting:
                self._stepped_at_rest(env, result)
            return result
        actions = None
        with self._ledger.guarded("recording an env step"):
            track = self._track(env)
            if self._networks is None:
                self._hook_torch(env)
            actions = flat(next(iter([*args, *kwargs.values()])), track.envs)
        result = self._gate.call(step, args, kwargs)
        if actions is not None:
            with self._ledger.guarded("recording an env step"):
                self._clock += 1
                if (record := track.stepped(self._clock, actions, result)) is not None:
                    self._learn_of(track, record.following, *([record.successors] if record.ended.any() else []))
                if self._networks:
                    self._networks.stepped(self._clock)
        return result

    def _optimiser_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if self._gate.busy or threading.get_ident() != self._thread or not (self._clock or self.paused):
            return
        first, is_new = not self._optimisers, id(optimiser) not in self._optimisers
        self._updates += first
        self._optimisers.add(id(optimiser))
        if self._audit and self._networks and not (self.paused or self._resting):
            if self._updates == 1 and first:
                self._recording.expect_a_loop("no array was recognised as advantages, returns or a replay memory")
            if is_new:
                with self._ledger.guarded("auditing the loop"):
                    self._audit.before_step(sys._getframe(1), first)
            self._networks.version += 1

    def _end_update(self) -> None:
        had_steps, self._optimisers = bool(self._optimisers), set()
        if had_steps and self._audit and not (self.paused or self._resting):
            self._audit.after_update(self._clock)
            if self._audit.has_seen_enough:
                self._rest()

    def _rest(self) -> None:
        assert self._audit is not None
        self._detach()
        self._hooks, self._resting, self._cuts = Hooks(), True, 0
        self._ledger.remark("Having examined enough, rldiag let the rest of the run go by")
        if self._most_updates is not None or (not self._audit.saw_time_limit and self._wakings < MOST_WAKINGS):
            for env in self._envs.values():
                self._hooks.on_class_of(env, "step", self._step, self._is_known_and_outermost)

    def _is_known_and_outermost(self, env: Any) -> bool:
        return not self._gate.busy and id(env) in self._tracks

    def _stepped_at_rest(self, env: Any, result: tuple[Any, ...]) -> None:
        with self._ledger.guarded("recording an env step"):
            assert self._audit is not None and self._networks is not None
            track = self._track(env)
            track.calls += 1
            cut = result[3] if len(result) == 5 else flags_of(result, track.envs)[1]
            if self._audit.saw_time_limit or not (cut.any() if track.is_vector else cut):
                return
            self._cuts += 1
            if self._cuts >= 2**self._wakings and self._wakings < MOST_WAKINGS:
                self._wakings += 1
                self._hooks.remove()
                self._hooks, self._resting = Hooks(), False
                self._audit.begin_afresh(self._clock)
                self._networks.listen(True)
                for family in self.families:
                    self.follow(family)
