"""What a kind of learner tells the runtime about itself. SB3 declares it; for a hand-written loop it is worked out."""

from collections.abc import Iterable
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any

from rldiag.evidence.arrays import Array
from rldiag.evidence.steps import Step
from rldiag.infer.stored_rollouts import StoredRollout
from rldiag.sources.envs.watched import WatchedEnv

if TYPE_CHECKING:
    from rldiag.sources.tables.reader import TableReader


class Role(Enum):
    """What an env step is to a learner."""

    TRAINING = "it learns from the step"
    UNKNOWN = "it may learn from the step, or be evaluated on it"
    EVALUATION = "its policy acts, and nothing is learned"
    OTHER = "the step is someone else's"


class Depth(IntEnum):
    """How much is read from a learner's traced updates. Each takes in those above it."""

    LOSSES = 1  # their form, their gradients, and what becomes of the weights
    SETTINGS = 2  # the gamma and n that bootstrapped targets follow, and the networks behind them
    TARGETS = 3  # each target and advantage, to be compared with the env's steps
    EVERYTHING = 4  # probability ratios and recurrent states, which a framework would have declared


class Framework:
    """The part of a `Learner` that differs between kinds of learner. This base is one that steps no env."""

    depth = Depth.LOSSES
    declares_itself = False  # it is a library's model, which says when it learns
    samples = False  # it is known to learn from a replay memory
    reads_every_ending = False  # it needs each step in full, also between windows
    interval_to_come: int | None = None  # env steps between copies to its target network, if it hasn't taken so many
    tables: "TableReader | None" = None  # reads its updates, should it keep a table and no network

    def role_of(self, watched: WatchedEnv, env: Any) -> Role:
        """Say, before a step, what it is to this learner."""
        return Role.OTHER

    def records_steps(self) -> bool:
        """Whether its steps should go into the log, when the schedule would have them."""
        return False

    def lets_steps_wait(self) -> bool:
        """Whether it can do without the numbers of a simulator's training steps, until the next window."""
        return False

    def traces_acting(self) -> bool:
        """Whether what it computes between updates should be traced, when a window is open."""
        return True

    def after_step(self, watched: WatchedEnv, step: Step, role: Role) -> None:
        """Gather this framework's own evidence on a step, before the step is counted."""

    def before_reset(self, watched: WatchedEnv, env: Any) -> None:
        pass

    def after_reset(self, watched: WatchedEnv, mask: Array | None) -> Role:
        """Note a reset, and say what it is to this learner."""
        return Role.OTHER

    def before_update(self, optimiser: Any) -> bool:
        """Say whether a backward pass, or this optimiser's step, is the learner's own."""
        return True

    def after_update(self, has_stepped_optimiser: bool, ends_window: bool) -> None:
        pass

    def stored_rollout(self) -> StoredRollout | None:
        """The rollout buffer that the update under way draws from, if the framework declares one."""
        return None

    def optimisers(self) -> Iterable[Any]:
        return ()

    def close(self) -> None:
        """Hand on whatever evidence waited for the end of the run."""
