"""A run's evidence: checked as it arrives, and kept as far as a memory budget allows."""

import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from rldiag.checks import (
    autoreset,
    buffer_rows,
    conditions,
    episodes,
    evaluation_logging,
    metrics,
    n_step,
    observations,
    recurrent,
    replay,
    updates,
)
from rldiag.checks.advantages import mistakes
from rldiag.checks.advantages.check import AdvantageCheck
from rldiag.checks.ledger import Ledger, Outcome
from rldiag.evidence import archive, versions
from rldiag.evidence.arrays import size_in_bytes
from rldiag.evidence.conditions import Habits, Viewing
from rldiag.evidence.decisions import Decision, StatefulCall
from rldiag.evidence.episodes import Cast, Episode, Resumption
from rldiag.evidence.logged import LoggedEvaluation, LoggedValue, Reading
from rldiag.evidence.rollout import LogProbs, Rollout
from rldiag.evidence.transitions import Seam, Transitions

DEFAULT_BUDGET_MB = 64.0
# Small pieces are checked in batches: it costs less, and more data tells more causes apart.
BATCH_STEPS = 4096
# What Python needs for one kept piece, besides its arrays.
OVERHEAD_BYTES = 1024
CALL_TO_ADD = (
    "print(rldiag.check_rollout(rewards=..., terminated=..., truncated=..., values=..., next_values=..., "
    "advantages=..., gamma=..., gae_lambda=...))"
)
FIRST_ROLLOUTS = 16
FIRST_ROWS = 2048  # of predictions, and of the user's logged values
SAVED = ("rollouts", "transitions", "decisions", "evaluated", "values", "readings", "viewings", "versions")


class Recording:
    """What `rldiag.watch` saw. Pass it to `rldiag.check` or `rldiag.step_through`, or `save` it."""

    def __init__(self, budget_mb: float = DEFAULT_BUDGET_MB) -> None:
        self.rollouts: list[Rollout] = []
        self.transitions: list[Transitions] = []
        self.decisions: list[Decision] = []
        self.evaluated: list[LoggedValue] = []
        self.values: list[LoggedValue] = []
        self.readings: dict[str, list[Reading]] = {}
        self.viewings: list[Viewing] = []
        self.versions: dict[str, str] = {}  # of the machine that saved it
        self.habits = Habits()
        self.ledger = Ledger()
        self.episodes = episodes.EpisodeCheck(self.ledger)
        self._saved_outcome: Outcome | None = None
        self._budget = budget_mb * 2**20
        self._spent = 0
        self._advantages = AdvantageCheck(self.ledger)
        self._waiting_rollouts: list[Rollout] = []
        self._waiting_decisions: list[Decision] = []
        self._waiting_values: list[LoggedValue] = []
        self._waiting_steps = 0
        self._waiting_bytes = 0

    def __repr__(self) -> str:
        return f"<Recording of {self.ledger.seen['steps']:,} steps; pass it to rldiag.check or step_through>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, whole or not at all, that `rldiag.check` and `rldiag.step_through` open without torch."""
        outcome, self.versions = self.outcome(), self.versions or versions.installed()
        archive.write(Path(path).expanduser(), {"outcome": outcome, **{name: getattr(self, name) for name in SAVED}})

    @classmethod
    def open(cls, path: Path) -> "Recording":
        content, recording = archive.read(path), cls()
        for name in SAVED:
            setattr(recording, name, content.get(name, getattr(recording, name)))
        recording._saved_outcome = content["outcome"]
        recording.ledger.seen.update(content["outcome"].seen)
        return recording

    @property
    def evaluations(self) -> list[LoggedEvaluation]:
        return evaluation_logging.evaluations_of(self.evaluated)

    def expect_a_model(self, on_policy: bool, replays: bool) -> None:
        """Say beforehand why each check will have been skipped, if it is."""
        skip, kept = self.ledger.skip, [observations.OBS_ALIASED, observations.OBS_CAST_LOSSY, updates.ACTION_MISMATCH]
        if on_policy:
            skip([*mistakes.FAULTS, *kept, updates.TRAIN_MODE_MISMATCH], "no rollout was completed inside watch")
        else:
            skip(mistakes.FAULTS, "this algorithm has no rollout buffer, and so no advantages")
        if replays:
            skip([*replay.FAULTS, *kept], "no step was stored inside watch")
            skip([n_step.NSTEP_CROSSES_BOUNDARY], "no n-step sample was seen to meet an ending or a reset")
            skip([replay.TERMINAL_OBS_CLIPPED], "no episode ended under VecNormalize")
        skip([episodes.EPISODES_NOT_LOGGED, episodes.MONITOR_REWARD_TRANSFORMED], "no monitor saw a whole episode")
        skip([episodes.SEEDS_DUPLICATED], "no two episodes were seen to draw random numbers")
        skip([observations.TRANSITION_DROPPED], "training was never resumed")
        skip([updates.LEARNING_RATE_NEGATIVE], "no optimiser took a step")
        skip(metrics.FAULTS, "no callback of yours logged a value that could show it")
        skip(evaluation_logging.FAULTS, "no evaluation's result was given to the model's logger")
        self.expect_an_evaluation()

    def expect_a_loop(self, reason: str) -> None:
        self.ledger.skip(mistakes.FAULTS, f"{reason}. Just before the update, add {CALL_TO_ADD}")
        self.ledger.skip([observations.OBS_ALIASED], "no replay memory was found")
        self.ledger.skip([autoreset.AUTORESET_STEP_STORED], "no call of step only reset an env")

    def forget_reasons(self) -> None:
        """Another kind of run has begun than the one that was expected."""
        for code in set(self.ledger.faults) - set(+self.ledger.chances) - set(self.ledger.sightings):
            del self.ledger.faults[code]

    def expect_an_evaluation(self) -> None:
        self.ledger.skip([observations.EVAL_SHARES_TRAIN_ENV], "no evaluation ran between two training steps")
        self.ledger.skip(conditions.FAULTS, "no evaluation was seen to which this applies")
        self.ledger.skip(recurrent.FAULTS, "no recurrent policy was asked to predict")

    def add_rollout(self, rollout: Rollout, probed: LogProbs | None = None) -> None:
        self._keep_rollout(rollout, exhibit=False)
        if self._check("buffer rows", lambda: buffer_rows.examine(rollout, self.ledger, probed)):
            self._keep_rollout(rollout, exhibit=True)
        self._waiting_rollouts.append(rollout)
        self._wait(rollout.rewards.size, size_in_bytes(rollout))

    def add_transitions(self, steps: Transitions) -> None:
        news = self._check("replay", lambda: replay.examine(steps, self.ledger))
        news |= self._check("n-step samples", lambda: n_step.examine(steps, self.ledger))
        if (news or steps.index < FIRST_ROLLOUTS) and self._affords(steps, exhibit=news):
            self.transitions.append(steps)

    def add_seam(self, seam: Seam) -> None:
        self._check("n-step samples", lambda: n_step.examine_seam(seam, self.ledger))

    def add_episode(self, episode: Episode) -> None:
        with self.ledger.guarded("episodes"):
            self.episodes.examine(episode)
            observations.examine_final(episode, self.ledger)

    def add_cast(self, cast: Cast) -> None:
        self._check("observations", lambda: observations.examine_cast(cast, self.ledger))

    def add_resumption(self, resumption: Resumption) -> None:
        self._check("resuming", lambda: observations.examine_resumption(resumption, self.ledger))

    def add_value(self, value: LoggedValue) -> None:
        """One whose fate is settled."""
        if value.users and len(self.values) < FIRST_ROWS:
            self.values.append(value)
        self._waiting_values.append(value)
        self._wait(1, 0)

    def add_viewing(self, viewing: Viewing) -> None:
        news = self._check("normalisation", lambda: conditions.examine_viewing(viewing, self.ledger))
        if (news or len(self.viewings) < FIRST_ROLLOUTS) and self._affords(viewing, exhibit=news):
            self.viewings.append(viewing)

    def add_call(self, call: StatefulCall) -> None:
        self._check("recurrent calls", lambda: recurrent.examine_call(call, self.ledger))

    def add_decision(self, decision: Decision) -> None:
        self._waiting_decisions.append(decision)
        self._wait(1, size_in_bytes(decision.observation))

    def outcome(self) -> Outcome:
        """The verdicts so far. Recording can go on afterwards."""
        if self._saved_outcome is not None:
            return self._saved_outcome
        self.catch_up()
        # What happens next can still change these verdicts, so they stay out of the running totals.
        ledger = deepcopy(self.ledger)
        with ledger.guarded("evaluation logging"):
            evaluation_logging.examine(self.evaluations, ledger)
        with ledger.guarded("metrics"):
            metrics.examine_readings(self.readings, ledger)
        with ledger.guarded("action mode"):
            conditions.examine_habits(self.habits, ledger)
        return ledger.outcome()

    def catch_up(self) -> None:
        rollouts, decisions, values = self._waiting_rollouts, self._waiting_decisions, self._waiting_values
        self._waiting_rollouts, self._waiting_decisions, self._waiting_values = [], [], []
        self._waiting_steps = self._waiting_bytes = 0
        with self.ledger.guarded("advantages"):
            for rollout in self._advantages.examine(rollouts):
                self._keep_rollout(rollout, exhibit=True)
        if values:
            self._check("metrics", lambda: metrics.examine(values, self.ledger))
        if decisions:
            news = self._check("recurrent state", lambda: recurrent.examine_decisions(decisions, self.ledger))
            if news or len(self.decisions) < FIRST_ROWS:
                self.decisions += [one for one in decisions if self._affords(one, exhibit=news)]

    def _check(self, part: str, check: Callable[[], None]) -> bool:
        """Run a check, and say whether it saw a fault for the first time."""
        known = len(self.ledger.sightings)
        with self.ledger.guarded(part):
            check()
        return len(self.ledger.sightings) > known

    def _wait(self, steps: int, size: int) -> None:
        self._waiting_steps += steps
        self._waiting_bytes += size
        if self._waiting_steps >= BATCH_STEPS or self._waiting_bytes >= self._budget / 4:
            self.catch_up()

    def _keep_rollout(self, rollout: Rollout, exhibit: bool) -> None:
        if not (exhibit or rollout.index < FIRST_ROLLOUTS):
            return
        if any(kept.index == rollout.index for kept in self.rollouts):
            return
        for version in (rollout, replace(rollout, buffer=None)):
            if self._affords(version, exhibit):
                self.rollouts = sorted([*self.rollouts, version], key=lambda kept: kept.index)
                return

    def _affords(self, evidence: Any, exhibit: bool) -> bool:
        """Half of the budget is held back for the first evidence of each finding."""
        size = size_in_bytes(evidence) + OVERHEAD_BYTES
        if self._spent + size > (self._budget if exhibit else self._budget / 2):
            return False
        self._spent += size
        return True
