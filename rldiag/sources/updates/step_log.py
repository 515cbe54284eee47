"""The log of one learner's recorded steps, over all of its envs."""

import weakref

from rldiag.evidence.agents import TEAM
from rldiag.evidence.arrays import Array
from rldiag.evidence.steps import Step
from rldiag.infer.agents import LaneHistory, Playfield, Seat
from rldiag.infer.history import History, StepRows, steps_since
from rldiag.infer.rows import Observations
from rldiag.sources.agents.watched import WatchedAgents
from rldiag.sources.envs.watched import WatchedEnv

MAX_HISTORIES, MAX_LANES = 64, 256
FINALS_SHARE = 1 / 64  # of the budget, for each env's final observations
# What `add` returns for an env with several agents, which has no single history.
OF_AGENTS = History(0, 1, Observations())


class StepLog:
    """Keeps a `History` for each env. It needs no torch, which the program may import after its envs have begun."""

    def __init__(self, budget_bytes: float) -> None:
        self._finals_bytes = budget_bytes * FINALS_SHARE
        self.observations = Observations()
        self.histories: list[History] = []
        self.steps = 0  # all of the learner's, recorded or not
        self.clock = 0  # of the last recorded step
        self.envs = 0  # all that have been recorded, each in a column of its own
        self.has_gaps = False  # some steps weren't recorded
        self._by_env: weakref.WeakKeyDictionary[WatchedEnv, History] = weakref.WeakKeyDictionary()
        # Where an env has several agents, each has a column, and so has their team:
        self.seats: dict[int, Seat] = {}  # by column
        self.agents: list[str] = []  # by column, the agent's name in a report; "" for a column that is no agent's
        self.moves: list[tuple[History, Step]] = []  # each agent's part of the last recorded step
        self.action_sizes: set[int] = set()  # of the agents
        self.takes_turns = False
        self._numbers: weakref.WeakKeyDictionary[Playfield, int] = weakref.WeakKeyDictionary()

    def of(self, watched: WatchedEnv) -> History | None:
        return self._by_env.get(watched)

    def columns_of(self, watched: WatchedEnv) -> list[int]:
        if isinstance(watched, WatchedAgents):
            return [column for column, seat in self.seats.items() if seat.game is watched.game]
        return [] if (history := self.of(watched)) is None else history.columns.tolist()

    def add(self, watched: WatchedEnv, step: Step) -> History:
        """Record a step, and return the history that it went into. With several agents, `moves` has each one's."""
        self.clock, self.moves = step.clock, []
        if isinstance(watched, WatchedAgents):
            watched.log = self
            self.moves, self.action_sizes = watched.advance(), watched.action_sizes()
            return OF_AGENTS
        if (history := self.of(watched)) is None:
            history = self._by_env[watched] = self.new_history(len(step.rewards))
        history.add(step)
        return history

    def new_history(self, envs: int) -> History:
        """Give so many envs, which step together, a column each."""
        self._take_on(history := History(self.envs, envs, self.observations, self._finals_bytes))
        return history

    def _take_on(self, history: History) -> None:
        most = MAX_LANES if self.seats else MAX_HISTORIES
        self.envs += history.envs
        self.has_gaps |= len(self.histories) >= most
        for dropped in self.histories[: 1 - most]:
            self.seats.pop(int(dropped.columns[0]), None)
        self.histories[:] = [*self.histories[1 - most :], history]

    def new_lane(self, seat: Seat) -> LaneHistory:
        """Give an agent or a team a column."""
        number = self._numbers.setdefault(seat.game, max(self._numbers.values(), default=-1) + 1)
        name = TEAM if seat.agent is None else f"{seat.agent} of env {number}" if number else seat.agent
        self.agents += [*[""] * (self.envs - len(self.agents)), name]
        self.seats[self.envs], self.takes_turns = seat, self.takes_turns or seat.game.takes_turns
        self._take_on(history := LaneHistory(self.envs, 1, self.observations, self._finals_bytes))
        return history

    def was_reset(self, watched: WatchedEnv, mask: Array | None) -> None:
        """Record the observations that a reset returned."""
        if isinstance(watched, WatchedAgents):
            watched.log = self
            watched.begin_episode()
        elif history := self.of(watched):
            history.was_reset(watched.shown, mask, watched.steps)
        elif watched.shown:
            self.observations.add(watched.shown, len(next(iter(watched.shown.values()))))

    def since(self, clock: int, with_teams: bool = False) -> StepRows | None:
        """The recorded steps after this clock, in order of time; None if there is none.

        A team's steps repeat those of its agents, so they are left out unless they are asked for.
        """
        teams = () if with_teams else {column for column, seat in self.seats.items() if seat.agent is None}
        return steps_since([history for history in self.histories if history.columns[0] not in teams], clock)

    @property
    def is_complete(self) -> bool:
        """Whether it holds every step that the learner has taken."""
        return not self.has_gaps and all(history.is_complete for history in self.histories)
