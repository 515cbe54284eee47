"""What a policy was asked, and what the env then did."""

from dataclasses import dataclass
from typing import Literal

from rldiag.evidence.arrays import Array, Parts
from rldiag.evidence.saved import saved

# "returned" is the state that the policy last returned for this env; "other" is any other nonzero state.
GivenState = Literal["none", "zeros", "returned", "other"]


@dataclass(slots=True)
class StatefulCall:
    """One call of a recurrent policy that was given a state."""

    call: int  # counted over all of the policy's calls outside training
    observations: int  # the size of the observation's batch
    states: int  # the size of the state's batch
    error: str  # what the call raised, if anything
    location: str | None


@saved("Decision", keep_first=2048)
@dataclass(slots=True)
class Decision:
    """One action that a recurrent policy chose for one env."""

    call: int
    source: int  # which env or vector env, in order of first use
    env: int  # the place within a vector env
    first_step: bool  # whether this step really began an episode
    has_history: bool  # whether the policy had returned a nonzero state for this env before
    flagged: bool | None  # the episode-start flag that the policy was given, if any
    state: GivenState
    state_size: float  # the norm of the state that the policy acted from, after any flag cleared it
    returned_size: float  # the norm of the state that it had last returned for this env
    observation: Parts
    action: Array
    reward: float
    ended: bool
    location: str | None = None

    @property
    def dropped(self) -> bool:
        """In mid-episode, it wasn't made from the state that the policy last returned."""
        return self.has_history and not self.first_step and (self.state != "returned" or bool(self.flagged))

    @property
    def not_reset(self) -> bool:
        return self.first_step and self.state == "returned" and not self.flagged


class TrainingDecision(Decision):
    """One that was made to collect a step to learn from."""


class TrainingCall(StatefulCall):
    """One that was made to collect a step to learn from."""


@dataclass
class RecomputedOutputs:
    """B outputs of a recurrent network in a loss, and as it acted with the same weights. Arrays are (B,)."""

    step: int  # of training
    rows: Array  # of the rollout
    envs: Array
    acted: Array
    in_loss: Array
    differs: Array  # by more than rounding
    location: str | None  # where the loss calls the network
