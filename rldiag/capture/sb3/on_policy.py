"""Gather an on-policy learner's steps into rollouts, and follow each to its update."""

from collections.abc import Callable
from typing import Any

from rldiag.capture.sb3 import log_probs, rollouts
from rldiag.capture.sb3.env_tap import Step
from rldiag.checks import updates
from rldiag.checks.advantages import mistakes
from rldiag.evidence.arrays import Array, Parts
from rldiag.evidence.rollout import LogProbs
from rldiag.findings import Fault
from rldiag.recording import Recording


class RolloutTap:
    def __init__(self, recording: Recording, model: Any) -> None:
        self._recording, self._ledger, self._model = recording, recording.ledger, model
        self._rows: list[rollouts.Row] = []
        self._forward: rollouts.Forward | None = None
        self._truth: rollouts.Truth | None = None
        self._probed: LogProbs | None = None  # held until an update shows which mode it runs in
        self._rollouts = 0

    def policy_forward(self, policy: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._forward = rollouts.read_forward(output, args[1:], kwargs)
        return output

    @property
    def was_masked(self) -> bool | None:
        """Whether the policy was last given action masks; None if it takes none."""
        if self._forward is None or "action_masks" not in self._forward.kwargs:
            return None
        return self._forward.kwargs["action_masks"] is not None

    def stepped(self, acted_on: Parts, first_steps: Array, step: Step, reused: bool) -> None:
        self._rows.append(rollouts.Row(acted_on, first_steps, step, self._forward, reused))
        self._forward = None

    def rollout_ended(self) -> None:
        """Before the callbacks, which may change the policy."""
        self.updated(training=True)
        if self._rows:
            model, rows = self._model, self._rows
            self._truth = self._read(lambda: rollouts.truth_of(model, rows), mistakes.FAULTS)
            modes = [updates.TRAIN_MODE_MISMATCH]
            self._probed = self._read(lambda: log_probs.probe(model, rows, self._rollouts), modes)

    def close(self) -> None:
        """After the callbacks, which may change the buffer."""
        rows, truth, self._rows, self._truth = self._rows, self._truth, [], None
        if truth is None:
            return
        rollout = self._read(lambda: rollouts.rollout_of(self._model, rows, truth, self._rollouts), mistakes.FAULTS)
        if rollout is not None:
            self._recording.add_rollout(rollout, self._probed)
            self._rollouts += 1

    @property
    def awaits_update(self) -> bool:
        return self._probed is not None

    def updated(self, training: bool) -> None:
        probed, self._probed = self._probed, None
        if probed is not None:
            probed.training = probed.training if training else probed.collecting
            with self._ledger.guarded("training mode"):
                updates.examine_modes(probed, self._ledger)

    def _read(self, read: Callable[[], Any], needing_it: list[Fault]) -> Any:
        with self._ledger.guarded("reading the rollout buffer"):
            try:
                return read()
            except rollouts.Unreadable as reason:
                self._ledger.skip(needing_it, str(reason))
        return None
