"""Audit a hand-written loop at its optimiser steps, from what its envs and networks were seen to do."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rldiag.capture.locations import line_filling
from rldiag.capture.torch.networks import NetworkTap
from rldiag.discover import advantages, memory, naming, reset_rows
from rldiag.discover.critics import critics
from rldiag.discover.history import History, StepRows, steps_since
from rldiag.discover.holdings import Holdings, NetworkOutput
from rldiag.discover.rows import keys_of
from rldiag.evidence.feed import Feed
from rldiag.evidence.rollout import Rollout
from rldiag.evidence.transitions import Transitions
from rldiag.evidence.updates import BareTargets, ResetRows

# Once it has examined this much, the audit rests.
ENOUGH_ROLLOUTS, ENOUGH_STEPS, ENOUGH_UPDATES = 4, 2048, 48
MAX_FAILURES, MAX_VAIN_SEARCHES = 12, 3
MEMORY_STRIDE = 512  # steps between two looks at a replay memory
MAX_MINIBATCHES = 3
TOOK = "By their content, rldiag took "
UNREAD_TARGET = "the script learns from a replay memory, and has no advantages; rldiag doesn't read the target it makes"
UNREAD_COLUMN = (
    "no column of the replay memory was recognised as the {}, so its rows can't be vouched for. If the script changes "
    "them on purpose, do that in an env wrapper"
)
GUESSED = (
    "The critic couldn't be asked about observations that the script never valued, so an expected number that "
    "needs one is an estimate"
)


class Audit:
    """It looks for a rollout's advantages, or for a replay memory, in what `search` finds in the running frames."""

    def __init__(
        self, feed: Feed, networks: NetworkTap, histories: list[History], search: Callable[[], Holdings]
    ) -> None:
        self._feed, self._networks, self._histories, self._search = feed, networks, histories, search
        self.trained_endings: set[tuple[int, int]] = set()  # the clock and column of each that was learned from
        self.saw_time_limit = False
        self._since = 0  # the clock at the update before this one
        self._window: StepRows | None = None
        self._identified = self._named_with_an_ending = False
        self._fractions: list[float] = []
        self._pieces = 0
        self._filled_at: str | None = None  # the line that fills the advantages, or the memory
        self._memory: memory.Memory | None = None
        self._history: History | None = None  # the env whose steps it holds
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
        return enough or self._rollouts >= ENOUGH_UPDATES or self._failures >= MAX_FAILURES

    def before_step(self, first: bool) -> None:
        """At an update's first optimiser step, and at each other optimiser's first."""
        if first:
            self._updates += 1
            self._identified, self._window = False, None if self._memory else steps_since(self._histories, self._since)
        if self._memory is not None:
            return self._follow_memory() if first else None
        # A replay memory may need many steps to show itself, so short updates are looked at less and less often.
        is_due = self._updates <= 4 or self._rollouts or not self._updates & (self._updates - 1)
        if self._window is None or self._identified or not (is_due or len(self._window) >= 32):
            return None
        holdings = self._search()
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
                self._feed.remark("At some updates no array was recognised, and those steps aren't counted")
        # What the networks said after the last optimiser step belongs to the next rollout.
        self._networks.outputs.clear()
        self._networks.outputs.extend(output for output in outputs if output.version == self._networks.version)
        self._since, self._window = clock, None
        for history in self._histories:
            history.whole.clear()

    def _examine_rollout(self, holdings: Holdings, steps: StepRows) -> bool:
        histories = [history for history in self._histories if history.columns[0] in steps.column]
        groups = [np.flatnonzero(np.isin(steps.column, history.columns)) for history in histories[-4:]]
        groups += [np.arange(len(steps))] if len(histories) > 1 else []
        possible = list(critics(steps, list(self._networks.outputs), groups))
        found = advantages.candidates(holdings, steps, groups, possible, histories[0].width, self._fractions)
        for history in histories:
            history.remember_latest()
        whole = {key: row for history in histories for key, row in history.whole.items()}
        for critic in {candidate.critic for candidate in found}:
            critic.ask_about_the_rest(steps, whole, self._networks.ask)
        count, may_search = self._feed.count_mistakes, self._vain_searches < MAX_VAIN_SEARCHES
        if not found or (identified := advantages.identify(found, holdings, count, may_search)) is None:
            self._vain_searches += any(candidate.relation.proven for candidate in found)
            return False
        if not self._rollouts:
            self._feed.expect("the script learns from rollouts, and has no replay memory", Transitions, applies=False)
            self._filled_at = line_filling(identified.candidate.held.name)
        if not self._named_with_an_ending:
            self._tell(naming.of_rollout(identified, holdings, histories[0].width))
            self._named_with_an_ending = bool(identified.rollout.ended.any())
        if identified.guessed_values and identified.mistakes:
            self._feed.remark(GUESSED)
        self._fractions = [identified.rollout.gamma, identified.rollout.gae_lambda]
        self._feed.add(replace(identified.rollout, index=self._pieces, location=self._filled_at or self._feed.location))
        self._window = steps[np.isin(steps.column, steps.column[identified.candidate.layout.rows])]
        self._count(steps[identified.candidate.layout.rows])
        self._rollouts += 1
        # The search that fails is the slow one.
        self._failures += MAX_FAILURES // 2 * (identified.mistakes == advantages.UNEXPLAINED)
        self._pieces += 1
        return True

    def _tell(self, taken: str) -> None:
        """A later account has seen more, and replaces an earlier one."""
        remarks = self._feed.remarks
        remarks[:] = [TOOK + taken, *(remark for remark in remarks if not remark.startswith(TOOK))]

    def _count(self, steps: StepRows) -> None:
        self.trained_endings.update(
            zip(steps.clock[steps.ended].tolist(), steps.column[steps.ended].tolist(), strict=True)
        )
        self._steps += len(steps)
        cuts = int(np.count_nonzero(steps.timed_out))
        self.saw_time_limit |= cuts > 0
        real = int(np.count_nonzero(~steps.only_reset))
        self._feed.seen.update(steps=real, terminations=int(steps.terminated.sum()), truncations=cuts)

    def _follow_memory(self) -> None:
        assert self._history is not None
        waiting = (self._history.calls - self._calls) * self._history.envs
        new = self._history.after(max(self._since - 1, self._memory_clock))
        # Early on, an ending is worth a look of its own: the script may not run for long.
        is_news = any(step.ended.any() for step in new) and self._steps < MEMORY_STRIDE / 2
        is_news |= not self.saw_time_limit and any(step.truncated.any() for step in new)
        if (waiting >= MEMORY_STRIDE or is_news) and not self._examine_memory(self._search()):
            self._calls, self._steps = self._history.calls, self._steps + waiting
        self._examine_minibatch()

    def _examine_memory(self, holdings: Holdings) -> bool:
        for history in sorted(self._histories, key=lambda history: -len(history.steps))[:2]:
            if history.steps and (found := memory.find(holdings, history, self._since)):
                break
        else:
            return False
        if self._memory is None:
            self._feed.expect(UNREAD_TARGET, Rollout, applies=False)
            self._feed.required, self._feed.disclaimed["targets"] = ("storage",), UNREAD_TARGET
            self._filled_at = line_filling(found.observations[0])
        terminal, self._flags_apart = memory.terminal_flags(found)
        self._feed.disclaimed.pop("storage", None)
        if found.rewards is None or (terminal is None and found.steps.terminated.any()):
            self._feed.disclaimed["storage"] = UNREAD_COLUMN.format(
                "env's rewards" if found.rewards is None else "flags"
            )
        for piece in memory.transitions(found, terminal, self._memory_clock, history.reused):
            self._feed.add(replace(piece, index=self._pieces, location=self._filled_at))
            self._pieces += 1
        if self._memory is None or found.steps.ended.any():
            taken = "; ".join(f"`{name}` for the {role}" for role, name in found.taken.items())
            scaled = f", and the rewards to be scaled by {found.reward_scale:g}" * (found.reward_scale != 1)
            self._tell(f"{taken}, of a replay memory{scaled}")
        newest = int(found.steps.clock[-1])
        recorded = StepRows.joined(history.after(self._memory_clock)[::-1] or [found.steps[:0]])
        self._enter_unstored_resets(recorded[recorded.clock <= newest], found)
        self._count(found.steps[found.steps.clock > self._memory_clock])
        self._memory, self._memory_clock, self._history, self._calls = found, newest, history, history.calls
        return True

    def _enter_unstored_resets(self, recorded: StepRows, found: memory.Memory) -> None:
        steps = found.steps
        if not steps.only_reset.any():
            return self._enter(recorded[recorded.only_reset & (recorded.clock > steps.clock[0])], trained=False)
        # A gradient can't tell a row from its double, so for such rows the lack of any mark must decide.
        keys = keys_of(steps.acted_on)
        if np.isin(keys[steps.only_reset], keys[~steps.only_reset]).all() and not found.column_like(steps.only_reset):
            self._enter(steps[steps.only_reset], trained=True)
        return None

    def _wants_a_minibatch(self, steps: StepRows) -> bool:
        is_open = self._flags_apart and self._minibatches < MAX_MINIBATCHES
        return is_open and bool(steps.timed_out.any())

    def _examine_minibatch(self) -> None:
        """A memory that keeps the two endings apart may still merge them when it samples."""
        assert self._memory is not None
        steps = self._memory.steps
        if not self._wants_a_minibatch(steps):
            return
        cut = keys_of(steps.acted_on[steps.timed_out])
        batches = (
            output.batch.keys for output in self._networks.outputs if output.batch and output.trained is not None
        )
        keys = next((batch for batch in batches if np.isin(batch, cut).any()), None)
        if keys is not None:
            self._minibatches += 1
            if name := memory.ends_at_time_limits(self._search(), keys, steps):
                self._feed.add(BareTargets(name, int(np.isin(keys, cut).sum()), line_filling(name)))

    def _enter_resets(self, steps: StepRows, outputs: list[NetworkOutput], one_rollout: bool) -> None:
        if steps.only_reset.any() and not steps.only_reset.all():
            self._feed.expect("no row that only reset an env was seen in a batch", ResetRows)
            trained, spared = reset_rows.fates(steps, outputs, one_rollout)
            self._enter(steps[trained], trained=True)
            self._enter(steps[spared], trained=False)

    def _enter(self, resets: StepRows, trained: bool) -> None:
        places = list(zip(resets.clock.tolist(), resets.column.tolist(), strict=True))
        new = np.array([place not in self._judged_resets for place in places], dtype=bool)
        self._judged_resets.update(places)
        if new.any():
            rows = resets[new]
            self._feed.add(
                ResetRows(rows.clock, rows.column, rows.acted_on, rows.next_observations, trained, self._filled_at)
            )
