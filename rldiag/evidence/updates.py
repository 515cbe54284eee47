"""What was seen of a learner's updates."""

from dataclasses import dataclass

from rldiag.evidence.arrays import Array


@dataclass(slots=True)
class OptimiserStep:
    """One call of an optimiser's `step`."""

    step: int  # of training
    rate: float  # the lowest of its groups'
    location: str | None = None


@dataclass
class ResetRows:
    """R calls of `step` that only reset an env, and whether their rows got a gradient."""

    calls: Array  # (R,)
    envs: Array  # (R,)
    finals: Array  # (R, d) the observations that they acted on
    firsts: Array  # (R, d) those that they returned
    trained: bool
    location: str | None = None


@dataclass
class BareTargets:
    """A minibatch's targets that were the bare reward on all of its `rows` that a time limit cut."""

    name: str
    rows: int
    location: str | None = None
