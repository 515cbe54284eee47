"""A run's evidence: checked as it arrives, and kept as far as a memory budget allows."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from rldiag.checks import buffer_rows, evaluation_logging, recurrent
from rldiag.checks.advantages import mistakes
from rldiag.checks.advantages.check import AdvantageCheck
from rldiag.checks.ledger import Ledger, Outcome
from rldiag.evidence.arrays import size_in_bytes
from rldiag.evidence.decisions import Decision, StatefulCall
from rldiag.evidence.logged import LoggedEvaluation, LoggedValue
from rldiag.evidence.rollout import Rollout

DEFAULT_BUDGET_MB = 64.0
# Small pieces are checked in batches: it costs less, and more data tells more causes apart.
BATCH_STEPS = 4096
# What Python needs for one kept piece, besides its arrays.
OVERHEAD_BYTES = 1024
FIRST_ROLLOUTS = 16
FIRST_DECISIONS = 2048


class Recording:
    """What `rldiag.watch` saw. Pass it to `rldiag.check` or `rldiag.step_through`."""

    def __init__(self, budget_mb: float = DEFAULT_BUDGET_MB) -> None:
        self.rollouts: list[Rollout] = []
        self.decisions: list[Decision] = []
        self.evaluated: list[LoggedValue] = []
        self.ledger = Ledger()
        self._budget = budget_mb * 2**20
        self._spent = 0
        self._advantages = AdvantageCheck(self.ledger)
        self._waiting_rollouts: list[Rollout] = []
        self._waiting_decisions: list[Decision] = []
        self._waiting_steps = 0
        self._waiting_bytes = 0

    def __repr__(self) -> str:
        return f"<Recording of {self.ledger.seen['steps']:,} steps; pass it to rldiag.check or step_through>"

    @property
    def evaluations(self) -> list[LoggedEvaluation]:
        return evaluation_logging.evaluations_of(self.evaluated)

    def expect_a_live_run(self) -> None:
        self.ledger.skip(mistakes.FAULTS, "no rollout was completed inside watch")
        self.ledger.skip(evaluation_logging.FAULTS, "no evaluation's result was given to the model's logger")
        self.ledger.skip(recurrent.FAULTS, "no recurrent policy was asked to predict")

    def add_rollout(self, rollout: Rollout) -> None:
        self._keep_rollout(rollout, exhibit=False)
        if rollout.buffer is not None:
            self._check("buffer rows", lambda: buffer_rows.examine(rollout, self.ledger), rollout)
        self._waiting_rollouts.append(rollout)
        self._wait(rollout.rewards.size, size_in_bytes(rollout))

    def add_call(self, call: StatefulCall) -> None:
        self._check("recurrent calls", lambda: recurrent.examine_call(call, self.ledger))

    def add_decision(self, decision: Decision) -> None:
        self._waiting_decisions.append(decision)
        self._wait(1, size_in_bytes(decision.observation))

    def outcome(self) -> Outcome:
        """The verdicts so far. Recording can go on afterwards."""
        self.catch_up()
        # A value that waits for a dump may still get one, so its verdict stays out of the running totals.
        ledger = deepcopy(self.ledger)
        with ledger.guarded("evaluation logging"):
            evaluation_logging.examine(self.evaluations, ledger)
        return ledger.outcome()

    def catch_up(self) -> None:
        rollouts, decisions = self._waiting_rollouts, self._waiting_decisions
        self._waiting_rollouts, self._waiting_decisions = [], []
        self._waiting_steps = self._waiting_bytes = 0
        with self.ledger.guarded("advantages"):
            for rollout in self._advantages.examine(rollouts):
                self._keep_rollout(rollout, exhibit=True)
        if decisions:
            news = self._check("recurrent state", lambda: recurrent.examine_decisions(decisions, self.ledger))
            if news or len(self.decisions) < FIRST_DECISIONS:
                self.decisions += [one for one in decisions if self._affords(one, exhibit=news)]

    def _check(self, part: str, check: Callable[[], None], rollout: Rollout | None = None) -> bool:
        """Run a check, and say whether it saw a fault for the first time."""
        known = len(self.ledger.sightings)
        with self.ledger.guarded(part):
            check()
        news = len(self.ledger.sightings) > known
        if news and rollout is not None:
            self._keep_rollout(rollout, exhibit=True)
        return news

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
