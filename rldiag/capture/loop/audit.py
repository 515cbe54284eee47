"""Audit a hand-written loop at its optimiser steps, from what its envs and networks were seen to do."""

from dataclasses import replace
from itertools import takewhile
from types import FrameType

import numpy as np

from rldiag.capture.loop import advantages, frames, memory, naming, reset_rows
from rldiag.capture.loop.critics import critics
from rldiag.capture.loop.networks import NetworkTap, Output
from rldiag.capture.loop.rows import keys_of
from rldiag.capture.loop.tracks import Steps, Track
from rldiag.checks import autoreset
from rldiag.checks.advantages import mistakes
from rldiag.checks.advantages.search import Explanation
from rldiag.recording import Recording

# Once it has examined this much, the audit rests.
ENOUGH_ROLLOUTS, ENOUGH_STEPS, ENOUGH_UPDATES = 4, 2048, 48
MOST_FAILURES, MOST_VAIN_SEARCHES = 12, 3
MEMORY_STRIDE = 512  # steps between two looks at a replay memory
MOST_MINIBATCHES = 3
GUESSED = (
    "The critic couldn't be asked about observations that the script never valued, so an expected number that "
    "needs one is an estimate"
)


class Audit:
    def __init__(
        self, recording: Recording, networks: NetworkTap, tracks: list[Track], outside: FrameType | None
    ) -> None:
        self._outside = outside
        self._recording, self._ledger, self._networks, self._tracks = recording, recording.ledger, networks, tracks
        self.saw_time_limit = False
        self._since = 0  # the clock at the update before this one
        self._window: Steps | None = None
        self._identified = self._named_with_an_ending = False
        self._fractions: list[float] = []
        self._explanations: list[Explanation] = []
        self._pieces = 0
        self._memory: memory.Memory | None = None
        self._track: Track | None = None  # the env whose steps it holds
        self._calls = 0  # of that env, at the last look
        self._flags_apart = False
        self._judged_resets: set[tuple[int, int]] = set()
        self.begin_afresh(0)

    def begin_afresh(self, clock: int) -> None:
        self._updates = self._rollouts = self._steps = self._failures = self._vain_searches = self._minibatches = 0
        self._since = self._memory_clock = clock

    @property
    def has_seen_enough(self) -> bool:
        if self._memory is not None:
            return self._steps >= ENOUGH_STEPS and self._updates >= ENOUGH_UPDATES
        enough = self._rollouts >= ENOUGH_ROLLOUTS and self._steps >= ENOUGH_STEPS
        return enough or self._rollouts >= ENOUGH_UPDATES or self._failures >= MOST_FAILURES

    def before_step(self, frame: FrameType, first: bool) -> None:
        """At an update's first optimiser step, and at each other optimiser's first."""
        if first:
            self._updates += 1
            self._identified, self._window = False, None if self._memory else self._steps_since(self._since)
        if self._memory is not None:
            return self._follow_memory(frame) if first else None
        # A replay memory may need many steps to show itself, so short updates are looked at less and less often.
        is_due = self._updates <= 4 or self._rollouts or not self._updates & (self._updates - 1)
        if self._window is None or self._identified or not (is_due or len(self._window) >= 32):
            return None
        holdings = frames.search(frame, self._outside)
        self._identified = self._examine_rollout(holdings, self._window)
        if first and not self._identified and not self._rollouts and not self._examine_memory(holdings):
            self._failures += 1
        return None

    def after_update(self, clock: int) -> None:
        window, outputs = self._window, list(self._networks.outputs)
        if self._memory is not None:
            steps = self._memory.steps
            self._enter_resets(steps, outputs, one_rollout=False)
            # Hooks on every module are most of the cost of a loop that updates at each step.
            self._networks.listen(bool(steps.only_reset.any()) or self._wants_a_minibatch(steps))
        elif window is not None:
            self._enter_resets(window, outputs, one_rollout=self._identified or len(window) >= 32)
            if self._rollouts and not self._identified:
                self._failures += 1
                self._ledger.remark("At some updates no array was recognised, and those steps aren't counted")
        # What the networks said after the last optimiser step belongs to the next rollout.
        self._networks.outputs.clear()
        self._networks.outputs.extend(one for one in outputs if one.version == self._networks.version)
        self._since, self._window = clock, None
        for track in self._tracks:
            track.whole.clear()

    def _steps_since(self, clock: int) -> Steps | None:
        pieces = [step for track in self._tracks for step in _after(track, clock)]
        shapes = [(one.acted_on.shape[1], one.actions.shape[1]) for one in pieces]
        commonest = max(set(shapes), key=shapes.count, default=None)
        alike = sorted(
            (one for one, shape in zip(pieces, shapes, strict=True) if shape == commonest), key=lambda one: one.clock[0]
        )
        return Steps.joined(alike) if alike else None

    def _examine_rollout(self, holdings: frames.Holdings, steps: Steps) -> bool:
        tracks = [track for track in self._tracks if track.columns[0] in steps.column]
        groups = [np.flatnonzero(np.isin(steps.column, track.columns)) for track in tracks[-4:]]
        groups += [np.arange(len(steps))] if len(tracks) > 1 else []
        possible = list(critics(steps, list(self._networks.outputs), groups))
        found = advantages.candidates(holdings, steps, groups, possible, tracks[0].width, self._fractions)
        for track in tracks:
            track.remember_latest()
        whole = {key: row for track in tracks for key, row in track.whole.items()}
        for critic in {one.critic for one in found}:
            critic.ask_about_the_rest(steps, whole, self._networks)
        known = self._explanations if self._vain_searches < MOST_VAIN_SEARCHES else None
        if not found or (one := advantages.identify(found, holdings, known)) is None:
            self._vain_searches += any(one.relation.proven for one in found)
            return False
        if not self._named_with_an_ending:
            naming.tell(self._ledger, naming.of_rollout(one, holdings, tracks[0].width))
            self._named_with_an_ending = bool(one.rollout.ended.any())
        if one.guessed_values and one.mistakes:
            self._ledger.remark(GUESSED)
        self._fractions = [one.rollout.gamma, one.rollout.gae_lambda]
        self._recording.add_rollout(replace(one.rollout, index=self._pieces))
        self._window = steps[np.isin(steps.column, steps.column[one.candidate.layout.rows])]
        self._count(steps[one.candidate.layout.rows])
        self._rollouts += 1
        # The search that fails is the slow one.
        self._failures += MOST_FAILURES // 2 * (one.mistakes == advantages.UNEXPLAINED)
        self._pieces += 1
        return True

    def _count(self, steps: Steps) -> None:
        self._steps += len(steps)
        cuts = int(np.count_nonzero(steps.timed_out))
        self.saw_time_limit |= cuts > 0
        real = int(np.count_nonzero(~steps.only_reset))
        self._ledger.seen.update(steps=real, terminations=int(steps.terminated.sum()), truncations=cuts)

    def _follow_memory(self, frame: FrameType) -> None:
        assert self._track is not None
        waiting = (self._track.calls - self._calls) * self._track.envs
        new = _after(self._track, max(self._since - 1, self._memory_clock))
        # Early on, an ending is worth a look of its own: the script may not run for long.
        is_news = any(step.ended.any() for step in new) and self._steps < MEMORY_STRIDE / 2
        is_news |= not self.saw_time_limit and any(step.truncated.any() for step in new)
        if (waiting >= MEMORY_STRIDE or is_news) and not self._examine_memory(frames.search(frame, self._outside)):
            self._calls, self._steps = self._track.calls, self._steps + waiting
        self._examine_minibatch(frame)

    def _examine_memory(self, holdings: frames.Holdings) -> bool:
        for track in sorted(self._tracks, key=lambda one: -len(one.steps))[:2]:
            if track.steps and (found := memory.find(holdings, track, self._since)):
                break
        else:
            return False
        if self._memory is None:
            self._ledger.skip(mistakes.FAULTS, "the script learns from a replay memory, and has no advantages")
        terminal, self._flags_apart = memory.terminal_flags(found)
        for piece in memory.transitions(found, terminal, self._memory_clock, track.reused):
            self._recording.add_transitions(replace(piece, index=self._pieces))
            self._pieces += 1
        if self._memory is None or found.steps.ended.any():
            taken = "; ".join(f"`{name}` for the {role}" for role, name in found.taken.items())
            naming.tell(self._ledger, f"{taken}, of a replay memory")
        newest = int(found.steps.clock[-1])
        recorded = Steps.joined(_after(track, self._memory_clock)[::-1] or [found.steps[:0]])
        self._enter_unstored_resets(recorded[recorded.clock <= newest], found)
        self._count(found.steps[found.steps.clock > self._memory_clock])
        self._memory, self._memory_clock, self._track, self._calls = found, newest, track, track.calls
        return True

    def _enter_unstored_resets(self, recorded: Steps, found: memory.Memory) -> None:
        steps = found.steps
        if not steps.only_reset.any():
            return self._enter(recorded[recorded.only_reset & (recorded.clock > steps.clock[0])], trained=False)
        # A gradient can't tell a row from its double, so for such rows the lack of any mark must decide.
        keys = keys_of(steps.acted_on)
        if np.isin(keys[steps.only_reset], keys[~steps.only_reset]).all() and not found.column_like(steps.only_reset):
            self._enter(steps[steps.only_reset], trained=True)
        return None

    def _wants_a_minibatch(self, steps: Steps) -> bool:
        is_open = self._flags_apart and self._minibatches < MOST_MINIBATCHES
        return is_open and bool(steps.timed_out.any())

    def _examine_minibatch(self, frame: FrameType) -> None:
        """A memory that keeps the two endings apart may still merge them when it samples."""
        assert self._memory is not None
        steps = self._memory.steps
        if not self._wants_a_minibatch(steps):
            return
        cut = keys_of(steps.acted_on[steps.timed_out])
        batches = (one.batch.keys for one in self._networks.outputs if one.batch and one.trained is not None)
        keys = next((one for one in batches if np.isin(one, cut).any()), None)
        if keys is not None:
            self._minibatches += 1
            if name := memory.ends_at_time_limits(frames.search(frame, self._outside), keys, steps):
                autoreset.examine_targets(name, int(np.isin(keys, cut).sum()), self._ledger)

    def _enter_resets(self, steps: Steps, outputs: list[Output], one_rollout: bool) -> None:
        if steps.only_reset.any() and not steps.only_reset.all():
            self._ledger.skip([autoreset.AUTORESET_STEP_STORED], "no row that only reset an env was seen in a batch")
            trained, spared = reset_rows.fates(steps, outputs, one_rollout)
            self._enter(steps[trained], trained=True)
            self._enter(steps[spared], trained=False)

    def _enter(self, resets: Steps, trained: bool) -> None:
        places = list(zip(resets.clock.tolist(), resets.column.tolist(), strict=True))
        new = np.array([place not in self._judged_resets for place in places], dtype=bool)
        self._judged_resets.update(places)
        if new.any():
            rows = resets[new]
            autoreset.examine(rows.clock, rows.column, rows.acted_on, rows.successors, trained, self._ledger)


def _after(track: Track, clock: int) -> list[Steps]:
    """The newest first."""
    return list(takewhile(lambda step: step.clock[0] > clock, reversed(track.steps)))
