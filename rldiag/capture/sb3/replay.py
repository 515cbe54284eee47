"""Put what the env did beside what a replay buffer gives for it, before the ring overwrites those rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rldiag.capture.hooks import Hooks
from rldiag.capture.sb3 import sampling
from rldiag.capture.sb3.env_tap import Step
from rldiag.capture.sb3.rollouts import endings_of, final_observation
from rldiag.checks import replay
from rldiag.evidence.arrays import FLOAT32_EPS, Array, Parts, as_parts, from_parts, same, size_in_bytes, stack
from rldiag.evidence.transitions import Samples, Seam, Transitions
from rldiag.recording import Recording

MOST_ROWS = 256
MOST_BYTES = 2 * 2**20  # of observations waiting to be checked
NEEDED = ("pos", "buffer_size", "n_envs", "dones", "_get_samples")


@dataclass(slots=True)
class Row:
    acted_on: Parts  # (N, ...)
    step: Step  # as the buffer is meant to hold it: below any normalisation
    recovered: dict[int, tuple[Parts, bool]]  # by env, the final observation normalised and restored; was it clipped
    reused: bool
    slot: int | None = None  # known once the callbacks have run


class ReplayTap:
    def __init__(self, hooks: Hooks, recording: Recording, model: Any) -> None:
        self._hooks, self._recording, self._model = hooks, recording, model
        self._buffer: Any = None
        self._rows: list[Row] = []
        self._unsettled: Row | None = None
        self._raw_shown: Parts | None = None
        self._raw_finals: dict[int, Parts] = {}
        self._seam: tuple[int, int] | None = None  # step, slot
        self._stretches = 0

    @property
    def _normaliser(self) -> Any:
        return self._model.get_vec_normalize_env()

    def attach(self) -> None:
        if self._normaliser is not None:
            self._hooks.on_class_of(self._normaliser.venv, "step_wait", self._raw_step, self._is_below_normaliser)

    def _is_below_normaliser(self, env: Any) -> bool:
        return self._normaliser is not None and env is self._normaliser.venv

    def _raw_step(self, env: Any, step_wait: Callable[[], Any]) -> Any:
        result = step_wait()
        with self._recording.ledger.guarded("recording an env step"):
            finals = ((place, result[3][place].get("terminal_observation")) for place in np.flatnonzero(result[2]))
            self._raw_finals = {int(place): as_parts(final) for place, final in finals if final is not None}
        return result

    def about_to_step(self) -> None:
        self.settle()
        if self._normaliser is not None and self._raw_shown is None:
            self._raw_shown = as_parts(self._model._last_original_obs)

    def stepped(self, acted_on: Parts, step: Step, reused: bool) -> None:
        recovered = {}
        if (normaliser := self._normaliser) is not None and self._raw_shown is not None:
            for env, final in step.finals.items():
                raw = self._raw_finals.get(env, final)
                moved = [part for key, part in final.items() if not same({"": part}, {"": raw[key]})]
                clipped = any((np.abs(part) >= normaliser.clip_obs * (1 - FLOAT32_EPS)).any() for part in moved)
                recovered[env] = as_parts(normaliser.unnormalize_obs(from_parts(final))), clipped
            acted_on, self._raw_shown = self._raw_shown, as_parts(normaliser.old_obs)
            rewards = np.array(normaliser.old_reward)
            step = replace(step, observations=self._raw_shown, rewards=rewards, finals=self._raw_finals)
        self._unsettled = Row(acted_on, step, recovered, reused)

    def about_to_store(self) -> None:
        """The callbacks have seen the step, and let training go on."""
        buffer = self._model.replay_buffer
        if not all(hasattr(buffer, name) for name in NEEDED) or buffer.buffer_size < 3:
            return self._give_up("the replay buffer isn't a ring of SB3's kind with room for three rows")
        if self._rows and not self._is_newest(self._rows[-1]):
            self._give_up("something besides the learner adds to the replay buffer, or replaces it")
        if self._unsettled is not None:
            self._buffer, self._unsettled.slot = buffer, buffer.pos
        return None

    def _is_newest(self, row: Row) -> bool:
        buffer = self._model.replay_buffer
        return buffer is self._buffer and row.slot == (buffer.pos - 1) % buffer.buffer_size

    def _give_up(self, reason: str) -> None:
        self._rows, self._seam = [], None
        self._recording.ledger.skip(replay.FAULTS, reason)

    def settle(self) -> None:
        """Call this once the learner has had its turn to store the last step."""
        row, self._unsettled = self._unsettled, None
        if row is None or row.slot is None:
            return None
        if not self._is_newest(row):
            return self._give_up("the replay buffer doesn't take one row for each step")
        self._rows.append(row)
        rows = len(self._rows)
        if rows >= min(MOST_ROWS, self._buffer.buffer_size - 2) or rows * size_in_bytes(row.acted_on) > MOST_BYTES:
            self._examine()
        return None

    def interrupt(self) -> None:
        """The next step won't follow on from the last."""
        self.settle()
        self._raw_shown = None
        if self._rows and self._is_newest(self._rows[-1]):
            self._examine()
        self._rows = []

    def was_reset(self) -> None:
        self.interrupt()
        buffer = self._model.replay_buffer
        if all(hasattr(buffer, name) for name in NEEDED) and buffer.size():
            self._seam = self._recording.ledger.seen["steps"], (buffer.pos - 1) % buffer.buffer_size

    def _examine(self) -> None:
        rows, self._rows = self._rows, []
        seam, self._seam = self._seam, None
        with self._recording.ledger.guarded("reading the replay buffer"):
            steps = self._transitions(rows)
            self._recording.add_transitions(steps)
            self._stretches += 1
            discounts = None if steps.spans is None else steps.spans.discounts
            if seam and discounts is not None and (seam[1] + 1) % self._buffer.buffer_size == rows[0].slot:
                stored, spans = sampling.samples_at(self._buffer, np.array([seam[1]]))
                self._recording.add_seam(Seam(*seam, stored, spans or stored, float(discounts[-1].max())))

    def _transitions(self, rows: list[Row]) -> Transitions:
        steps = [row.step for row in rows]
        shown = stack([*(row.acted_on for row in rows), steps[-1].observations])
        actions, slots = np.stack([step.actions for step in steps]), np.array([row.slot for row in rows])
        terminated, truncated = endings_of(steps)
        stored, spans = (one and self._shaped(one, shown, actions) for one in sampling.samples_at(self._buffer, slots))
        assert stored is not None
        finals = {(row, env): final_observation(steps[row], env) for row, env in np.argwhere(terminated | truncated)}
        # A final observation isn't cast to the space's dtype on its way, so it may be wider.
        known = [final for final in finals.values() if final is not None][:1]
        successors = {
            key: part[1:].astype(np.result_type(part, *(one[key] for one in known))) for key, part in shown.items()
        }
        for place, final in finals.items():
            for key, part in successors.items():
                part[place] = stored.next_observations[key][place] if final is None else final[key]
        space = self._model.action_space
        result = Transitions(
            shown=shown,
            actions=actions,
            rewards=np.stack([step.rewards for step in steps]).astype(np.float64),
            terminated=terminated,
            truncated=truncated,
            next_observations=successors,
            stored=stored,
            slots=slots,
            gamma=float(self._model.gamma),
            spans=spans,
            action_slack=8 * FLOAT32_EPS * float(np.abs([space.low, space.high]).max()) if self._scales else 0.0,
            shares_rows=bool(getattr(self._buffer, "optimize_memory_usage", False)),
            reused=any(row.reused for row in rows),
            index=self._stretches,
        )
        if self._normaliser is not None and self._normaliser.norm_obs:
            result.recovered, result.clipped = as_parts(successors), np.zeros_like(terminated)
            for index, row in enumerate(rows):
                for env, (final, clipped) in row.recovered.items():
                    result.clipped[index, env] = clipped
                    for key, part in result.recovered.items():
                        part[index, env] = final[key]
        return result

    @property
    def _scales(self) -> bool:
        return isinstance(self._model.action_space, spaces.Box)

    def _shaped(self, samples: Samples, shown: Parts, sent: Array) -> Samples:
        def like_shown(parts: Parts) -> Parts:
            return {key: parts[key].reshape(part[1:].shape) for key, part in shown.items()}

        actions = samples.actions.reshape(sent.shape)
        return replace(
            samples,
            observations=like_shown(samples.observations),
            next_observations=like_shown(samples.next_observations),
            actions=self._model.policy.unscale_action(actions) if self._scales else actions,
        )
