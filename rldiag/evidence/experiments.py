"""What rldiag found by driving an env itself."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rldiag.evidence.arrays import Array, Parts
from rldiag.evidence.env import Layer
from rldiag.evidence.episodes import Episode, Handover
from rldiag.evidence.saved import saved
from rldiag.evidence.updates import Finiteness


@saved("Played")
@dataclass
class Trajectory:
    """R rows of an episode. The row of step t has its action and what it returned; that of step 0 is the reset's."""

    label: str
    actions: Array  # (R, A); NaN at the reset
    observations: list[Parts]  # R of them
    rewards: Array  # (R,)
    terminated: Array  # (R,)
    truncated: Array  # (R,)

    def ending(self, row: int) -> str:
        return "terminated" if self.terminated[row] else "truncated" if self.truncated[row] else ""


@saved("Pair", keep_first=8)
@dataclass
class Pair:
    """Two episodes from one seed, with one thing changed between them."""

    title: str
    seed: int
    first_step: int  # of row 0
    parts_at: int | None  # the step
    first: Trajectory
    second: Trajectory
    agent: str = ""  # whose observations, rewards and endings they are, in an env with several

    @property
    def rows(self) -> int:
        return min(len(self.first.rewards), len(self.second.rewards))


@dataclass
class Experiment:
    """With a pair, it showed its fault. With no trials, `reason` says why it couldn't be made."""

    trials: int = 0
    pair: Pair | None = None
    cause: str = ""
    layer: Layer | None = None
    line: str | None = None  # if one is nearer to the cause than the layer's
    reason: str = ""
    applies: bool = True

    @property
    def location(self) -> str | None:
        return self.line or (self.layer.location if self.layer else None)


@dataclass
class AfterOtherEpisodes(Experiment):
    """The same seed and actions, after other episodes."""

    is_of_the_batch: bool = False  # what carries over belongs to a whole batch of envs, and to none of them


@dataclass
class Reseeding(Experiment):
    """The same seed and actions, with the generators in other states."""

    # "torch" is a batch that draws from torch's global generator.
    source: Literal["generator", "seed not passed on", "entropy", "unknown", "torch"] = "generator"
    seeding: str = ""  # where the env takes its seed, if it isn't Gymnasium's


@dataclass
class OtherActions(Experiment):
    """The same seed, and other actions."""

    dead: str = ""  # "action[2]", if the rest of the action has an effect
    agent: str = ""  # one of several, if that is its whole action


@dataclass
class Neighbours(Experiment):
    """The same seed and actions, while another env steps; or, in a batch, is reset or acts otherwise."""

    source: Literal["step", "reset", "actions"] = "step"


@dataclass
class Failure:
    """How many steps the env took, and how to make it raise if it did."""

    steps: int
    error: str = ""
    by_checker: bool = False  # Gymnasium's, and not the env, raised it
    seed: int | None = None
    actions: list[Any] = field(default_factory=list)  # as plain Python; the last one raised, unless the reset did
    repeats: bool = True  # from those alone
    layer: Layer | None = None
    location: str | None = None
    call: str = ""  # the call that failed, in words, where there is no seed and actions to repeat it with
    ends_process: bool = False  # `error` then says how, as in "exit status 0"
    reset: str = ""  # the calls that begin the episode, if the env isn't Gymnasium's


@dataclass
class ApiTest:
    """A run of one of PettingZoo's own tests."""

    name: str
    steps: int = 0
    error: str = ""
    assertion: str = ""  # the test's line that failed
    layer: Layer | None = None

    @property
    def location(self) -> str | None:
        return self.layer.location if self.layer else None


@dataclass
class LastMoves:
    """The games of a turn-based env whose last move paid its mover otherwise than the others."""

    decided: int = 0
    lost: int = 0  # in which the mover got nothing or less, and less than any other
    movers: dict[str, int] = field(default_factory=dict)  # of those, by agent
    example: tuple[str, dict[str, float]] | None = None  # a mover, and each agent's reward
    layer: Layer | None = None
    line: str | None = None  # that pays those rewards

    @property
    def location(self) -> str | None:
        return self.line or (self.layer.location if self.layer else None)


@dataclass
class Signals:
    """What there is to learn from in the steps that were explored."""

    steps: int
    endings: int
    longest: int
    rewards: tuple[float, float]  # the least and the greatest
    lengths_differ: bool  # of the episodes that ended


@dataclass
class Reuse:
    """Observations that were kept through later calls, and the first that changed."""

    kept: int
    changed: Handover | None = None
    layer: Layer | None = None

    @property
    def location(self) -> str | None:
        return self.layer.location if self.layer else None


class EpisodeStart(Episode):
    """One that is of interest only for the generators' states that it began from."""


@dataclass
class EnvFiniteness(Finiteness):
    """Of the steps that rldiag took."""

    layer: Layer | None = None
    seed: int | None = None
    actions: list[Any] | None = None  # as plain Python, from the reset
    reset: str = ""  # as in Failure


@dataclass
class KeyUse:
    """Where one method of a gymnax env gets its random numbers from."""

    method: str
    draws: bool  # from jax.random, and a result depends on that
    has_key: bool  # a result depends on the key that it is given, or on one in the state
    generator: str  # the global one that it drew from, if any: "numpy"
    location: str | None


@dataclass
class ParameterUse:
    """Which parameters one method of a gymnax env depends on."""

    method: str
    fields: list[str]  # all but the time limit
    from_own: list[str]  # those that it reads from the env's own parameters, and not from its argument
    unread: list[str]  # those that no method reads, if this is a step that reads none at all
    location: str | None
